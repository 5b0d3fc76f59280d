"""The contract of `Backend`, with plain transformers as the oracle."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from sessions.backends.base import Chunk
from sessions.backends.loader import load_backend
from sessions.settings import ModelSettings
from tests.support.tiny import build_adapter, build_llama

TOKENS = np.random.default_rng(0).integers(5, 250, 120).tolist()
TOLERANCE = 0.05


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conformance")
    model = build_llama(folder / "model", head_dim=32)
    adapter = build_adapter(model, folder / "adapter")
    return ModelSettings(
        model=str(model), lora=(f"a={adapter}",), length=128, cache_dir=folder, convert_to="f16"
    )


@pytest.fixture(scope="module")
def oracle(settings):
    def logits(tokens, adapter=False, **config):
        model = AutoModelForCausalLM.from_pretrained(settings.model, dtype="float32", **config)
        if adapter:
            model = PeftModel.from_pretrained(model, settings.lora[0][2:])
        with torch.no_grad():
            return model(torch.tensor([tokens])).logits[0].numpy()

    return logits


@pytest.fixture(params=["off", "on"])
def backend(request, settings):
    backend = load_backend(replace(settings, flash_attention=request.param))
    yield backend
    backend.close()


def run(backend, slot, tokens, adapter=""):
    return backend.forward([Chunk(slot, tokens, len(tokens))], adapter)[0].copy()


def assert_close(got, expected, tolerance=TOLERANCE):
    np.testing.assert_allclose(got, expected, atol=tolerance)


def test_steps_of_any_size_on_a_cache_give_the_oracles_logits(backend, oracle):
    expected = oracle(TOKENS)
    assert backend.forward([Chunk(1, TOKENS[:70], 0)])[0].shape == (0, len(backend.vocabulary))
    assert_close(run(backend, 1, TOKENS[70:71]), expected[70:71])
    assert_close(backend.forward([Chunk(1, TOKENS[71:], 3)])[0], expected[-3:])


def test_neighbours_in_a_step_change_nothing(backend, oracle):
    run(backend, 3, TOKENS[:40])
    chunks = [
        Chunk(3, TOKENS[40:41]),
        Chunk(0, TOKENS[50:59], 2),
        Chunk(1, TOKENS[:5], 0),
        Chunk(2, [9]),
    ]
    long, short, _, single = backend.forward(chunks)
    assert_close(long, oracle(TOKENS[:41])[-1:])
    assert_close(short, oracle(TOKENS[50:59])[-2:])
    assert_close(single, oracle([9]))


def test_rewind(backend, oracle):
    run(backend, 0, TOKENS[:30])
    assert [backend.rewind(0, keep) for keep in (99, 30, 10)] == [30, 30, 10]
    assert_close(run(backend, 0, TOKENS[60:65]), oracle(TOKENS[:10] + TOKENS[60:65])[10:])
    assert backend.rewind(0, 0) == backend.rewind(1, 5) == 0
    assert_close(run(backend, 0, TOKENS[:5]), oracle(TOKENS[:5]))


def test_saved_state_loads_into_any_slot(backend):
    run(backend, 0, TOKENS[:33])
    run(backend, 2, TOKENS[50:100])
    state = bytes(backend.save(0))
    expected = run(backend, 0, TOKENS[33:40])
    backend.load(2, memoryview(state))
    assert_close(run(backend, 2, TOKENS[33:40]), expected, 1e-2)
    with pytest.raises(ValueError):
        backend.load(2, memoryview(state[:100]))
    assert backend.rewind(2, 99) == 0


def test_an_adapter_switches_on_and_off(backend, oracle):
    base, tuned = oracle(TOKENS[:20]), oracle(TOKENS[:20], adapter=True)
    assert np.abs(base - tuned).max() > 10 * TOLERANCE
    for slot, (adapter, expected) in enumerate([("a", tuned), ("", base), ("a", tuned)]):
        assert_close(run(backend, slot, TOKENS[:20], adapter), expected)
    assert backend.fingerprint("a") != backend.fingerprint()


@pytest.mark.parametrize("change", [{"scale": 4}, {"ntk_scale": 4}, {"rope_base": 500}])
def test_rope_settings(settings, oracle, change):
    config = AutoModelForCausalLM.from_pretrained(settings.model).config
    head, rope = config.head_dim, config.rope_parameters
    rope = {
        "scale": rope | {"rope_type": "linear", "factor": 4.0},
        "ntk_scale": rope | {"rope_theta": rope["rope_theta"] * 4 ** (head / (head - 2))},
        "rope_base": rope | {"rope_theta": 500.0},
    }[next(iter(change))]
    expected = oracle(TOKENS, rope_parameters=rope)
    assert np.abs(expected - oracle(TOKENS)).max() > 10 * TOLERANCE
    plain, changed = load_backend(settings), load_backend(replace(settings, **change))
    assert_close(run(changed, 0, TOKENS), expected)
    assert changed.fingerprint() != plain.fingerprint() == load_backend(settings).fingerprint()


@pytest.mark.parametrize(
    "change, tolerance",
    [
        ({"mmap": False, "mlock": True, "kv_offload": False, "device": "cpu"}, TOLERANCE),
        ({"threads": 1, "batch_threads": 2, "batch_size": 120, "slots": 1}, TOLERANCE),
        ({"gpu_layers": 1, "tensor_split": (3, 1), "row_split": True}, TOLERANCE),
        ({"cache_type": "f32"}, TOLERANCE),
        ({"cache_type": "q8_0"}, 0.5),
    ],
)
def test_runtime_flags_leave_the_logits_alone(settings, oracle, change, tolerance):
    backend = load_backend(replace(settings, **change))
    assert_close(run(backend, 0, TOKENS), oracle(TOKENS), tolerance)
