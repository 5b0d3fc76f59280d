"""EXL2 and GPTQ weights. They run on fused kernels and CUDA graphs, which have no stand-ins."""

from functools import partial

import numpy as np
import pytest

from sessions.backends.base import Chunk
from sessions.backends.loader import load_backend
from sessions.config.settings import ModelSettings
from tests.support.logits import ROUNDING, TOKENS, gap, run
from tests.support.quantised import SIZES, to_exl2, to_gptq
from tests.support.tiny import QWEN2, QWEN3, build_adapter, build_model

pytestmark = pytest.mark.gpu

WINDOW = {"sliding_window": 16, "head_dim": 64}
CASES = {
    "exl2-llama": (to_exl2, {}),
    "exl2-qwen2": (to_exl2, QWEN2),
    "exl2-qwen3": (to_exl2, QWEN3 | {"head_dim": 128}),
    "gptq-llama": (to_gptq, {}),
    "gptq-act-order-mistral": (
        partial(to_gptq, act_order=True),
        {"model_type": "mistral"} | WINDOW,
    ),
    "gptq-granite": (
        to_gptq,
        {"model_type": "granite", "residual_multiplier": 0.25, "attention_multiplier": 0.125},
    ),
}


@pytest.fixture(scope="module", params=CASES)
def folders(request, tmp_path_factory):
    """The quantised model, the same weights unquantised, and an adapter on every projection."""
    quantise, config = CASES[request.param]
    root = tmp_path_factory.mktemp("quantised")
    plain = build_model(root / "plain", **SIZES | config)
    adapter = build_adapter(plain, root / "adapter", strength=0.05)
    return quantise(plain, root / "quantised"), plain, adapter


@pytest.fixture
def load(folders, cache_dir):
    def load(**settings):
        given = {"model": str(folders[0]), "cache_dir": cache_dir, "length": 300} | settings
        backend = load_backend(ModelSettings(**given))
        assert backend.kind == "exllama"
        return backend

    return load


def test_prefill_and_short_chunks(load, folders, oracle):
    """Up to 32 tokens use the quantised kernels, and more are multiplied in FP16."""
    backend = load()
    steps = [run(backend, 1, TOKENS[a:b]) for a, b in [(0, 250), (250, 251), (251, 280)]]
    assert gap(np.concatenate(steps), oracle(folders[1], TOKENS)) < ROUNDING


@pytest.mark.parametrize("slots", [[2], [0, 1, 3]])
def test_decoding_before_and_after_the_cuda_graphs_are_captured(load, folders, oracle, slots):
    """The library captures a graph once it has seen a batch's shape 205 times."""
    backend, expected = load(), oracle(folders[1], TOKENS)
    backend.forward([Chunk(slot, TOKENS[: 5 + slot], 0) for slot in slots])
    steps = [
        backend.forward([Chunk(slot, [TOKENS[5 + slot + step]]) for slot in slots])
        for step in range(260)
    ]
    for slot, rows in zip(slots, zip(*steps, strict=True), strict=True):
        assert gap(np.concatenate(rows), expected[5 + slot :][:260]) < ROUNDING


def test_an_adapter_switches_on_and_off(load, folders, oracle):
    _, plain, adapter = folders
    backend = load(lora=(f"a={adapter}",))
    base, tuned = oracle(plain, TOKENS[:60]), oracle(plain, TOKENS[:60], adapter)
    assert gap(base, tuned) > 3 * ROUNDING
    for slot, (name, expected) in enumerate([("a", tuned), ("", base)] * 2):
        steps = [run(backend, slot, TOKENS[a:b], name) for a, b in [(0, 50), (50, 51), (51, 60)]]
        assert gap(np.concatenate(steps), expected) < ROUNDING


def test_a_quantised_cache_in_a_batch_across_pages(load, folders, oracle):
    backend, expected = load(cache_type="q8"), oracle(folders[1], TOKENS)
    backend.forward([Chunk(0, TOKENS[:253], 0), Chunk(2, TOKENS[:6], 0)])
    for step in range(8):
        long, short = backend.forward(
            [Chunk(0, [TOKENS[253 + step]]), Chunk(2, [TOKENS[6 + step]])]
        )
        assert gap(long, expected[[253 + step]]) < 0.1 and gap(short, expected[[6 + step]]) < 0.1
