"""Stopping a turn on request, whether it runs, waits or has yet to arrive."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import suppress

from cachetools import TTLCache

from sessions.caller import Caller
from sessions.conversation.queue.places import Place, Queue
from sessions.engine.base import Waiting
from sessions.engine.cancellation import CancelReason
from sessions.errors import Busy, Conflict, DiskFull
from sessions.hashing import digest
from sessions.records import ConversationId
from sessions.store.idempotency import AlreadyDone
from sessions.store.store import Store

_COMMIT_SECONDS = 10  # A cancelled turn is stored at once, unless its reader stalls.
_REMEMBERED_SECONDS = 600
_MAX_REMEMBERED = 1024


class Withdrawn(Conflict):
    """The turn was withdrawn before it had any text."""

    code = "withdrawn"

    def __init__(self) -> None:
        super().__init__("The turn was stopped before its reply began. Nothing was stored.")


class Stopper:
    """Signals a turn before anything is written, as a write may have to wait or may fail."""

    def __init__(self, store: Store, queue: Queue) -> None:
        self._store = store
        self._queue = queue
        self._mutex = threading.Lock()
        self._withdrawn = _recent_by_owner()
        self._targets = _recent_by_owner()
        """The turn that each cancel request chose, for a retry that finds no record of it."""

    def cancel(
        self,
        conversation_id: ConversationId,
        turn_id: str | None,
        caller: Caller,
        *,
        withdraw: bool = False,
    ) -> bool:
        """End the turn `turn_id`, or else the running one, and wait for its commit."""
        try:
            self._store.raise_if_retry(caller)
            row_id = self._store.conversation(conversation_id).id
            target = turn_id or self._running(conversation_id, row_id, caller)
            if withdraw and target:
                # Record it first: a turn that arrives now is then either refused or found below.
                with self._mutex:
                    self._withdrawn[caller.owner][digest(conversation_id.key, target)] = target
            turns = self._with_id(conversation_id, target)
            for turn in turns:
                turn.cancellation.cancel(CancelReason.REQUESTED)
            if turns and turns[0].is_first.is_set():
                turns[0].released.wait(_COMMIT_SECONDS)
            was_found = bool(turns if turn_id else target)
            if key := caller.idempotency_key:
                with suppress(Busy, DiskFull):  # The turn has stopped all the same.
                    self._store.change(conversation_id, lambda _: was_found, key)
            return was_found
        except AlreadyDone as done:
            return bool(done.answer)

    def raise_if_withdrawn(self, conversation_id: ConversationId, place: Place) -> None:
        """Call this while the turn has no text. A retry still gets what its first try stores."""
        owner = conversation_id.owner
        with self._mutex:
            if digest(conversation_id.key, place.id) not in self._withdrawn[owner]:
                return
        first = self._with_id(conversation_id, place.id)[0]
        if first is place or not first.is_first.is_set():
            self._store.raise_if_retry(Caller(owner, idempotency_key=place.idempotency_key))
            raise Withdrawn

    def unless_withdrawn(
        self, conversation_id: ConversationId, place: Place, heartbeats: Iterable[Waiting]
    ) -> Iterator[Waiting]:
        self.raise_if_withdrawn(conversation_id, place)
        for heartbeat in heartbeats:
            self.raise_if_withdrawn(conversation_id, place)
            yield heartbeat
        self.raise_if_withdrawn(conversation_id, place)

    def _running(self, conversation_id: ConversationId, row_id: int, caller: Caller) -> str:
        """The running turn's id, or "". A retried cancel request keeps its first try's target."""
        turns = self._queue.generating(conversation_id)
        running = turns[0].id if turns else ""
        if caller.idempotency_key is None:
            return running
        with self._mutex:
            name = digest(row_id, caller.idempotency_key)
            return self._targets[caller.owner].setdefault(name, running)

    def _with_id(self, conversation_id: ConversationId, turn_id: str) -> list[Place]:
        return [each for each in self._queue.generating(conversation_id) if each.id == turn_id]


def _recent_by_owner() -> dict[str, MutableMapping[str, str]]:
    """Turn ids by a digest. Each API key has its own limit, so that none can flush another's."""
    return defaultdict(lambda: TTLCache(_MAX_REMEMBERED, _REMEMBERED_SECONDS))
