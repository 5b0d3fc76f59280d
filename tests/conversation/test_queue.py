"""The queue of requests, with no engine and no database."""

import itertools
import random
import threading

import pytest

from sessions.caller import Caller, IdempotencyKey
from sessions.conversation.queue.places import (
    RESERVED_REQUESTS,
    Queue,
)
from sessions.engine.base import Lane, Waiting
from sessions.engine.cancellation import Cancellation, CancelReason
from sessions.errors import Busy, ClientDisconnected, ConversationBusy, ConversationDeleted
from sessions.records import ConversationId

UUIDS = itertools.count()
KEY = IdempotencyKey("key", "request")
A = ConversationId("a", "alice")


def connected():
    return False


def disconnected():
    return True


@pytest.fixture
def requests(monkeypatch):
    monkeypatch.setattr("sessions.engine.base.HEARTBEAT_SECONDS", 0.001)
    return Queue(max_waiting_per_line=2, max_requests=5)


def join(queue, uuid, is_disconnected, key=None, owner="alice", **options):
    caller = Caller(owner, is_disconnected, key)
    return queue.join(caller.conversation(uuid), caller, **options)


def holding(*places):
    return [place.is_first.is_set() for place in places]


def test_the_first_place_passes_on_in_order_of_arrival_and_skips_who_left(requests):
    first, second, third = (join(requests, "a", connected) for _ in range(3))
    assert holding(first, second, third, join(requests, "b", connected)) == [1, 0, 0, 1]
    assert next(third.wait()) == Waiting()
    second.release()
    assert holding(third) == [0]
    first.release()
    assert list(third.wait()) == []


def test_the_limit_on_a_queue_counts_only_connected_clients(requests):
    for check in (connected, disconnected, connected, connected):
        join(requests, "a", check)
    with pytest.raises(ConversationBusy, match="2 requests already wait for this conversation"):
        join(requests, "a", connected)
    assert holding(join(requests, "a", connected, limits_line=False)) == [0]


def test_at_the_overall_limit_only_an_edit_that_need_not_wait_gets_in(requests):
    for name in "abcde":
        join(requests, name, connected)
    with pytest.raises(Busy):
        join(requests, "f", connected)
    with pytest.raises(Busy):
        join(requests, "a", connected, generates=False)
    assert holding(join(requests, "f", connected, generates=False)) == [1]


def fill(requests, lane):
    """Enqueue until the lane is refused."""
    admitted = []
    with pytest.raises(Busy):
        while True:
            admitted.append(
                join(requests, next(UUIDS), connected, owner=lane.owner)
                if lane.in_conversation
                else requests.admit(Caller(lane.owner))
            )
    return admitted


def test_a_full_queue_admits_other_keys_and_lanes_until_they_have_their_shares():
    requests = Queue(max_waiting_per_line=2, max_requests=240)
    lanes = [Lane("hog", False), Lane("hog", True), Lane("other", False), Lane("third", True)]
    queues = {lane: fill(requests, lane) for lane in lanes[:3]}
    assert [len(queue) for queue in queues.values()] == [240, 16, 8]
    queues[lanes[3]] = fill(requests, lanes[3])
    assert len(queues[lanes[3]]) == 4
    for _ in range(300):  # Each lane replaces its oldest request, as often as it is allowed to.
        for lane, queue in queues.items():
            queue.pop(0).release()
            queue += fill(requests, lane)
            assert queue and requests.request_count <= 240 + RESERVED_REQUESTS
    assert [len(queue) for queue in queues.values()] == [40, 40, 80, 80]


def test_a_keyed_request_outlives_its_client_but_its_retry_does_not(requests):
    first, retry = (join(requests, "a", disconnected, KEY) for _ in range(2))
    first.cancellation.raise_if_dropped()
    with pytest.raises(ClientDisconnected):
        list(retry.wait())


def test_a_deletion_cancels_the_holder_and_keeps_the_queue_waiting(requests):
    holder, waiting = (join(requests, "a", connected) for _ in range(2))
    with requests.preempt(A):
        requests.cancel_running(A, CancelReason.DELETED)
        with pytest.raises(ConversationDeleted), holder:
            holder.cancellation.raise_if_dropped()
        assert holding(waiting) == [0]
    assert holding(waiting) == [1] and waiting.cancellation.reason is None


def test_join_if_free_takes_only_an_empty_line(requests):
    with requests.join_if_free(A):
        assert requests.join_if_free(A) is None
    assert requests.request_count == 0 and requests.join_if_free(A)


def test_the_gravest_reason_to_cancel_wins():
    cancellation = Cancellation(disconnected)
    cancellation.cancel(CancelReason.REQUESTED)
    assert cancellation.poll() is CancelReason.ABANDONED
    cancellation.cancel(CancelReason.DELETED)
    assert cancellation.poll() is CancelReason.DELETED


def test_many_threads_never_go_first_together():
    requests = Queue(max_waiting_per_line=8, max_requests=8)
    log = {"a": [], "b": []}

    def work(seed):
        for name in random.Random(seed).choices("ab", k=100):
            with join(requests, name, connected) as request:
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
    assert sum(map(len, log.values())) == 1600 and requests.request_count == 0
