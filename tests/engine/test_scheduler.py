"""The scheduler alone: no thread, no forward pass and no model."""

import threading

import numpy as np
import pytest

from sessions.config.settings import EngineSettings
from sessions.engine import batch_limits, reservations
from sessions.engine.base import EventStream, ModelInfo, Request
from sessions.engine.cancellation import Cancellation, CancelReason
from sessions.engine.kv_cache.slots import Slots
from sessions.engine.kv_cache.tiers import CacheTiers
from sessions.engine.scheduler import BATCHES_PER_ADAPTER, Scheduler
from sessions.engine.sequence import Sequence
from sessions.errors import Busy
from sessions.sampling_params import SamplingParams
from tests.support.scripted import ByteTokenizer, ScriptedBackend

MODEL = ModelInfo(kind="none", tokenizer=ByteTokenizer(), context=4096, adapters=frozenset("ab"))


class Harness:
    """Plays the engine's part. Sequences have one-letter names, and always sample "x"."""

    def __init__(self, slots=2, batch_size=512, chunk=64, speculative_decoding=False):
        tiers = CacheTiers(EngineSettings(state_ram=0), None)
        pool = Slots(ScriptedBackend(model=None, slots=slots), tiers)
        self.scheduler = Scheduler(
            pool, batch_size, chunk, speculative_decoding=speculative_decoding
        )
        self.names, self.streams = {}, {}

    def add(self, name, length=1, continuation=False, cancellation=None, ended=None, **fields):
        """The followers of "a" are named "a1", "a2" and so on."""
        params = SamplingParams(**{"temperature": 0, "max_length": 1000} | fields)
        request = Request(
            [ord(name)] * length,
            params,
            cancellation=cancellation or Cancellation(),
            is_continuation=continuation,
            reply_ended=ended,
        )
        self.streams[name] = stream = EventStream(params.n)
        leader = None
        for index in range(params.n):
            sequence = Sequence(request, MODEL, stream, leader, index)
            leader = leader or sequence
            self.names[sequence] = f"{name}{index or ''}"
            self.scheduler.add(sequence)

    def step(self):
        """The next batch, as the number of tokens for each name."""
        batch = self.scheduler.schedule()
        for sequence, chunk in batch.items():
            slot = self.scheduler.running[sequence]
            slot.tokens += chunk.tokens
            if chunk.outputs:
                logits = np.zeros((1, len(MODEL.tokenizer)), np.float32)
                logits[0, ord("x")] = 100
                sequence.advance(logits, draft=())
                del slot.tokens[len(sequence.tokens) - 1 :]
        self.scheduler.release_finished()
        return {self.names[sequence]: len(chunk.tokens) for sequence, chunk in batch.items()}

    def order(self):
        """The names in each batch, until no work is left."""
        return [" ".join(batch) for batch in iter(self.step, {})]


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
    harness = Harness(batch_size=100, chunk=10)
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


@pytest.mark.parametrize("slots, has_drafts", [(3, True), (2, False)])
def test_drafts_are_added_unless_every_slot_is_busy(slots, has_drafts):
    harness = Harness(slots=slots, speculative_decoding=True)
    for name in "ab":
        harness.add(name)
    batches = [harness.step() for _ in range(8)]
    assert (batches[-1]["a"] > 1) == has_drafts


def test_lowered_limits_rotate_the_sequences_and_are_lifted_later(monkeypatch):
    harness = Harness(slots=3)
    for name in "abc":
        harness.add(name)
    assert harness.scheduler.limits.lower(failed_sequences=4, failed_tokens=4)
    assert [" ".join(harness.step()) for _ in range(3)] == ["a b", "c a", "b c"]
    monkeypatch.setattr(batch_limits, "RECOVERY_SECONDS", -1)
    assert harness.step().keys() == set("abc")


def test_a_slot_stays_free_between_the_steps_of_a_reply(monkeypatch):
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
