"""Choices by measurement, on a clock that the test supplies."""

import pytest

from sessions.backends import autotune
from tests.support.scripted import ScriptedBackend

CLIFF = {1: 31, 16: 168, 32: 313, 64: 312, 128: 540, 256: 1000}
LINEAR = {1: 23, 16: 95, 32: 190, 64: 378, 128: 789}
SLOW = {1: 400, 16: 900, 64: 3000}
GPU = {1: 10, 16: 11, 32: 12, 64: 15, 128: 24, 256: 42}


@pytest.mark.parametrize("times, expected", [(CLIFF, 64), (LINEAR, 16), (SLOW, 16), (GPU, 256)])
def test_the_chunk_is_the_cheapest_for_each_token_within_a_short_pause(
    tmp_path, monkeypatch, times, expected
):
    monkeypatch.setattr(autotune, "timed", lambda backend, tokens: times[tokens] / 1000)
    assert autotune.best_chunk(ScriptedBackend(), tmp_path, threads=2) == expected
    monkeypatch.setattr(autotune, "timed", None)
    assert autotune.best_chunk(ScriptedBackend(), tmp_path, threads=2) == expected


@pytest.mark.parametrize("context", [16, 100, 4096])
def test_measuring_fits_any_context_and_leaves_the_slot_empty(tmp_path, context):
    backend = ScriptedBackend(context=context)
    assert autotune.best_chunk(backend, tmp_path, threads=1) >= 16
    assert backend.rewind(0, 1) == 0


def test_a_damaged_record_is_measured_again_and_an_unwritable_one_gives_the_default(tmp_path):
    def choose(path, measured):
        return autotune.remembered(path, lambda: measured)

    record = tmp_path / "measured" / "record"
    assert [choose(record, 32), choose(record, 128)] == [32, 32]
    record.write_bytes(b"\xff7")
    assert [choose(record, 128), choose(record / "below-a-file", 128)] == [128, 64]
