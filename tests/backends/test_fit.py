"""The planner, and the real llama.cpp on made-up cards. tests/slow compares with its own fit."""

import logging
from contextlib import closing
from dataclasses import replace

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sessions.backends.base import Chunk
from sessions.backends.capacity import Capacity, capacities
from sessions.backends.embedding.gguf_file import GgufEmbedder
from sessions.backends.fit import CARD_MARGIN, Buffers, Card, Layer, Planner, Sizes
from sessions.backends.llama_cpp.backend import LlamaBackend
from sessions.backends.llama_cpp.dry_run import DryRun
from sessions.backends.loader import fits_in_free_memory
from sessions.cli.doctor_model import model_report
from sessions.config.settings import ModelSettings, Settings
from sessions.errors import StartError
from tests.support import cards
from tests.support.cards import GIB
from tests.support.tiny_gguf import Shape, write_gguf

pytestmark = [pytest.mark.slow, pytest.mark.stand_in]

MIB = 2**20
SMALL = Shape(layers=8, width=256, feed_forward=1024)
SETTINGS = ModelSettings(length=256, slots=2, batch_size=64, threads=1)
TOKENS = list(range(10, 60))


@pytest.fixture(autouse=True)
def _much_ram(monkeypatch):
    monkeypatch.setattr("sessions.backends.hardware.free_memory", lambda: 64 * GIB)


@pytest.mark.parametrize(
    "settings, trained, can_share, first, last",
    [
        ({}, 131072, True, (8192, 32768, 32768), (4096, 4096, 4096)),
        ({}, 2048, True, (2048, 2048, 8192), (2048, 2048, 2048)),
        ({"length": 3000}, 131072, True, (3000, 3000, 12288), (3000, 3000, 3072)),
        ({}, 131072, False, (8192, 8192, 32768), (4096, 4096, 16384)),
    ],
)
def test_the_capacities(settings, trained, can_share, first, last):
    share = settings.get("length", min(trained, 8192))
    found = list(capacities(ModelSettings(**settings), share, trained, can_share=can_share))
    assert (found[0][:3], found[-1][:3]) == (first, last)


@given(
    layers=st.lists(st.builds(Layer, st.integers(0, GIB), st.integers(0, GIB)), min_size=2),
    free=st.lists(st.integers(0, 24 * GIB), max_size=3),
)
def test_any_plan_keeps_the_margins_and_places_each_byte_once(layers, free):
    sizes = Sizes(7, layers, lambda capacity: Buffers([capacity.total] * len(layers), 0))
    present = [Card(str(n), size) for n, size in enumerate(free)]
    capacity = Capacity.separate(256, 1)
    plan = Planner(sizes, ModelSettings(), present, 10**15).plan([capacity])
    assert all(share.size <= card.free - CARD_MARGIN for card, share in plan.cards.items())
    total = 7 + sum(map(sum, layers)) + capacity.total * len(layers)
    assert plan.usage.ram + plan.usage.video == total
    if max(free, default=0) > total + CARD_MARGIN:
        assert not plan.cpu_weights


@pytest.mark.parametrize(
    "name, sizes, settings, tokens, cpu_layers, cpu_experts",
    [
        ("8B", [24], {}, 32768, 0, 0),
        ("8B", [7], {}, 16384, 0, 0),
        ("8B", [0.5], {}, 32768, 33, 0),
        ("8B", [7], {"length": 32768}, 32768, 8, 0),
        ("8B", [24], {"gpu_layers": 10}, 32768, 23, 0),
        ("8B", [5.5], {"kv_offload": False}, 32768, 0, 0),
        ("32B", [16], {}, 4096, 9, 0),
        ("32B", [16, 12], {}, 32768, 0, 0),
        ("30B mixture", [12], {}, 4096, 0, 17),
        ("30B mixture", [24], {"cpu_experts": 999}, 32768, 0, 48),
    ],
)
def test_plans_from_real_dry_runs(name, sizes, settings, tokens, cpu_layers, cpu_experts, tmp_path):
    path = cards.write_outline(tmp_path / "model.gguf", *cards.MODELS[name])
    with cards.installed(*(size * GIB for size in sizes)):
        plan = DryRun(path, ModelSettings(**settings)).plan()
    assert (plan.capacity.total, plan.cpu_layers, plan.cpu_experts) == (
        tokens,
        cpu_layers,
        cpu_experts,
    )


def test_the_doctor_shows_the_plan_and_warns_of_too_little_ram(tmp_path, monkeypatch):
    path = cards.write_outline(tmp_path / "model.gguf", *cards.MODELS["30B mixture"])
    monkeypatch.setattr("sessions.backends.hardware.free_memory", lambda: 4 * GIB)
    settings = Settings(model=str(path))
    with cards.installed(12 * GIB):
        report = "\n".join(model_report(settings))
        assert not fits_in_free_memory(settings)
    assert "Card0 (made up): 49 layers, 10." in report and "CPU: the experts of 1" in report
    assert "only 4.00 GiB is free" in report
    with cards.installed(24 * GIB):
        assert fits_in_free_memory(settings)


def logits_of(backend):
    prefilled = backend.forward([Chunk(0, TOKENS)])[0].copy()
    return np.concatenate([prefilled, *backend.forward([Chunk(0, [7])])])


@pytest.mark.parametrize(
    "architecture, shape, spare",
    [
        ("llama", {}, [16]),
        ("llama", {"experts": 4}, [40]),
        ("qwen35", {"mtp_layers": 1}, [12, 12]),
        ("gemma3", {}, [16]),
    ],
)
def test_a_split_model_takes_what_was_planned_and_computes_the_same(
    architecture, shape, spare, tmp_path
):
    path = write_gguf(tmp_path / "model.gguf", architecture, shape=replace(SMALL, **shape))
    with closing(LlamaBackend(path, {}, SETTINGS)) as on_cpu:
        expected, saved = logits_of(on_cpu), on_cpu.save(0)
        after_saving = on_cpu.forward([Chunk(0, [8])])[0].copy()
    with cards.installed(*(CARD_MARGIN + size * MIB for size in spare)) as used:
        with closing(LlamaBackend(path, {}, SETTINGS)) as split:
            assert split.usage.uses_cpu and all(size > 5 * MIB for size in used())
            assert split.usage.video == pytest.approx(sum(used()), rel=0.15)
            np.testing.assert_allclose(logits_of(split), expected, atol=0.05)
            assert split.fingerprint() == on_cpu.fingerprint()
            split.load(1, saved)
            np.testing.assert_allclose(split.forward([Chunk(1, [8])])[0], after_saving, atol=0.05)
        assert not any(used())


@pytest.mark.parametrize("left", [0, 30 * MIB], ids=["for no weights", "for no KV cache"])
def test_a_load_that_runs_out_of_memory_is_planned_again(left, tmp_path, caplog):
    path = write_gguf(tmp_path / "model.gguf", "llama", shape=SMALL)
    size, settings = 2 * CARD_MARGIN + 16 * MIB, replace(SETTINGS, length=2048)
    with cards.installed(size, hidden=size - left) as used:
        with caplog.at_level(logging.WARNING), closing(LlamaBackend(path, {}, settings)) as backend:
            assert (
                "Planning again with less" in caplog.text and np.isfinite(logits_of(backend)).all()
            )
            assert bool(backend.usage.video) == bool(left)
        with pytest.raises(StartError, match=r"does not fit in memory.*--gpu-layers"):
            LlamaBackend(path, {}, replace(settings, gpu_layers=99))
        assert used() == [0]


def test_scattered_cells_hold_one_long_prompt_and_a_restored_one(tmp_path):
    shape = Shape(layers=1, heads=1, kv_heads=1)
    path = write_gguf(tmp_path / "model.gguf", "llama", shape=shape)
    settings = ModelSettings(slots=2, threads=1)
    with closing(LlamaBackend(path, {}, settings)) as backend:
        assert backend.capacity == (8192, 16384, 16384, True)
        for step in range(40):
            backend.forward([Chunk(slot, [10 + step + slot] * 200, 0) for slot in (0, 1)])
        saved = backend.save(0)
        expected = backend.forward([Chunk(0, [9])])[0].copy()
        backend.load(0, saved)  # No 8,000 free cells are side by side.
        np.testing.assert_allclose(backend.forward([Chunk(0, [9])])[0], expected, atol=0.01)
        backend.rewind(1, 0)
        for _ in range(16):
            assert np.isfinite(backend.forward([Chunk(0, [11] * 512)])[0]).all()


def test_an_embedding_model_stays_on_the_cpu_if_the_card_is_full(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", "llama", pooling=gguf.PoolingType.MEAN)
    vectors = []
    for size in (GIB, GIB / 4):
        with cards.installed(size) as used, closing(GgufEmbedder(path, SETTINGS)) as embedder:
            vectors.append(embedder.embed([TOKENS]))
            assert bool(used()[0]) == (size == GIB)
    np.testing.assert_allclose(*vectors, atol=0.01)
