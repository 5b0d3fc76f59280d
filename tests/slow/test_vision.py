"""M-RoPE and non-causal pictures, on llama.cpp's real graphs with random weights."""

from base64 import b64encode

import numpy as np
import pytest

from sessions.backends.llama_cpp.dry_run import DryRun
from sessions.backends.loader import load_backend
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from tests.support.erasure import undo
from tests.support.llama_server import LlamaServer
from tests.support.pictures import picture, write_projector
from tests.support.tiny_gguf import write_gguf, write_with_head

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("mtmd")]

PROJECTORS = {"qwen35": "qwen2vl_merger", "gemma3": "gemma3"}
WIDE, TALL = picture("red", (96, 48)), picture("blue", (40, 64))
PERSONA = ("system", "You keep the lighthouse. " * 12)


def write_model(folder, architecture):
    folder.mkdir(exist_ok=True)
    write_projector(folder / "mmproj-F32.gguf", PROJECTORS[architecture])
    return write_gguf(folder / "model.gguf", architecture)


def talk(bot, text, **fields):
    return bot.say(text, max_length=4, temperature=0, logprobs=20, think=False, **fields)


def scores(reply):
    return dict(reply.finished.logprobs[0].top)


def assert_close(ours, theirs):
    shared = ours.keys() & theirs.keys()
    assert len(shared) > 15 and max(abs(ours[each] - theirs[each]) for each in shared) < 0.02


@pytest.mark.parametrize("architecture", [*PROJECTORS, "with a head"])
def test_a_next_turn_an_undo_and_a_restart_equal_a_cold_run(make_bot, tmp_path, architecture):
    model = write_model(tmp_path / "model", architecture.replace("with a head", "qwen35"))
    if architecture == "with a head":
        write_with_head(tmp_path / "model", "qwen35")
    settings = {"load": load_backend, "model": str(model), "length": 2048, "batch_size": 48}
    bot = make_bot(**settings)
    bot.put(PERSONA)
    first = talk(bot, "Look.", images=[WIDE, TALL])
    talk(bot, "And?")
    undo(bot)
    warm = {"So?": talk(bot, "So?"), "Then?": talk(bot, "Then?")}
    bot = make_bot(**settings)
    warm["Well?"] = talk(bot, "Well?")
    for text, reply in reversed(warm.items()):
        assert reply.finished.cached_tokens > first.prompt_tokens - 20
        undo(bot)
        bot = make_bot(**settings, kv_cache_disk=0)
        cold = talk(bot, text)
        assert cold.finished.cached_tokens == 0
        assert_close(scores(reply), scores(cold))
        undo(bot)


@pytest.mark.parametrize("architecture", PROJECTORS)
def test_the_logits_are_llama_servers(make_bot, tmp_path, architecture):
    model = write_model(tmp_path / "model", architecture)
    bot = make_bot(load=load_backend, model=str(model), length=1024)
    bot.put(PERSONA)
    ours = talk(bot, "Look.", images=[WIDE, TALL])
    text = bot.plan("Look.", think=False).prompt.text.partition("[picture]")[0]
    with LlamaServer(
        tmp_path / "peer", model, "--mmproj", model.with_name("mmproj-F32.gguf"), context=1024
    ) as peer:
        marker = peer.get("/props")["media_marker"]
        prompt = {
            "prompt_string": f"{text}{marker * 2}Look.<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n\n</think>\n\n",
            "multimodal_data": [b64encode(each.data).decode() for each in (WIDE, TALL)],
        }
        body = {"prompt": prompt, "n_predict": 1, "n_probs": 20, "grammar": 'root ::= "a"'}
        theirs = peer._ok(peer.http.post("/completion", json=body))
    assert theirs["tokens_evaluated"] == ours.prompt_tokens
    top = theirs["completion_probabilities"][0]["top_logprobs"]
    assert_close(scores(ours), {each["id"]: each["logprob"] for each in top})


def test_any_shape_is_laid_out_within_the_limit_also_after_an_unload(tmp_path):
    model = write_model(tmp_path, "qwen35")
    backend = load_backend(ModelSettings(model=str(model), length=512, image_max_tokens=100))
    for size in [(1, 1), (8000, 6000), (60_000, 1), "unload", (3, 9000), (640, 480)]:
        if size == "unload":
            backend.close()
            continue
        [cells] = [part for part in backend.vision.layout(*size) if isinstance(part, int)]
        assert (50 if min(size) > 400 else 1) <= cells <= 100


def test_only_a_projector_that_was_asked_for_must_work(tmp_path, caplog):
    model = write_model(tmp_path, "gemma3")
    sizes = [
        DryRun(model, ModelSettings(length=512, mmproj=each)).footprint().weights
        for each in ("", "none")
    ]
    assert np.subtract(*sizes) > 384 * 2**20
    with pytest.raises(StartError, match="--batch-size of at least 16"):
        load_backend(
            ModelSettings(model=str(model), mmproj=str(tmp_path / "mmproj-F32.gguf"), batch_size=8)
        )
    write_projector(tmp_path / "mmproj-F32.gguf", "gemma3", text_width=32)
    backend = load_backend(ModelSettings(model=str(model), length=512))
    backend.close()
    assert backend.vision is None and "will not see pictures" in caplog.text
