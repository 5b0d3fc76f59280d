"""Deleting the conversations that nobody has changed for a long time."""

import logging
from datetime import timedelta

from sessions.conversation.conversations import Conversations
from sessions.plumbing.periodic import Periodic
from sessions.records import timestamp

log = logging.getLogger(__name__)

_LONGEST_WAIT = timedelta(hours=1)


class Expiry(Periodic):
    def __init__(self, conversations: Conversations, age: timedelta) -> None:
        self._conversations = conversations
        self._age = age
        super().__init__("Deleting expired conversations")

    def pause(self) -> float:
        return min(self._age / 10, _LONGEST_WAIT).total_seconds()

    def work(self) -> None:
        cutoff = timestamp(-self._age)
        deleted = sum(
            self._conversations.expire(conversation_id, cutoff)
            for conversation_id in self._conversations.store.unchanged_since(cutoff)
            if not self.closed.is_set()
        )
        if deleted:
            log.info("Deleted %d expired conversations.", deleted)
