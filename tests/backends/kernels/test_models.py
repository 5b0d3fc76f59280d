"""Whole models give the same logits with our kernels as with the stock ones."""

from contextlib import closing

import llama_cpp as llama
import numpy as np
import pytest

from sessions.backends.base import Chunk
from sessions.backends.loader import load_backend
from sessions.config.settings import ModelSettings
from tests.support.logits import TOKENS, gap
from tests.support.tiny_gguf import Shape, write_gguf

SHAPE = Shape(layers=3, width=256, feed_forward=256, head_size=64)
# The stock kernels round activations to 8 bits. A wrong mask or row gives several times this.
ROUNDING = 0.1


def quantise(source, file_type):
    params = llama.llama_model_quantize_default_params()
    params.ftype = file_type
    target = source.with_name("quantised.gguf")
    assert llama.llama_model_quantize(bytes(source), bytes(target), params) == 0
    return target


def conversation(backend):
    """A prefill beyond the sliding window, two streams whose cells interleave, and a draft."""
    batches = [[Chunk(0, TOKENS[:200], 200)], [Chunk(2, TOKENS[200:230], 30)]]
    batches += [[Chunk(0, [token]), Chunk(2, [token])] for token in TOKENS[230:240]]
    batches += [[Chunk(0, TOKENS[240:245], 5), Chunk(1, TOKENS[:12], 12)]]
    return np.concatenate([rows.copy() for batch in batches for rows in backend.forward(batch)])


@pytest.mark.parametrize(
    "architecture, file_type, settings",
    [
        ("gemma3", "Q8_0", {"threads": 3}),
        ("qwen35", "Q8_0", {}),
        ("gemma3", "Q8_0", {"flash_attention": "off"}),
        ("gemma3", "Q8_0", {"cache_type": "q8"}),
        ("gemma3", "F16", {"threads": 1, "batch_threads": 2}),
        ("gemma3", "Q4_0", {}),  # llama.cpp repacks these two, in another extra buffer type.
        ("qwen35", "Q4_K_M", {}),
    ],
    ids=str,
)
def test_two_models_in_one_process(cpu_kernels, tmp_path, architecture, file_type, settings):
    source = write_gguf(tmp_path / "model.gguf", architecture, shape=SHAPE)
    path = quantise(source, getattr(llama, f"LLAMA_FTYPE_MOSTLY_{file_type}"))

    def load(**more):
        return closing(load_backend(ModelSettings(model=str(path), length=300, **settings, **more)))

    with load() as ours, load(cpu_kernels=False) as stock:
        before = cpu_kernels.plugin.accepted_ops()
        got = conversation(ours)
        after = cpu_kernels.plugin.accepted_ops()
        expected = conversation(stock)
        assert before < after == cpu_kernels.plugin.accepted_ops()
        assert ours.fingerprint() != stock.fingerprint()
    assert gap(got, expected) < ROUNDING
