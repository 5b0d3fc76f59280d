"""Whole models give the same logits with our kernels as with the stock ones."""

from contextlib import closing
from dataclasses import replace

import gguf
import numpy as np
import pytest

from benchmarks.quantised import quantise
from sessions.backends.base import BASE_MODEL, Chunk
from sessions.backends.llama_cpp.backend import LlamaBackend
from sessions.config.settings import ModelSettings
from tests.support.logits import TOKENS, gap
from tests.support.tiny_gguf import Shape, write_gguf

SHAPE = Shape(layers=3, width=256, feed_forward=256, head_size=64)
# Both round activations to 8 bits. A wrong mask or row gives several times this.
ROUNDING = 0.1


@pytest.fixture
def model(cpu_kernels, tmp_path):
    def model(architecture, file_type, shape=SHAPE):
        path = tmp_path / "quantised.gguf"
        quantise(write_gguf(tmp_path / "model.gguf", architecture, shape=shape), path, file_type)
        return path

    return model


def load(path, adapters=None, **settings):
    return closing(LlamaBackend(path, adapters or {}, ModelSettings(length=300, **settings)))


def conversation(backend, adapter=BASE_MODEL):
    """A prefill beyond the sliding window, two streams whose cells interleave, and a draft."""
    batches = [[Chunk(0, TOKENS[:200], 200)], [Chunk(2, TOKENS[200:230], 30)]]
    batches += [[Chunk(0, [token]), Chunk(2, [token])] for token in TOKENS[230:240]]
    batches += [[Chunk(0, TOKENS[240:245], 5), Chunk(1, TOKENS[:12], 12)]]
    for slot in range(3):
        backend.rewind(slot, 0)
    return np.concatenate([x.copy() for batch in batches for x in backend.forward(batch, adapter)])


@pytest.mark.parametrize(
    "architecture, file_type, settings",
    [
        ("gemma3", "Q8_0", {"threads": 3}),
        ("qwen35", "Q8_0", {}),
        ("gemma3", "Q8_0", {"flash_attention": "off"}),
        ("gemma3", "Q8_0", {"cache_type": "q8"}),
        ("gemma3", "F16", {"threads": 1, "batch_threads": 2}),
        # llama.cpp repacks the next three for its own kernels.
        ("gemma3", "Q4_0", {"mmap": False}),
        ("qwen35", "Q4_K_M", {}),
        ("llama", "IQ4_NL", {}),
        ("llama", "Q3_K_M", {}),  # Some of its types have no kernel of ours.
    ],
    ids=str,
)
def test_two_models_in_one_process(cpu_kernels, model, architecture, file_type, settings):
    path = model(architecture, file_type)
    with load(path, **settings) as ours, load(path, cpu_kernels=False, **settings) as stock:
        before = cpu_kernels.plugin.accepted_ops()
        got = conversation(ours)
        after = cpu_kernels.plugin.accepted_ops()
        expected = conversation(stock)
        assert before < after == cpu_kernels.plugin.accepted_ops()
        assert ours.fingerprint() != stock.fingerprint()
    assert gap(got, expected) < ROUNDING


def test_a_mixture_of_experts(model):
    path = model("llama", "Q4_K_M", replace(SHAPE, experts=4))
    with load(path) as ours, load(path, cpu_kernels=False) as stock:
        rows = zip(conversation(ours), conversation(stock), strict=True)
    # Where two experts nearly tie, rounding chooses between them.
    assert np.median([gap(got, expected) for got, expected in rows]) < ROUNDING


def test_a_lora_on_four_bit_weights(model, tmp_path):
    path, lora = model("llama", "Q4_K_M"), tmp_path / "lora.gguf"
    writer, random = gguf.GGUFWriter(lora, "llama"), np.random.default_rng(0)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    for name in ("blk.0.ffn_up", "blk.1.attn_output", "blk.2.ffn_down"):
        for part, shape in (("a", (8, SHAPE.width)), ("b", (SHAPE.width, 8))):
            matrix = random.normal(0, 0.15, shape).astype(np.float32)
            writer.add_tensor(f"{name}.weight.lora_{part}", matrix)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    adapters = {"tuned": lora}
    with load(path, adapters) as ours, load(path, adapters, cpu_kernels=False) as stock:
        got = conversation(ours, "tuned")
        assert gap(got, conversation(stock, "tuned")) < ROUNDING
        assert gap(got, conversation(ours)) > 3 * ROUNDING


def test_our_kernels_read_every_matrix_from_the_mapped_file(cpu_kernels, model):
    """They would decline weights that llama.cpp has repacked, as it does for its own kernels."""
    with load(model("llama", "Q4_K_M")) as backend:
        before = cpu_kernels.plugin.accepted_ops()
        backend.forward([Chunk(0, TOKENS[:5])])
    products, attentions = 7 * SHAPE.layers + 1, SHAPE.layers
    assert cpu_kernels.plugin.accepted_ops() - before == products + attentions
