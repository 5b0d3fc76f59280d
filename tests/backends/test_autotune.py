"""Choices by measurement, on a clock that the test supplies."""

import pytest

from sessions.backends import autotune
from sessions.backends.convert import checkpoint_to_gguf
from sessions.backends.llama_cpp import attention
from sessions.backends.loader import load_backend
from sessions.config.settings import ModelSettings
from tests.support.scripted import ScriptedBackend

CLIFF = {1: 31, 16: 168, 32: 313, 64: 312, 128: 540, 256: 1000}
LINEAR = {1: 23, 16: 95, 32: 190, 64: 378, 128: 789}
SLOW = {1: 400, 16: 900, 64: 3000}
GPU = {1: 10, 16: 11, 32: 12, 64: 15, 128: 24, 256: 42}


@pytest.mark.parametrize("times, expected", [(CLIFF, 64), (LINEAR, 16), (SLOW, 16), (GPU, 256)])
def test_the_chunk_is_the_cheapest_for_each_token_within_a_short_pause(
    tmp_path, monkeypatch, times, expected
):
    monkeypatch.setattr(autotune, "timed", lambda backend, sizes: times[sizes[0]] / 1000)
    assert autotune.best_chunk(ScriptedBackend(), tmp_path, "this machine") == expected
    monkeypatch.setattr(autotune, "timed", None)
    assert autotune.best_chunk(ScriptedBackend(), tmp_path, "this machine") == expected


@pytest.mark.parametrize("context", [16, 100, 4096])
def test_measuring_fits_any_context_and_leaves_the_slot_empty(tmp_path, context):
    backend = ScriptedBackend(context=context)
    assert autotune.best_chunk(backend, tmp_path, 1) >= 16
    assert backend.rewind(0, 1) == 0


def test_a_damaged_record_is_measured_again_and_none_is_where_it_cannot_be_kept(tmp_path):
    def choose(folder, measured):
        return autotune.remembered(folder, "size", (), (1, 2, 3), 1, lambda: measured)

    assert [choose(tmp_path, 2), choose(tmp_path, 3)] == [2, 2]
    [record] = (tmp_path / "measured").iterdir()
    record.write_bytes(b"\xff7")
    assert [choose(tmp_path, 3), choose(record, 3)] == [3, 1]


@pytest.mark.parametrize("plain_seconds, mode", [(0.5, "off"), (0.95, "auto"), (2, "auto")])
def test_the_attention_mode_is_measured_once_and_holds(
    tiny, tmp_path, monkeypatch, plain_seconds, mode
):
    path = checkpoint_to_gguf(tiny("llama"), tmp_path, "f16")
    settings, made = ModelSettings(model=str(path), cache_dir=tmp_path, device="cpu"), {}

    def make(path, adapters, settings, real=attention.LlamaBackend):
        backend = real(path, adapters, settings)
        made[backend] = plain_seconds if settings.flash_attention == "off" else 1
        return backend

    with monkeypatch.context() as patches:
        patches.setattr(attention, "LlamaBackend", make)
        patches.setattr(autotune, "timed", lambda backend, sizes: made[backend])
        first = load_backend(settings).fingerprint()
    assert attention.with_attention_mode(path, settings).flash_attention == mode
    assert load_backend(settings).fingerprint() == first
