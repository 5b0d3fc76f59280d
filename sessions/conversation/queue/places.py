"""The queue of requests in progress.

One request at a time changes a conversation, in order of arrival. Any request that generates also
counts against one limit, which API keys share.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from secrets import token_hex
from typing import Self

from sessions.caller import Caller, IdempotencyKey
from sessions.conversation.queue.fair_limit import FairLimit
from sessions.conversation.queue.progress import Progress
from sessions.engine.base import Delta, Lane, Waiting, heartbeats
from sessions.engine.cancellation import Cancellation, CancelReason
from sessions.errors import Busy, ConversationBusy
from sessions.records import ConversationId

RESERVED_REQUESTS = 32
"""Places beyond the limit on requests, for the lanes that have less than their share of it."""


class Place:
    """One request's place in the queue. Leaving its `with` block gives the place up."""

    def __init__(
        self,
        release: Callable[["Place"], None],
        cancellation: Cancellation,
        idempotency_key: IdempotencyKey | None = None,
        generates: bool = False,
        lane: Lane | None = None,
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
        """Set by a turn that will be stored in the conversation."""
        self.revision: str | None = None
        """That of its KV cache. It counts as current, as the request may be about to store it."""
        self.is_first = threading.Event()
        self.released = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:  # Or the reader has closed the generator.
            self.cancellation.cancel(CancelReason.ABANDONED)
        self.release()

    def release(self) -> None:
        self._release(self)
        self.released.set()

    def wait(self) -> Iterator[Waiting]:
        """Yield heartbeats until the requests before this one have ended."""
        if not self.is_first.is_set():
            yield from heartbeats(self.is_first.wait, self.cancellation)
            self.cancellation.raise_if_dropped()  # The client may have left since the last one.

    @property
    def follower(self) -> Callable[[Delta], None] | None:
        return self.progress.add if self.progress else None


class Queue:
    """Has a line of places for each conversation that is in use. Any thread may use it."""

    def __init__(self, *, max_waiting_per_line: int, max_requests: int) -> None:
        """`max_requests` counts the running requests as well as those that wait."""
        self._max_waiting = max_waiting_per_line
        self._limit = FairLimit(max_requests, RESERVED_REQUESTS)
        self._mutex = threading.Lock()
        self._lines: dict[Hashable, list[Place]] = {}

    @property
    def request_count(self) -> int:
        return self._limit.total

    @property
    def waiting(self) -> int:
        """The number of requests that wait behind another."""
        return sum(not place.is_first.is_set() for place in self._all())

    def join(
        self,
        conversation_id: ConversationId,
        caller: Caller,
        *,
        generates: bool = True,
        limits_line: bool = True,
    ) -> Place:
        """Join the end of a conversation's line, or raise `Busy`."""
        with self._mutex:
            if limits_line:
                self._require_short_line(conversation_id.key, "conversation")
            lane = conversation_id.cache_owner.lane
            return self._append(conversation_id.key, lane, caller, generates)

    def admit(self, caller: Caller, connection: Hashable = None) -> Place:
        """For a stateless reply. It waits only for those of the same `connection`."""
        with self._mutex:
            self._require_short_line(connection, "connection")
            return self._append(connection, Lane(caller.owner), caller, generates=True)

    def preempt(self, conversation_id: ConversationId) -> Place:
        """Go first at once, beside the running request. No waiting request starts meanwhile."""
        with self._mutex:
            return self._prepend(conversation_id.key)

    def join_if_free(self, conversation_id: ConversationId) -> Place | None:
        with self._mutex:
            key = conversation_id.key
            return None if key in self._lines else self._prepend(key)

    def generating(self, conversation_id: ConversationId) -> list[Place]:
        """The requests that generate in this conversation or wait to, earliest first."""
        with self._mutex:
            return [each for each in self._lines.get(conversation_id.key, []) if each.generates]

    def in_use(self, owner: str) -> list[ConversationId]:
        with self._mutex:
            keys = [name for name in self._lines if isinstance(name, tuple)]
        return [ConversationId(uuid, owner) for key_owner, uuid in keys if key_owner == owner]

    def revisions(self) -> set[str]:
        return {place.revision for place in self._all() if place.revision is not None}

    def cancel_running(self, conversation_id: ConversationId, reason: CancelReason) -> None:
        """Waiting requests keep their places."""
        for place in self.generating(conversation_id):
            if place.is_first.is_set():
                place.cancellation.cancel(reason)

    def _all(self) -> list[Place]:
        with self._mutex:
            return [place for line in self._lines.values() for place in line]

    def _require_short_line(self, name: Hashable, noun: str) -> None:
        # A client that gave up and sent its request again is not counted twice.
        reasons = (each.cancellation.poll() for each in self._lines.get(name, ()))
        if sum(reason is not CancelReason.ABANDONED for reason in reasons) > self._max_waiting:
            raise ConversationBusy(
                f"{self._max_waiting} requests already wait for this {noun}. "
                "Wait for their replies."
            )

    def _append(self, name: Hashable, lane: Lane, caller: Caller, generates: bool) -> Place:
        """With the name None, the place is in no line."""
        line, key = self._lines.get(name, []), caller.idempotency_key
        # An edit that need not wait is quick, so it is let in even at the limit.
        if (generates or line) and not self._limit.has_room(lane):
            raise Busy("Too many requests are waiting. Try again shortly.")
        is_retry = key is not None and any(each.idempotency_key == key for each in line)
        # A turn's first try with an idempotency key goes on after a disconnect. Its retries do not.
        outlives_client = generates and key and not is_retry
        cancellation = Cancellation() if outlives_client else caller.cancellation()
        place = Place(partial(self._remove, name), cancellation, key, generates, lane)
        place.is_retry = is_retry
        return self._set_line(name, [*line, place], place)

    def _prepend(self, name: Hashable) -> Place:
        place = Place(partial(self._remove, name), Cancellation())
        return self._set_line(name, [place, *self._lines.get(name, ())], place)

    def _set_line(self, name: Hashable, line: list[Place], new: Place) -> Place:
        if name is not None:
            self._lines[name] = line
        line[0].is_first.set()
        self._limit.add(new.lane)
        return new

    def _remove(self, name: Hashable, place: Place) -> None:
        with self._mutex:
            self._limit.remove(place.lane)
            if line := [each for each in self._lines.pop(name, ()) if each is not place]:
                self._lines[name] = line
                line[0].is_first.set()
