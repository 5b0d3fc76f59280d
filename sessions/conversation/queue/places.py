"""The conversation locks: one request at a time changes a conversation, in order of arrival.

Every request that generates holds a lock, if only a private one, so the locks also enforce the
limit on requests in progress.
"""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from secrets import token_hex
from typing import Self

from sessions.conversation.queue.fair_limit import FairLimit
from sessions.conversation.queue.progress import Progress
from sessions.engine.base import HEARTBEAT_SECONDS, Lane, Waiting
from sessions.engine.cancellation import Cancellation, CancelReason, DisconnectCheck
from sessions.errors import Busy, ConversationBusy, ConversationDeleted
from sessions.store.idempotency import IdempotencyKey

RESERVED_REQUESTS = 32
"""Places beyond the limit on requests, for the lanes that have less than their share of it."""


class ClientDisconnected(Exception):
    """The client has closed its connection, so its request is dropped."""


def disconnect_guard(is_disconnected: DisconnectCheck) -> Callable[[], None]:
    """Like `LockRequest.raise_if_dropped`, for a wait outside any lock."""

    def raise_if_disconnected() -> None:
        if is_disconnected():
            raise ClientDisconnected

    return raise_if_disconnected


class LockRequest:
    """One request's place in a lock's queue. Leaving its `with` block gives the place up."""

    def __init__(
        self,
        release: Callable[["LockRequest"], None],
        cancellation: Cancellation,
        idempotency_key: IdempotencyKey | None,
        generates: bool,
        lane: Lane | None,
    ) -> None:
        self._release = release
        self.lane = lane
        self.cancellation = cancellation
        self.idempotency_key = idempotency_key
        self.id = idempotency_key.key if idempotency_key else token_hex(8)
        """Names the turn to its API key's clients. A retry has the id of its first try."""
        self.generates = generates
        self.is_retry = False
        """Whether an earlier try with its idempotency key was in the queue when it arrived."""
        self.progress: Progress | None = None
        """Set by a turn that will be stored in the lock's conversation."""
        self.arrived = time.monotonic()
        self.acquired = threading.Event()
        self.released = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        if not self.released.is_set():  # The runner lets go before its caller does.
            self._release(self)
            self.released.set()

    def wait(self) -> Iterator[Waiting]:
        """Yield heartbeats until the lock is acquired."""
        if self.acquired.is_set():
            return
        while not self.acquired.wait(HEARTBEAT_SECONDS):
            self.raise_if_dropped()
            yield Waiting()
        self.raise_if_dropped()  # The client may have given up since the last heartbeat.

    def raise_if_dropped(self) -> None:
        """Raise if the request's result is no longer wanted, and so must not be stored."""
        reason = self.cancellation.poll()
        if reason is CancelReason.ABANDONED:
            raise ClientDisconnected
        if reason is CancelReason.DELETED:
            raise ConversationDeleted


class ConversationLocks:
    """A first-come, first-served lock for each name. Any thread may use it."""

    def __init__(self, *, max_waiting_per_lock: int, max_requests: int) -> None:
        """`max_requests` counts the holders of all locks as well as those who wait."""
        self._max_waiting_per_lock = max_waiting_per_lock
        self._limit = FairLimit(max_requests, RESERVED_REQUESTS)
        self._mutex = threading.Lock()
        self._queues: dict[Hashable, list[LockRequest]] = {}

    @property
    def request_count(self) -> int:
        return self._limit.total

    @property
    def waiting(self) -> int:
        """The number of requests that wait for their lock."""
        with self._mutex:
            return sum(not each.acquired.is_set() for q in self._queues.values() for each in q)

    def enqueue(
        self,
        name: Hashable,
        lane: Lane,
        is_disconnected: DisconnectCheck,
        idempotency_key: IdempotencyKey | None = None,
        *,
        generates: bool = True,
        noun: str = "conversation",
        limits_queue: bool = True,
    ) -> LockRequest:
        """Join the end of a lock's queue, or raise `Busy`. `noun` names the lock in that error.

        The first request with an idempotency key keeps running after a disconnect. Queued retries
        of it are dropped on disconnect.
        """
        with self._mutex:
            queue = self._queues.get(name, [])
            # A client that gave up and sent its request again is not counted twice.
            wanted = sum(each.cancellation.poll() is not CancelReason.ABANDONED for each in queue)
            if limits_queue and wanted > self._max_waiting_per_lock:
                raise ConversationBusy(
                    f"{self._max_waiting_per_lock} requests already wait for this {noun}. "
                    "Wait for their replies."
                )
            # An edit that need not wait is quick, so it is let in even at the limit.
            if (generates or queue) and not self._limit.has_room(lane):
                raise Busy("Too many requests are waiting. Try again shortly.")
            is_retry = any(each.idempotency_key == idempotency_key for each in queue)
            outlives_client = idempotency_key is not None and not is_retry
            cancellation = Cancellation() if outlives_client else Cancellation(is_disconnected)
            request = self._insert(name, len(queue), cancellation, idempotency_key, generates, lane)
            request.is_retry = idempotency_key is not None and is_retry
            return request

    def enqueue_private(self, lane: Lane, is_disconnected: DisconnectCheck) -> LockRequest:
        """For a reply outside any conversation, which only counts against the limit."""
        return self.enqueue(object(), lane, is_disconnected)

    def preempt(self, name: Hashable) -> LockRequest:
        """Acquire the lock at once, beside its holder. No waiting request starts meanwhile."""
        with self._mutex:
            return self._insert(name, 0, Cancellation())

    def try_acquire(self, name: Hashable) -> LockRequest | None:
        """Acquire the lock only if it is free."""
        with self._mutex:
            return None if name in self._queues else self._insert(name, 0, Cancellation())

    def generating(self, name: Hashable) -> list[LockRequest]:
        """The requests that generate under this lock or wait to, earliest first."""
        with self._mutex:
            return [each for each in self._queues.get(name, []) if each.generates]

    def uuids_in_use(self, owner: str) -> list[str]:
        """The owner's conversations whose lock is held. Their names are `ConversationId.key`."""
        with self._mutex:
            keys = [name for name in self._queues if isinstance(name, tuple)]
        return [uuid for key_owner, uuid in keys if key_owner == owner]

    def cancel_holders(self, name: Hashable, reason: CancelReason) -> None:
        """Cancel the reply that runs under this lock. Waiting requests keep their places."""
        for request in self.generating(name):
            if request.acquired.is_set():
                request.cancellation.cancel(reason)

    def _insert(
        self,
        name: Hashable,
        position: int,
        cancellation: Cancellation,
        idempotency_key: IdempotencyKey | None = None,
        generates: bool = False,
        lane: Lane | None = None,
    ) -> LockRequest:
        release = partial(self._remove, name)
        request = LockRequest(release, cancellation, idempotency_key, generates, lane)
        queue = self._queues.setdefault(name, [])
        queue.insert(position, request)
        queue[0].acquired.set()
        self._limit.add(lane)
        return request

    def _remove(self, name: Hashable, request: LockRequest) -> None:
        with self._mutex:
            queue = self._queues[name]
            queue.remove(request)
            self._limit.remove(request.lane)
            if queue:
                queue[0].acquired.set()
            else:
                del self._queues[name]
