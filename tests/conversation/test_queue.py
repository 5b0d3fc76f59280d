"""The conversation locks, with no engine and no database."""

import random
import threading

import pytest

from sessions.conversation.queue.places import (
    RESERVED_REQUESTS,
    ClientDisconnected,
    ConversationLocks,
)
from sessions.engine.base import Lane, Waiting
from sessions.engine.cancellation import Cancellation, CancelReason
from sessions.errors import Busy, ConversationBusy, ConversationDeleted
from sessions.store.idempotency import IdempotencyKey

KEY = IdempotencyKey("key", "request")
LANE = Lane("alice", in_conversation=True)


def connected():
    return False


def disconnected():
    return True


@pytest.fixture
def locks(monkeypatch):
    monkeypatch.setattr("sessions.conversation.queue.places.HEARTBEAT_SECONDS", 0.001)
    return ConversationLocks(max_waiting_per_lock=2, max_requests=5)


def holding(*requests):
    return [request.acquired.is_set() for request in requests]


def test_a_lock_passes_on_in_order_of_arrival_and_skips_who_left(locks):
    first, second, third = (locks.enqueue("a", LANE, connected) for _ in range(3))
    assert holding(first, second, third, locks.enqueue("b", LANE, connected)) == [1, 0, 0, 1]
    assert next(third.wait()) == Waiting()
    second.release()
    assert holding(third) == [0]
    first.release()
    assert list(third.wait()) == []


def test_the_limit_on_a_queue_counts_only_connected_clients(locks):
    for check in (connected, disconnected, connected, connected):
        locks.enqueue("a", LANE, check)
    with pytest.raises(ConversationBusy, match="2 requests already wait for this socket"):
        locks.enqueue("a", LANE, connected, noun="socket")
    assert holding(locks.enqueue("a", LANE, connected, limits_queue=False)) == [0]


def test_at_the_overall_limit_only_an_edit_that_need_not_wait_gets_in(locks):
    for name in "abcde":
        locks.enqueue(name, LANE, connected)
    with pytest.raises(Busy):
        locks.enqueue_private(LANE, connected)
    with pytest.raises(Busy):
        locks.enqueue("a", LANE, connected, generates=False)
    assert holding(locks.enqueue("f", LANE, connected, generates=False)) == [1]


def fill(locks, lane):
    """Enqueue until the lane is refused."""
    admitted = []
    with pytest.raises(Busy):
        while True:
            admitted.append(locks.enqueue_private(lane, connected))
    return admitted


def test_a_full_queue_admits_other_keys_and_lanes_until_they_have_their_shares():
    locks = ConversationLocks(max_waiting_per_lock=2, max_requests=240)
    lanes = [Lane("hog", False), Lane("hog", True), Lane("other", False), Lane("third", True)]
    queues = {lane: fill(locks, lane) for lane in lanes[:3]}
    assert [len(queue) for queue in queues.values()] == [240, 16, 8]
    queues[lanes[3]] = fill(locks, lanes[3])
    assert len(queues[lanes[3]]) == 4
    for _ in range(300):  # Each lane replaces its oldest request, as often as it is allowed to.
        for lane, queue in queues.items():
            queue.pop(0).release()
            queue += fill(locks, lane)
            assert queue and locks.request_count <= 240 + RESERVED_REQUESTS
    assert [len(queue) for queue in queues.values()] == [40, 40, 80, 80]


def test_a_keyed_request_outlives_its_client_but_its_retry_does_not(locks):
    first, retry = (locks.enqueue("a", LANE, disconnected, KEY) for _ in range(2))
    first.raise_if_dropped()
    with pytest.raises(ClientDisconnected):
        list(retry.wait())


def test_a_deletion_cancels_the_holder_and_keeps_the_queue_waiting(locks):
    holder, waiting = (locks.enqueue("a", LANE, connected) for _ in range(2))
    with locks.preempt("a"):
        locks.cancel_holders("a", CancelReason.DELETED)
        with pytest.raises(ConversationDeleted), holder:
            holder.raise_if_dropped()
        assert holding(waiting) == [0]
    assert holding(waiting) == [1] and waiting.cancellation.reason is None


def test_try_acquire_takes_only_a_free_lock(locks):
    with locks.try_acquire("a"):
        assert locks.try_acquire("a") is None
    assert locks.request_count == 0 and locks.try_acquire("a")


def test_the_gravest_reason_to_cancel_wins():
    cancellation = Cancellation(disconnected)
    cancellation.cancel(CancelReason.REQUESTED)
    assert cancellation.poll() is CancelReason.ABANDONED
    cancellation.cancel(CancelReason.DELETED)
    assert cancellation.poll() is CancelReason.DELETED


def test_many_threads_never_hold_one_lock_together():
    locks = ConversationLocks(max_waiting_per_lock=8, max_requests=8)
    log = {"a": [], "b": []}

    def work(seed):
        for name in random.Random(seed).choices("ab", k=100):
            with locks.enqueue(name, LANE, connected) as request:
                list(request.wait())
                log[name].append(seed)
                threading.Event().wait(0.0001)
                log[name].append(seed)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(entries[::2] == entries[1::2] for entries in log.values())
    assert sum(map(len, log.values())) == 1600 and locks.request_count == 0
