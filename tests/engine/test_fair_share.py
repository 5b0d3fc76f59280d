"""Who gets a slot, and pausing. The scheduler's tests run on a clock that ticks once per batch."""

import random
import threading
from collections import Counter
from itertools import groupby
from types import SimpleNamespace

import pytest

from sessions.backends.capacity import Capacity
from sessions.engine import fair_share, reservations, scheduler, shared_memory
from sessions.engine.base import CacheOwner, Finished
from sessions.engine.cancellation import Cancellation, CancelReason
from tests.support.engine import cold, result, submit, text, together
from tests.support.scheduling import Harness
from tests.support.scripted import ScriptedBackend

SLICE = 10
SHARED = Capacity(1024, 4096, 4096, is_shared=True)
ALICE, BOB = CacheOwner("alice"), CacheOwner("bob")
ALICES_CHAT = CacheOwner("alice", "chat")


@pytest.fixture
def make(monkeypatch):
    def make(**options):
        ticks = SimpleNamespace(monotonic=lambda: 0)
        for module in (fair_share, scheduler, shared_memory):
            monkeypatch.setattr(module, "time", ticks)
        harness = Harness(time_slice=SLICE, **options)
        ticks.monotonic = lambda: harness.steps
        return harness

    return make


def run(harness, steps):
    """How many tokens each name's first letter got."""
    return Counter(name[0] for _ in range(steps) for name in harness.step())


def wait_of(harness, owner):
    """The number of batches that pass before a new, short request is in one."""
    harness.add("z", owner=owner, max_length=1)
    return next(batches for batches in range(1000) if "z" in harness.step())


@pytest.mark.parametrize("slots", [1, 2, 4])
@pytest.mark.parametrize("owner", [BOB, ALICES_CHAT, ALICE])
@pytest.mark.parametrize("after", [1, 13, 200])
def test_a_short_turn_waits_one_slice_for_many_endless_completions(make, slots, owner, after):
    harness = make(slots=slots)
    harness.add("a", owner=ALICE, n=16)
    run(harness, after)
    assert wait_of(harness, owner) <= SLICE


@pytest.mark.parametrize("length", [3, 1000])
@pytest.mark.parametrize("owner", [BOB, ALICES_CHAT, ALICE])
def test_a_short_turn_does_not_wait_for_a_batch_job(make, length, owner):
    harness = make(slots=4)
    for number in range(100):
        harness.add(f"a{number}", owner=ALICE, max_length=length)
    for _ in range(4):
        run(harness, SLICE + 3)
        assert wait_of(harness, owner) <= SLICE


def test_latecomers_take_only_every_other_slot_from_a_backlog(make):
    harness = make(slots=1)
    for number in range(SLICE + 3):
        harness.add(f"a{number}", max_length=1)
    run(harness, SLICE)
    for name in "bcd":
        harness.add(name, max_length=1)
    assert harness.order() == ["d", "a10", "c", "a11", "b", "a12"]


def steps_of_one_reply(harness, length, batches):
    """The first letters of the batches, while the reply "a" takes one step after another."""
    reply = {"max_length": length, "cancellation": Cancellation(), "ended": threading.Event()}
    harness.add("a", **reply)
    harness.add("b")
    order = ""
    for _ in range(batches):
        order += "".join(harness.step())
        unfinished = [*harness.scheduler.running, *harness.scheduler.waiting]
        if "a" not in map(harness.names.get, unfinished):
            order += "".join(harness.step())  # The next step arrives a moment later.
            harness.add("a", continuation=True, **reply)
    return order


@pytest.mark.parametrize("length", [1, 4])
def test_a_reply_in_steps_takes_turns_like_any_other(make, monkeypatch, length):
    monkeypatch.setattr(reservations, "RESERVED_SECONDS", 600)
    order = steps_of_one_reply(make(slots=1), length, 300)
    longest_wait = max(map(len, order.split("b")))
    assert order.count("a") >= 75 and longest_wait <= fair_share.LONG_REPLY_SLICES * SLICE


def test_a_reply_of_many_quick_steps_gives_way_after_its_slice(make):
    harness, reply = make(slots=1), Cancellation()
    harness.add("a", max_length=1, cancellation=reply)
    harness.add("b", max_length=1)
    order = []
    for _ in range(SLICE + 2):
        order += harness.step()
        harness.add("a", max_length=1, cancellation=reply, continuation=True)
    assert order.index("b") == SLICE


@pytest.mark.parametrize("slots", [1, 3, 4])
def test_keys_get_equal_shares_however_much_they_ask_for(make, slots):
    harness = make(slots=slots)
    for number in range(slots):
        harness.add(f"b{number}", owner=BOB, max_length=4000)
    harness.add("a", owner=ALICE, n=16, max_length=4000)
    harness.add("ac", owner=ALICES_CHAT, n=16, max_length=4000)
    tokens = run(harness, 1000)
    assert tokens.total() == 1000 * slots
    assert tokens["b"] == pytest.approx(tokens["a"], rel=0.25)


def test_a_flood_of_short_requests_does_not_starve_a_long_reply(make):
    harness = make(slots=2)
    harness.add("a", max_length=200)
    for number in range(200):
        harness.add(f"b{number}", max_length=3)
    assert run(harness, 200)["a"] == 200


def test_long_replies_take_long_turns(make):
    harness = make(slots=1)
    harness.add("a", max_length=100)
    harness.add("b", max_length=100)
    turn = fair_share.LONG_REPLY_SLICES * SLICE
    assert "".join(harness.order()).startswith("a" * SLICE + "b" * turn + "a" * turn + "b")


def test_the_completions_of_one_request_do_not_pause_each_other(make):
    harness = make(slots=1)
    harness.add("a", n=2, max_length=100)
    assert harness.order() == ["a"] * 100 + ["a1"] * 100


def test_without_memory_for_more_paused_replies_only_other_lanes_start(make):
    harness = make(slots=2, paused_bytes=0)
    for number in range(20):
        harness.add(f"a{number}", owner=ALICE)
    for _ in range(5):
        run(harness, 40)
        assert wait_of(harness, BOB) <= SLICE
    assert sum(bool(sequence.paused_kv_cache) for sequence in harness.scheduler.waiting) <= 2


@pytest.mark.parametrize("how", ["cancel", "delete", "stop"])
def test_a_paused_reply_can_be_cancelled_deleted_or_finished_at_shutdown(make, how):
    harness, cancellation = make(slots=1), Cancellation()
    harness.add("a", owner=ALICES_CHAT, cancellation=cancellation, max_length=30)
    harness.add("b", owner=BOB, max_length=5)
    assert run(harness, SLICE + 1) == {"a": SLICE, "b": 1}
    if how == "cancel":
        cancellation.cancel(CancelReason.REQUESTED)
    elif how == "delete":
        harness.scheduler.cancel_running(ALICES_CHAT)
    else:
        harness.scheduler.refuse_new()
    harness.order()
    [end] = harness.streams["a"]
    assert (end.reason, end.tokens) == (("length", 30) if how == "stop" else ("cancelled", SLICE))


@pytest.mark.parametrize("kv_cache_ram", [0, 0.5, 100])
@pytest.mark.parametrize("cache", [{}, {"can_rewind": False}, {"sliding_window": 16}], ids=str)
def test_pausing_changes_no_reply_and_computes_nothing_twice(start, cache, kv_cache_ram):
    backend = ScriptedBackend(slots=2, batch_size=64, adapters=["x"], **cache)
    engine = start(backend, time_slice=1e-9, kv_cache_ram=kv_cache_ram, kv_cache_disk=0)
    rng = random.Random(str(cache))
    jobs = [
        (bytes([n]) + text(n, rng.randrange(200)), rng.randrange(1, 40), rng.choice(["", "x"]))
        for n in range(8)
    ]

    def submission(prompt, length, lora):
        owner = rng.choice([ALICE, BOB, ALICES_CHAT])
        return lambda: submit(engine, prompt, source=owner, max_length=length, lora=lora)

    ends = list(map(result, together(backend, *(submission(*job) for job in jobs))))
    assert [(end.text, end.cached_tokens) for end in ends] == [(cold(*job), 0) for job in jobs]
    assert backend.computed == sum(len(prompt) + length - 1 for prompt, length, _ in jobs)
    assert backend.loads > len(jobs) and not backend.wrong_checkpoints


def test_a_prompt_that_is_being_scored_resumes_where_it_was_paused(start):
    def scores(time_slice):
        backend = ScriptedBackend(slots=1)
        engine = start(backend, time_slice=time_slice, kv_cache_disk=0)
        fields = {"echo": True, "logprobs": 2, "max_length": 2, "stream": False}
        streams = together(
            backend, *(lambda n=n: submit(engine, text(n, 400), **fields) for n in range(2))
        )
        ends = [event for stream in streams for event in stream if isinstance(event, Finished)]
        return [list(end.logprobs) for end in ends], backend.computed, backend.loads > 0

    *paused, was_paused = scores(1e-9)
    assert was_paused and (*paused, False) == scores(0)


def test_many_pauses_keep_a_hybrid_models_checkpoint_at_the_end_of_the_prompt(start):
    backend = ScriptedBackend(slots=1, can_rewind=False)
    engine = start(backend, time_slice=1e-9, kv_cache_disk=0)
    streams = together(
        backend, *(lambda n=n: submit(engine, text(n, 400), max_length=300) for n in range(2))
    )
    assert all(map(result, streams)) and backend.loads > 20
    assert result(submit(engine, text(0, 400), max_length=1)).cached_tokens > 380


def test_a_short_turn_displaces_a_request_that_has_all_the_memory(make):
    for owner in (ALICE, BOB):
        harness = make(slots=4, capacity=SHARED)
        harness.add("a", 3800, owner=ALICE)
        run(harness, 20)
        assert wait_of(harness, owner) <= SLICE + 1
        assert run(harness, 20)["a"] > 10


def test_a_lanes_large_requests_run_in_order_without_copies(make):
    harness = make(slots=4, capacity=SHARED)
    for name in "abc":
        harness.add(name, 2500, owner=ALICE, max_length=10 * SLICE)
    assert [name for name, _ in groupby(harness.order())] == ["a", "b", "c"]


def test_small_requests_cannot_keep_a_large_one_out(make):
    harness = make(slots=4, capacity=SHARED)
    harness.add("s", owner=ALICE, max_length=5)
    harness.add("L", 3900, owner=ALICE, max_length=1)
    for step in range(4 * SLICE):
        harness.add(f"s{step}", owner=ALICE, max_length=3)
        if "L" in harness.step():
            return
    pytest.fail("It never started.")


@pytest.mark.parametrize("time_slice", [0, SLICE])
def test_a_reply_keeps_its_memory_between_two_stages(time_slice, monkeypatch):
    monkeypatch.setattr(reservations, "RESERVED_SECONDS", 60)
    harness, ended = Harness(slots=4, capacity=SHARED, time_slice=time_slice), threading.Event()
    harness.add("a", 2500, ended=ended, max_length=2)
    harness.add("b", 2500, max_length=2)
    assert set(harness.order()) == {"a"}
    harness.add("answer", 2510, continuation=True, ended=ended, max_length=2)
    assert set(harness.order()) == {"answer"}
    ended.set()
    assert set(harness.order()) == {"b"}


def test_a_paused_reply_gets_its_turn_while_others_displace_each_other(make):
    harness = make(slots=4, capacity=SHARED)
    harness.add("a", 3800, owner=ALICE)
    steps_of_a = 0
    for step in range(40 * SLICE):
        if step % (3 * SLICE) == 0:
            harness.add(f"b{step}", 2900, owner=BOB, max_length=3 * SLICE)
            harness.add(f"c{step}", 1500, owner=CacheOwner("carol"), max_length=3 * SLICE)
        steps_of_a += "a" in harness.step()
    assert steps_of_a >= 5 * SLICE
