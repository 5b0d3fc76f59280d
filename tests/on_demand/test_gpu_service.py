"""The whole service on a GPU, with a real model in each form that it can take there."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch

from sessions.backends.loader import load_backend
from sessions.config.settings import ModelSettings
from tests.support.logits import run
from tests.support.quantised import to_exl2, to_gptq
from tests.support.server import Server, computed

pytestmark = pytest.mark.gpu

# The settings, the `type` of the replies, and the largest KL divergence from float32.
FORMS = {
    "fp16": ({}, "exllama", 0.001),
    "q4-cache": ({"cache_type": "q4"}, "exllama", 0.2),
    "gptq": ({}, "exllama", 0.5),
    "exl2": ({}, "exllama", 0.5),
    "bf16": ({"backend": "transformers", "quantize": "none"}, "transformers", 0.01),
    "nf4": ({"backend": "transformers"}, "transformers", 0.5),
    "gguf": ({"backend": "llama.cpp"}, "gguf", 0.02),
    "gguf-half-on-the-cpu": ({"backend": "llama.cpp", "gpu_layers": 15}, "gguf", 0.02),
}
QUANTISERS = {"gptq": to_gptq, "exl2": to_exl2}
HISTORY = [{"role": "system", "content": "You are a helpful assistant who answers briefly. " * 30}]
GREEDY = {"temperature": 0, "repetition_penalty": 1, "max_length": 24}
TEXT = (
    "The lighthouse stood at the end of a long causeway, which the tide covered twice a day. Its "
    "keeper climbed the stairs each evening, trimmed the wick, and wrote the weather in a book. "
    "In forty years he had seen three wrecks, and he remembered the name of every ship."
)


@pytest.fixture(scope="module", params=FORMS)
def form(request):
    return request.param


@pytest.fixture(scope="module")
def settings(form, checkpoint, cache_dir, tmp_path_factory):
    model = checkpoint
    if quantise := QUANTISERS.get(form):
        root = tmp_path_factory.mktemp(form)
        model = quantise(shutil.copytree(checkpoint, root / "plain"), root / "quantised")
    return {"model": str(model), "device": "cuda", "cache_dir": cache_dir} | FORMS[form][0]


def test_the_logits_are_close_to_float32(form, settings, reference_model, reference_tokenizer):
    tokens = reference_tokenizer.encode(TEXT)
    with closing(load_backend(ModelSettings(**settings))) as backend:
        steps = [run(backend, 0, tokens[:40]), *(run(backend, 0, [t]) for t in tokens[40:])]
    got = torch.tensor(np.concatenate(steps)).log_softmax(-1)
    with torch.no_grad():
        expected = reference_model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    divergence = (expected.exp() * (expected - got)).sum(-1).mean().item()
    print(f"{form}: KL divergence {divergence:.5f}")
    assert divergence < FORMS[form][2]


def test_bots_talk_and_keep_their_kv_caches_over_an_unload_and_a_restart(form, settings, tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    bots = [f"bot-{n}" for n in range(6)]
    schema = {"type": "object", "properties": {"big": {"type": "boolean"}}, "required": ["big"]}
    with Server(tmp_path, *flags) as server, ThreadPoolExecutor(len(bots)) as pool:
        for bot in bots:
            server.put(uuid=bot, messages=HISTORY, settings=GREEDY)
        for reply in pool.map(lambda bot: server.chat(bot, "What is the capital of France?"), bots):
            assert "Paris" in reply["text"] and reply["type"] == FORMS[form][1]
        reply = server.chat(
            "bot-0", "Is it big?", json_schema=schema | {"additionalProperties": False}
        )
        assert json.loads(reply["text"]).keys() == {"big"} and computed(reply) < 20
        name = server.get("/health")["model"]
        assert server.http.post("/models/unload", json={"model": name}).is_success
        assert computed(server.chat("bot-1", "And of Italy?")) < 20
        assert server.stop() == 0
    assert "Traceback" not in server.log
    with Server(tmp_path, *flags) as server:
        reply = server.chat("bot-2", "Once more: what is the capital of France?")
        assert computed(reply) < 30 and "Paris" in reply["text"]
