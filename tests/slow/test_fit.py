"""Our plans beside llama.cpp's own fit, on made-up cards. llama.cpp measures both."""

import ctypes

import llama_cpp as llama
import pytest

from sessions.backends.llama_cpp import parameters
from sessions.backends.llama_cpp.dry_run import DryRun
from sessions.config.settings import ModelSettings
from tests.support import cards
from tests.support.cards import GIB

SETTINGS = ModelSettings()


@pytest.fixture(scope="module")
def oracle():
    return cards.compiled("llama_fit", *(f"common/{name}.cpp" for name in ("fit", "json", "log")))


def measure(oracle, path, model, context, count):
    """The weights on the CPU, and all that is on each of `count` cards."""
    weights, total = ((ctypes.c_size_t * (count + 1))() for _ in range(2))
    oracle.measure(bytes(path), ctypes.byref(model), ctypes.byref(context), weights, total)
    return weights[count], total[:count]


@pytest.mark.parametrize("sizes", [[8], [12], [16], [24], [12, 8]], ids=str)
@pytest.mark.parametrize("name", cards.MODELS)
def test_a_plan_fits_and_leaves_the_cpu_little_more_than_llama_cpps(
    oracle, name, sizes, tmp_path, monkeypatch
):
    monkeypatch.setattr("sessions.backends.hardware.free_memory", lambda: 64 * GIB)
    path = cards.write_outline(tmp_path / "model.gguf", *cards.MODELS[name])
    with cards.installed(*(size * GIB for size in sizes)):
        dry_run = DryRun(path, SETTINGS)
        plan = dry_run.plan()
        layers = {dry_run.cards[card]: share.layers for card, share in plan.cards.items()}
        model = parameters.for_model(SETTINGS, layers, plan.cpu_experts)
        context = parameters.for_context(SETTINGS, dry_run.tokenizer.model, plan.capacity)
        model.use_extra_bufts = False  # Beside a CUDA card, llama.cpp repacks no weights.
        ours, used = measure(oracle, path, model, context, len(plan.cards))

        model, context.n_ctx = llama.llama_model_default_params(), 0
        model.use_extra_bufts = False
        assert oracle.fit(bytes(path), ctypes.byref(model), ctypes.byref(context)) == 0
        theirs, _ = measure(oracle, path, model, context, len(sizes))
    errors = [share.size - size for share, size in zip(plan.cards.values(), used, strict=True)]
    print(f"\n{name} on {sizes}: {plan.capacity.total} / {context.n_ctx} tokens", end=", ")
    print(f"{ours / GIB:.2f} / {theirs / GIB:.2f} GiB on the CPU, error {max(errors, key=abs):,}")
    assert all(-GIB / 8 < error < GIB / 4 for error in errors)
    assert ours <= 1.05 * theirs + GIB / 2
