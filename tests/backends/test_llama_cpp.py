import logging
import re

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from sessions.backends.convert import checkpoint_to_gguf
from sessions.backends.loader import load_backend
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from tests.support.logits import ROUNDING, TOKENS, gap, run
from tests.support.tiny_gguf import Shape, write_gguf


def load(model, cache_dir, **settings):
    return load_backend(
        ModelSettings(model=str(model), cache_dir=cache_dir, convert_to="f16", **settings)
    )


@pytest.mark.parametrize(
    "change, tolerance",
    [
        ({"mmap": False, "mlock": True, "kv_offload": False, "device": "cpu"}, ROUNDING),
        ({"threads": 1, "batch_threads": 2, "batch_size": 280, "slots": 1}, ROUNDING),
        ({"gpu_layers": 1, "tensor_split": (3, 1)}, ROUNDING),
        ({"cache_type": "f32"}, ROUNDING),
        ({"cache_type": "q8_0"}, 5 * ROUNDING),
    ],
)
def test_runtime_flags_leave_the_logits_alone(tiny, cache_dir, oracle, change, tolerance):
    backend = load(tiny("llama"), cache_dir, **change)
    assert gap(run(backend, 0, TOKENS), oracle(tiny("llama"), TOKENS)) < tolerance


def test_a_gguf_file_of_an_architecture_that_the_converter_does_not_write(
    tiny, cache_dir, oracle, tmp_path
):
    folder, path = tiny("gpt2"), tmp_path / "gpt2.gguf"
    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_context_length(300)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(256)
    writer.add_block_count(2)
    writer.add_head_count(4)
    writer.add_layer_norm_eps(1e-5)
    donor = gguf.GGUFReader(checkpoint_to_gguf(tiny("llama"), cache_dir, "f16"))
    weights, names = (
        load_file(folder / "model.safetensors"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, 2),
    )
    size = len(weights["wte.weight"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*donor.fields["tokenizer.ggml.tokens"].contents(), "a b"][:size])
    writer.add_token_merges(donor.fields["tokenizer.ggml.merges"].contents())
    for name, tensor in weights.items():
        matrix = np.ascontiguousarray(tensor.T) if ".c_" in name else tensor
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), matrix)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    backend = load(path, cache_dir)
    assert (backend.capacity.context, backend.tokenizer.chat_template) == (300, None)
    assert gap(run(backend, 0, TOKENS), oracle(folder, TOKENS)) < ROUNDING
    with pytest.raises(StartError, match="only 300 positions"):
        load(path, cache_dir, length=301)


@pytest.mark.parametrize("flash_attention", ["on", "off"])
@pytest.mark.parametrize("architecture", ["qwen35", "gemma3"])
def test_a_checkpoint_takes_a_saved_kv_cache_back(tmp_path, architecture, flash_attention):
    path = write_gguf(tmp_path / "model.gguf", architecture)
    backend = load(path, tmp_path, flash_attention=flash_attention)
    expected = run(backend, 0, TOKENS)[200:]
    run(backend, 1, TOKENS[:200])
    checkpoint = backend.checkpoint(1)
    for _ in range(4):
        run(backend, 1, TOKENS)
    state = backend.save(1)
    backend.load(2, state)
    assert backend.rewind_limit(2) >= 200 + 4 * len(TOKENS) - 1
    backend.restore(2, 200, checkpoint)
    assert gap(run(backend, 2, TOKENS[200:]), expected) < ROUNDING
    assert backend.rewind(1, 10) == 0

    run(backend, 3, TOKENS[:200][::-1])  # The comparison does notice a wrong checkpoint.
    backend.restore(2, 200, backend.checkpoint(3))
    assert gap(run(backend, 2, TOKENS[200:]), expected) > 10 * ROUNDING
    with pytest.raises(ValueError, match="another position"):
        backend.restore(2, 250, checkpoint)
    with pytest.raises(ValueError, match="refused"):
        backend.restore(0, 200, checkpoint[:100])


def test_a_sliding_window_rewinds_correctly_down_to_its_limit(tmp_path):
    backend = load(write_gguf(tmp_path / "model.gguf", "gemma3"), tmp_path, slots=1, length=2048)
    expected = np.concatenate([run(backend, 0, TOKENS) for _ in range(5)])
    limit = backend.rewind_limit(0)
    assert 0 < limit < len(expected) and backend.rewind(0, limit) == limit
    assert gap(run(backend, 0, (5 * TOKENS)[limit:][:5]), expected[limit:][:5]) < ROUNDING


def test_sliding_window_layers_do_not_allocate_the_whole_context(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    path = write_gguf(tmp_path / "model.gguf", "gemma3")
    load(path, tmp_path, length=8192, slots=4, flash_attention="on")
    cells = re.findall(r"SWA KV cache, size = (\d+) cells", caplog.text)
    assert list(map(int, cells)) == [4 * 8192, 4 * 128 + 512]


def test_long_rope_goes_by_the_length_of_one_slot(tmp_path):
    path = write_gguf(tmp_path / "long.gguf", "llama", shape=Shape(long_rope_from=256))
    plain = write_gguf(tmp_path / "plain.gguf", "llama")
    short, long, expected = (
        run(load(model, tmp_path, length=length, slots=4), 1, list(range(10, 200)))
        for model, length in ((path, 256), (path, 512), (plain, 256))
    )
    assert gap(short, expected) < ROUNDING < gap(long, expected) / 10


def test_llama_cpps_warning_about_an_old_file_is_logged_once(tmp_path, caplog, monkeypatch):
    write_gguf(tmp_path / "new.gguf", "llama")
    monkeypatch.setattr(gguf.GGUFWriter, "add_tokenizer_pre", lambda *_: None)
    write_gguf(tmp_path / "old.gguf", "llama")
    caplog.set_level(logging.WARNING)
    load(tmp_path / "new.gguf", tmp_path, length=16384)
    assert not caplog.messages
    load(tmp_path / "old.gguf", tmp_path)
    assert caplog.text.count("missing pre-tokenizer") == 1 and "***" not in caplog.text
