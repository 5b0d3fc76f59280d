"""The order in which waiting threads get a `FairLock`."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sessions.errors import Busy
from sessions.plumbing.fair_lock import FairLock
from tests.support.server import eventually


def test_owners_take_turns_and_a_full_queue_refuses_only_its_owner():
    lock, order = FairLock("full", max_waiting_per_owner=3), []

    def take(name):
        with lock.held(name[0], time.monotonic() + 60):
            order.append(name)

    with ThreadPoolExecutor(6) as pool, lock.held("a", 0):
        for count, name in enumerate(["a1", "a2", "a3", "b1", "b2", "c1"], 1):
            pool.submit(take, name)
            eventually(lambda count=count: sum(map(lock.waiting.count, "abc")) == count)
        with pytest.raises(Busy, match="full"):
            take("a4")
    assert order == ["b1", "c1", "a1", "b2", "a2", "a3"]


def test_a_thread_that_gives_up_is_not_handed_the_lock():
    lock = FairLock("late")
    with lock.held("a", 0), pytest.raises(Busy, match="late"), lock.held("b", 0):
        pass
    with lock.held("c", 0):
        assert not lock.waiting
