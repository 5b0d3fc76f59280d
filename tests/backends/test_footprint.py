"""The memory that `sessions doctor` predicts is what the back ends allocate."""

import logging
import re
from contextlib import closing
from dataclasses import replace

import pytest

from sessions.backends.convert import checkpoint_to_gguf
from sessions.backends.convert.checkpoint import write_outline
from sessions.backends.exllama import footprint as exllama_footprint
from sessions.backends.llama_cpp.backend import LlamaBackend
from sessions.backends.llama_cpp.dry_run import DryRun
from sessions.backends.loader import load_backend
from sessions.backends.transformers import footprint as transformers_footprint
from sessions.config.settings import ModelSettings
from tests.support import exllama_on_cpu
from tests.support.tiny import QWEN3, build_model
from tests.support.tiny_gguf import write_gguf

SETTINGS = ModelSettings(length=3000, slots=3, device="cpu", flash_attention="on", threads=1)
LOGGED_PRECISION = 0.03 * 2**20


def size_of(tensors):
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


@pytest.mark.parametrize("changes", [{}, {"cache_type": "q8"}, {"flash_attention": "off"}], ids=str)
@pytest.mark.parametrize(
    "architecture, kind",
    [
        ("llama", "full attention"),
        ("gemma3", "sliding window of 128 tokens"),
        ("qwen35", "hybrid (recurrent and full attention)"),
    ],
)
def test_llama_cpp(architecture, kind, changes, tiny, cache_dir, tmp_path, caplog):
    if architecture == "llama":
        path = checkpoint_to_gguf(tiny("llama"), cache_dir, "q8_0")
    else:
        path = write_gguf(tmp_path / "model.gguf", architecture)
    settings = replace(SETTINGS, **changes)
    predicted = DryRun(path, settings).footprint()
    with caplog.at_level(logging.DEBUG, "sessions"), closing(LlamaBackend(path, {}, settings)):
        log = caplog.text

    def allocated(buffers):
        sizes = re.findall(rf"(?:{buffers}) buffer size = +([\d.]+) MiB", log)
        assert sizes
        return pytest.approx(sum(map(float, sizes)) * 2**20, abs=LOGGED_PRECISION)

    assert predicted.cache_kind == kind
    assert predicted.kv_cache == allocated("KV|RS")
    assert predicted.weights == allocated("model")
    assert predicted.compute == allocated("compute")


@pytest.mark.parametrize("has_weights", [True, False])
@pytest.mark.parametrize("tied", [True, False])
def test_an_outline_needs_what_the_conversion_needs(has_weights, tied, tmp_path):
    folder = build_model(tmp_path / "model", **QWEN3, tie_word_embeddings=tied)
    converted = checkpoint_to_gguf(folder, tmp_path, "q8_0")
    if not has_weights:
        (folder / "model.safetensors").unlink()
    write_outline(folder, tmp_path / "outline", "q8_0", has_weights=has_weights)
    assert (
        DryRun(tmp_path / "outline", SETTINGS).footprint()
        == DryRun(converted, SETTINGS).footprint()
    )


@pytest.mark.parametrize("model", ["llama", "sliding", "gpt2"])
def test_transformers(model, tiny):
    settings = replace(SETTINGS, model=str(tiny(model)), backend="transformers", length=300)
    predicted = transformers_footprint.estimate(tiny(model), settings, None)
    slots = load_backend(settings)._runner
    assert predicted.weights == size_of(slots._model.parameters())
    assert predicted.kv_cache == size_of(half for pair in slots._cache.values() for half in pair)


@pytest.mark.parametrize(
    "model_type, config, kind",
    [
        ("qwen2", {}, "full attention"),
        ("gemma2", {"sliding_window": 16}, "sliding window of 16 tokens"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "hybrid (recurrent and full"),
        ("mamba", {}, "recurrent"),
        ("rwkv", {"num_attention_heads": None}, "recurrent"),
    ],
)
def test_the_kind_of_cache_on_transformers(model_type, config, kind, tmp_path):
    folder = build_model(tmp_path, model_type=model_type, **config)
    assert transformers_footprint.estimate(folder, SETTINGS, None).cache_kind.startswith(kind)


@pytest.mark.parametrize("cache_type", ["f16", "q8", "q6", "q4"])
def test_exllama(cache_type, tmp_path):
    folder = build_model(tmp_path, hidden_size=512, num_key_value_heads=4)
    settings = ModelSettings(model=str(folder), backend="exllamav2", cache_type=cache_type)
    with exllama_on_cpu.card(paged=True):
        cache = load_backend(settings)._cache
    parts = (cache.key_states, cache.value_states, cache.key_scales, cache.value_scales)
    allocated = size_of(tensor for part in parts for tensor in part)
    assert exllama_footprint.estimate(folder, settings, None).kv_cache == allocated
