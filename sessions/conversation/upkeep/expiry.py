"""Deleting the conversations that nobody has changed for a long time."""

import logging
import threading
from datetime import timedelta

from sessions.conversation.conversations import Conversations
from sessions.records import timestamp
from sessions.store.store import Store

log = logging.getLogger(__name__)

_LONGEST_WAIT = timedelta(hours=1)


class Expiry:
    """A background thread that deletes the conversations which are older than `age`."""

    def __init__(self, store: Store, conversations: Conversations, age: timedelta) -> None:
        self._store = store
        self._conversations = conversations
        self._age = age
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="expiry", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                if count := self._sweep():
                    log.info("Deleted %d expired conversations.", count)
            except Exception:
                log.exception("Deleting expired conversations failed, and will be tried again.")
            self._closed.wait(min(self._age / 10, _LONGEST_WAIT).total_seconds())

    def _sweep(self) -> int:
        cutoff = timestamp(-self._age)
        deleted = 0
        for conversation_id in self._store.unchanged_since(cutoff):
            if self._closed.is_set():
                break
            if self._conversations.expire(conversation_id, cutoff):
                deleted += 1
        return deleted
