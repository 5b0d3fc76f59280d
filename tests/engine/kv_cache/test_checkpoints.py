"""Checkpoints in the engine. A scripted checkpoint takes 10 kB, and each token 1 kB."""

import pytest

from sessions.engine.base import CacheOwner
from sessions.engine.kv_cache.checkpoints import MAX_IN_SLOT, MAX_SAVED
from tests.support.engine import cold, computed, result, settle, submit, text
from tests.support.scripted import ScriptedBackend

pytestmark = pytest.mark.usefixtures("quick_idle")

KINDS = {"recurrent": {"can_rewind": False}, "sliding": {"sliding_window": 32}}


@pytest.fixture(params=KINDS)
def backend(request):
    return lambda **options: ScriptedBackend(**KINDS[request.param], **options)


def held(engine):
    """The number of checkpoints in each slot."""
    return [len(slot.checkpoints.states) for slot in engine._slots._all]


@pytest.mark.parametrize("tier", ["slot", "ram", "disk"])
def test_a_prompt_resumes_at_a_checkpoint_in_any_tier(start, backend, tier):
    engine = start(backend(slots=1))
    computed(engine, text("a"), "a", checkpoints=[200, 100])
    if tier == "ram":
        computed(engine, b"something else", "b")
    if tier == "disk":
        engine.close()
        engine = start(backend(slots=1))
    end = result(submit(engine, text("a")[:210] + b"?", source=CacheOwner("", "a")))
    assert (end.cached_tokens, end.tier) == (200, tier)
    assert end.text == cold(text("a")[:210] + b"?")
    assert computed(engine, text("a")[:100] + b"?", "a") == 1


def test_a_raw_prompt_can_be_repeated_or_have_its_end_changed(start, backend):
    engine = start(backend())
    result(submit(engine, text("a"), max_length=100))
    assert computed(engine, text("a")) <= 6
    assert computed(engine, text("a")[:-4] + b"more") <= 6


def test_a_short_turn_is_one_batch_and_can_be_repeated_from_an_earlier_checkpoint(start, backend):
    engine = start(scripted := backend(slots=1))
    computed(engine, text("a"), "a", checkpoints=[296])
    turn = text("a") + b"A short query, and no more."
    scripted.steps.clear()
    computed(engine, turn, "a", checkpoints=[len(turn) - 4])
    assert len(scripted.steps) == 1
    assert computed(engine, turn, "a") <= 32


def test_completions_share_the_prompt_while_the_first_is_running(start, backend):
    engine = start(backend(slots=3), kv_cache_ram=0, kv_cache_disk=0)
    ends = list(submit(engine, text("a"), n=3, max_length=100, stream=False))
    assert {end.text for end in ends} == {cold(text("a"), 100)}
    assert sorted(end.cached_tokens for end in ends)[1] >= 294


def test_where_prompts_diverge_is_learned(start, backend):
    engine = start(backend())
    document = text("document", 1400)
    costs = [computed(engine, document + text(n, 100)) for n in range(4)]
    assert costs[0] == 1500 and costs[1] <= 100 + 512 and max(costs[2:]) <= 100 + 4


def test_the_end_of_a_long_reply_can_be_taken_back(start, backend):
    engine = start(backend(slots=1))
    said = result(submit(engine, text("a"), max_length=500)).text.encode()
    computed(engine, b"another request takes the slot", "b")
    assert computed(engine, text("a") + said[:-5] + b"!") <= 17


def test_checkpoints_are_not_shared_between_keys_or_adapters(start, backend):
    engine = start(backend(adapters=["x"], slots=1))
    assert computed(engine, text("a"), "a") == 300
    assert computed(engine, text("a"), "a", owner="another key") == 300
    assert computed(engine, text("a"), "a", lora="x") == 300
    assert computed(engine, text("a"), "a", lora="x") <= 6
    assert computed(engine, text("a"), "a") <= 6


def test_deleting_a_conversation_erases_its_checkpoints(start, backend, tmp_path):
    engine = start(backend())
    computed(engine, text("a"), "a", checkpoints=[100])
    settle(engine)
    assert any(held(engine)) and any((tmp_path / "state").iterdir())
    engine.forget(CacheOwner("", "a"))
    assert not any(held(engine)) and not any((tmp_path / "state").iterdir())
    assert engine._tiers._ram.size == 0 and not engine._tiers._ram._checkpoints


def test_a_long_chat_keeps_a_bounded_number_and_one_file(start, backend, tmp_path):
    engine = start(backend())
    for length in range(200, 3001, 100):
        computed(engine, text("a", length), "a", checkpoints=[length - 3, length - 50, 40])
        assert max(held(engine)) <= MAX_IN_SLOT
    assert computed(engine, text("a", 2000) + b"!", "fork") < 1000
    engine.forget(CacheOwner("", "fork"))
    engine.close()
    [file] = (tmp_path / "state").iterdir()
    assert file.stat().st_size < 3_020_000 + MAX_SAVED * 10_000
    assert computed(start(backend()), text("a", 40) + b"!", "b") == 1


def test_the_memory_limit_keeps_the_most_important_of_each_slot(start, backend):
    engine = start(backend(slots=2), checkpoint_ram=0.02, kv_cache_ram=0, kv_cache_disk=0)
    for name in "ab":
        computed(engine, text(name), name, checkpoints=[200, 100, 50])
    assert held(engine) == [1, 1]
    assert [computed(engine, text(name)[:200] + b"!", name) for name in "ab"] == [1, 1]


def test_a_small_tier_gets_the_kv_cache_with_fewer_checkpoints(start, backend):
    engine = start(backend(slots=1), kv_cache_ram=0.33, kv_cache_disk=0)
    computed(engine, text("a"), "a", checkpoints=[200, 150, 100, 50])
    computed(engine, b"short", "b")
    assert computed(engine, text("a")[:200] + b"!", "a") == 1


@pytest.mark.parametrize(
    "options, settings", [({}, {}), ({"can_rewind": False}, {"checkpoint_ram": 0})]
)
def test_without_checkpoints_a_prompt_is_one_batch(start, options, settings):
    engine = start(backend := ScriptedBackend(**options), **settings)
    computed(engine, text("a"), "a", checkpoints=[100])
    assert len(backend.steps) == 1 and not any(held(engine))
    assert not engine.model.needs_checkpoints


@pytest.mark.parametrize("operation", ["checkpoint", "restore"])
def test_a_back_end_that_fails_at_checkpoints_still_answers(start, operation):
    engine = start(backend := ScriptedBackend(can_rewind=False))
    setattr(backend, operation, lambda *_: 1 // 0)
    assert [computed(engine, text("a"), "a") for _ in range(2)] == [300, 300]


TABLE = 36 + 4 * (32 + 300)  # After the header and the key.


@pytest.mark.parametrize("offset", [15, TABLE, TABLE + 1, TABLE + 9, TABLE + 16, -1])
def test_a_damaged_checkpoint_costs_time_and_nothing_else(start, tmp_path, offset):
    engine = start(ScriptedBackend(can_rewind=False))
    computed(engine, text("a"), "a")
    engine.close()
    [file] = (tmp_path / "state").iterdir()
    data = bytearray(file.read_bytes())
    data[offset] ^= 3
    file.write_bytes(data)
    assert computed(start(ScriptedBackend(can_rewind=False)), text("a"), "a") == 300
