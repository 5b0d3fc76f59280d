"""The scheduler alone: no thread, no forward pass and no model."""

import threading

import pytest

from sessions.engine import batch_limits, reservations
from sessions.engine.cancellation import Cancellation, CancelReason
from sessions.engine.scheduler import BATCHES_PER_ADAPTER
from sessions.errors import Busy
from tests.support.scheduling import Harness


def test_requests_are_admitted_in_order_of_arrival_as_slots_become_free():
    harness = Harness(slots=2)
    for name, max_length in zip("abcd", (1, 3, 1, 1), strict=True):
        harness.add(name, max_length=max_length)
    assert harness.order() == ["a b", "b c", "b d"]
    assert not harness.scheduler.has_work


def test_continuations_are_admitted_before_new_requests():
    harness = Harness(slots=1)
    for name in "abcd":
        harness.add(name, max_length=1, continuation=name in "cd")
    assert harness.order() == ["c", "d", "a", "b"]


def test_followers_wait_for_the_leaders_prefill():
    harness = Harness(slots=3, batch_size=8)
    harness.add("a", length=12, n=3)
    running = []
    for _ in range(3):
        harness.step()
        running.append([harness.names[sequence] for sequence in harness.scheduler.running])
    assert running == [["a"], ["a"], ["a", "a1", "a2"]]


def test_shutdown_refuses_new_requests_but_not_continuations_or_a_started_requests_followers():
    harness = Harness(slots=1)
    harness.add("a", n=2, max_length=2)
    harness.step()
    harness.add("b", n=2)
    harness.add("c", max_length=1, continuation=True)
    harness.scheduler.refuse_new()
    assert harness.order() == ["a", "a1", "a1", "c"]
    with pytest.raises(Busy):
        list(harness.streams["b"])


def test_a_cancelled_sequence_gives_its_slot_to_the_next_in_the_same_step():
    harness = Harness(slots=1)
    harness.add("a", cancellation=(cancellation := Cancellation()))
    harness.add("b")
    assert harness.step() == {"a": 1}
    cancellation.cancel(CancelReason.REQUESTED)
    assert harness.step() == {"b": 1}
    assert [(end.reason, end.text) for end in harness.streams["a"]] == [("cancelled", "x")]


def test_a_waiting_client_is_polled_only_on_admission():
    polls = []
    harness = Harness(slots=1)
    harness.add("a", max_length=3)
    harness.add("b", cancellation=Cancellation(lambda: polls.append(1) or True))
    assert harness.order() == ["a"] * 3
    assert len(polls) == 1


def test_prefill_fills_the_batch_but_is_chunked_beside_a_decoding_sequence():
    harness = Harness(batch_size=100, prefill_chunk=10)
    harness.add("a", length=150)
    assert [harness.step(), harness.step()] == [{"a": 100}, {"a": 50}]
    harness.add("b", length=15)
    assert [harness.step(), harness.step()] == [{"a": 1, "b": 10}, {"a": 1, "b": 5}]


def test_the_shortest_prompt_is_prefilled_first():
    harness = Harness(batch_size=100)
    harness.add("a", length=500)
    harness.add("b", length=30)
    assert harness.step() == {"b": 30, "a": 70}


def test_with_a_seed_the_prompts_last_token_is_computed_separately():
    harness = Harness()
    harness.add("a", length=20, seed=1)
    assert [harness.step(), harness.step()] == [{"a": 19}, {"a": 1}]


def test_adapters_take_turns():
    harness = Harness()
    for name in "ab":
        harness.add(name, lora=name, max_length=2 * BATCHES_PER_ADAPTER)
    assert harness.order() == (["a"] * BATCHES_PER_ADAPTER + ["b"] * BATCHES_PER_ADAPTER) * 2


def test_lowered_limits_rotate_the_sequences_and_are_lifted_later(monkeypatch):
    harness = Harness(slots=3)
    for name in "abc":
        harness.add(name)
    assert harness.scheduler.limits.lower(failed_sequences=4, failed_tokens=4)
    assert [" ".join(harness.step()) for _ in range(3)] == ["a b", "c a", "b c"]
    monkeypatch.setattr(batch_limits, "RECOVERY_SECONDS", -1)
    assert harness.step().keys() == set("abc")


def test_a_slot_stays_free_between_the_stages_of_a_reply(monkeypatch):
    monkeypatch.setattr(reservations, "RESERVED_SECONDS", 600)
    harness, ended = Harness(slots=1), threading.Event()
    harness.add("a", max_length=1, ended=ended)
    harness.add("b", max_length=1)
    assert harness.order() == ["a"]
    harness.add("c", max_length=1, ended=ended, continuation=True)
    assert harness.order() == ["c"]
    ended.set()
    assert harness.order() == ["b"]


def test_a_reservation_lapses(monkeypatch):
    monkeypatch.setattr(reservations, "RESERVED_SECONDS", -1)
    harness = Harness(slots=1)
    harness.add("a", max_length=1, ended=threading.Event())
    harness.add("b", max_length=1)
    assert harness.order() == ["a", "b"]
