"""A lock that API keys get in turns, however many requests each has."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from sessions.errors import Busy


class FairLock:
    """Passes from owner to owner in rounds, and within one owner in order of arrival."""

    def __init__(self, if_busy: str, max_waiting_per_owner: int | None = None) -> None:
        """`if_busy` is the message for a thread that does not get the lock."""
        self._if_busy = if_busy
        self._max_waiting = max_waiting_per_owner
        self._mutex = threading.Lock()
        self._is_held = False
        self._queues: dict[str, deque[threading.Event]] = {}  # In the order of their turns.

    @contextmanager
    def held(self, owner: str, deadline: float) -> Iterator[None]:
        """Raises `Busy` at the monotonic time `deadline`, or at once if the queue is full."""
        self._acquire(owner, deadline)
        try:
            yield
        finally:
            self._release(owner)

    def _acquire(self, owner: str, deadline: float) -> None:
        with self._mutex:
            if not self._is_held:
                self._is_held = True
                return
            queue = self._queues.setdefault(owner, deque())
            if len(queue) == self._max_waiting:
                raise Busy(self._if_busy)
            queue.append(turn := threading.Event())
        turn.wait(deadline - time.monotonic())
        with self._mutex:
            if not turn.is_set():
                self._leave_queue(owner, turn)
                raise Busy(self._if_busy)

    def _release(self, owner: str) -> None:
        with self._mutex:
            if owner in self._queues:
                self._queues[owner] = self._queues.pop(owner)
            self._is_held = bool(self._queues)
            if self._queues:
                next_owner, queue = next(iter(self._queues.items()))
                queue[0].set()
                self._leave_queue(next_owner, queue[0])

    def _leave_queue(self, owner: str, turn: threading.Event) -> None:
        self._queues[owner].remove(turn)
        if not self._queues[owner]:
            del self._queues[owner]
