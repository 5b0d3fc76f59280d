"""A lock that API keys share equally, however many requests each has."""

import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from sessions.errors import Busy
from sessions.plumbing.round_robin import RoundRobin


class FairLock:
    """Passes from owner to owner in rounds, and within one owner in order of arrival."""

    def __init__(self, if_busy: str, max_waiting_per_owner: int | None = None) -> None:
        """`if_busy` is the message for a thread that does not get the lock."""
        self._if_busy = if_busy
        self._max_waiting = max_waiting_per_owner
        self._mutex = threading.Lock()
        self._is_held = False
        self.waiting = RoundRobin[threading.Event]()

    @contextmanager
    def held(self, owner: Hashable, deadline: float) -> Iterator[None]:
        """Raises `Busy` at the monotonic time `deadline`, or at once if the queue is full."""
        self._acquire(owner, deadline)
        try:
            yield
        finally:
            self._release(owner)

    def _acquire(self, owner: Hashable, deadline: float) -> None:
        with self._mutex:
            if not self._is_held:
                self._is_held = True
                return
            if self.waiting.count(owner) == self._max_waiting:
                raise Busy(self._if_busy)
            self.waiting.add(owner, granted := threading.Event())
        granted.wait(deadline - time.monotonic())
        with self._mutex:
            if not granted.is_set():
                self.waiting.remove(owner, granted)
                raise Busy(self._if_busy)

    def _release(self, owner: Hashable) -> None:
        with self._mutex:
            self.waiting.served(owner)
            self._is_held = bool(self.waiting)
            if self.waiting:
                next_owner, granted = self.waiting.first()
                self.waiting.remove(next_owner, granted)
                granted.set()
