"""Stopping a turn on request, whether it runs, waits or has yet to arrive."""

import threading
import time
from collections import defaultdict
from contextlib import suppress

from sessions.conversation.queue.places import ConversationLocks, LockRequest
from sessions.engine.cancellation import CancelReason
from sessions.errors import Busy, Conflict, DiskFull
from sessions.hashing import digest
from sessions.records import ConversationId
from sessions.store.idempotency import AlreadyDone, IdempotencyKey
from sessions.store.store import Store

_COMMIT_SECONDS = 10  # A cancelled turn is stored at once, unless its reader stalls.
_REMEMBERED_SECONDS = 600
_MAX_REMEMBERED = 1024  # For each API key.


class Withdrawn(Conflict):
    """The turn was withdrawn before it had any text."""

    code = "withdrawn"

    def __init__(self) -> None:
        super().__init__("The turn was stopped before its reply began. Nothing was stored.")


class _RecentTurns:
    """A map from names to turn ids, whose entries expire. Each API key has its own size limit."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._by_owner: dict[str, dict[str, tuple[float, str]]] = defaultdict(dict)

    def get(self, owner: str, name: object) -> str | None:
        if not (known := self._by_owner.get(owner)):
            return None
        expires, turn_id = known.get(digest(name), (0, ""))
        return turn_id if time.monotonic() < expires else None

    def setdefault(self, owner: str, name: object, turn_id: str) -> str:
        with self._mutex:
            if (earlier := self.get(owner, name)) is not None:
                return earlier
            known = self._by_owner[owner]
            known.pop(digest(name), None)
            known[digest(name)] = time.monotonic() + _REMEMBERED_SECONDS, turn_id
            if len(known) > _MAX_REMEMBERED:
                del known[next(iter(known))]
            return turn_id


class Stopper:
    """Signals a turn before anything is written, as a write may have to wait or may fail."""

    def __init__(self, store: Store, locks: ConversationLocks) -> None:
        self._store = store
        self._locks = locks
        self._withdrawn = _RecentTurns()
        self._targets = _RecentTurns()
        """The turn that each cancel request chose, for a retry that finds no record of it."""

    def cancel(
        self,
        conversation_id: ConversationId,
        turn_id: str | None,
        idempotency_key: IdempotencyKey | None = None,
        *,
        withdraw: bool = False,
    ) -> bool:
        """End the turn `turn_id`, or else the running one, and wait for its commit."""
        try:
            self._store.check_idempotency_key(conversation_id.owner, idempotency_key)
            row_id = self._store.conversation(conversation_id).id
            target = turn_id or self._running(conversation_id, row_id, idempotency_key)
            if withdraw and target:
                # Record it first: a turn that arrives now is then either refused or found below.
                self._withdrawn.setdefault(conversation_id.owner, (conversation_id.key, target), "")
            turns = self._with_id(conversation_id, target)
            for turn in turns:
                turn.cancellation.cancel(CancelReason.REQUESTED)
            if turns and turns[0].acquired.is_set():
                turns[0].released.wait(_COMMIT_SECONDS)
            was_found = bool(turns if turn_id else target)
            if idempotency_key:
                with suppress(Busy, DiskFull):  # The turn has stopped all the same.
                    self._store.change(conversation_id, lambda _: was_found, idempotency_key)
            return was_found
        except AlreadyDone as done:
            return bool(done.answer)

    def raise_if_withdrawn(self, conversation_id: ConversationId, lock: LockRequest) -> None:
        """Call this while the turn has no text. A retry still gets what its first try stores."""
        if self._withdrawn.get(conversation_id.owner, (conversation_id.key, lock.id)) is None:
            return
        first = self._with_id(conversation_id, lock.id)[0]
        if first is lock or not first.acquired.is_set():
            self._store.check_idempotency_key(conversation_id.owner, lock.idempotency_key)
            raise Withdrawn

    def _running(
        self, conversation_id: ConversationId, row_id: int, idempotency_key: IdempotencyKey | None
    ) -> str:
        """The running turn's id, or "". A retried cancel request keeps its first try's target."""
        turns = self._locks.generating(conversation_id.key)
        running = turns[0].id if turns else ""
        if idempotency_key is None:
            return running
        return self._targets.setdefault(conversation_id.owner, (row_id, idempotency_key), running)

    def _with_id(self, conversation_id: ConversationId, turn_id: str) -> list[LockRequest]:
        return [each for each in self._locks.generating(conversation_id.key) if each.id == turn_id]
