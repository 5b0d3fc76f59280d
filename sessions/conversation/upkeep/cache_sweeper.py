"""Finding the KV caches that have text which the database no longer has.

A conversation's revision changes whenever it loses text, and each KV cache records the revision
that it was computed from. Comparing the two finds every removal, also after a crash or by another
process.
"""

from contextlib import suppress

from sessions.conversation.queue.places import Queue
from sessions.conversation.stateless import Stateless
from sessions.errors import SessionsError
from sessions.models.kv_caches import KvCaches
from sessions.plumbing.periodic import Periodic
from sessions.store.store import Store

SWEEP_SECONDS = 5.0


class CacheSweeper(Periodic):
    """Has the files of outdated revisions deleted."""

    def __init__(
        self, store: Store, queue: Queue, kv_caches: KvCaches, stateless: Stateless
    ) -> None:
        self._store = store
        self._queue = queue
        self._kv_caches = kv_caches
        self._stateless = stateless
        super().__init__("Erasing removed text from the KV cache")

    def pause(self) -> float:
        return SWEEP_SECONDS

    def work(self) -> None:
        for keeper in self._kv_caches.keepers():
            # In this order, a turn whose KV cache is listed is seen running or has committed.
            outdated = keeper.cached_revisions() - self._queue.revisions()
            outdated -= self._stateless.current_revisions(outdated)
            with suppress(SessionsError):  # The store reports a locked or damaged database.
                if outdated and (outdated := outdated - self._store.current_revisions(outdated)):
                    keeper.erase(outdated)
