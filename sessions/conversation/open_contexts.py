"""Keeping a turn's `context` while the bot runs its tool calls, until the turn has an answer."""

import threading
from typing import NamedTuple

from cachetools import FIFOCache

from sessions.records import ConversationId, Reply
from sessions.store.history import History

_MAX_CONVERSATIONS = 1024


class _Open(NamedTuple):
    context: str
    reply_ids: frozenset[int | None]
    """The replies with calls that were written with this context."""


class OpenContexts:
    """The contexts are only in RAM, as `context` is never stored. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open = FIFOCache[tuple[str, str], _Open](_MAX_CONVERSATIONS)

    def record(self, conversation_id: ConversationId, context: str, reply: Reply) -> None:
        """`reply` has been stored, and was written with `context`."""
        with self._lock:
            old = self._open.pop(conversation_id.key, None)
            if context and reply.finished.tool_calls:
                earlier = old.reply_ids if old and old.context == context else frozenset()
                self._open[conversation_id.key] = _Open(context, earlier | {reply.reply_id})

    def of(self, conversation_id: ConversationId, history: History) -> str:
        """The context of the turn whose calls are the last reply in `history`, or ""."""
        with self._lock:
            found = self._open.get(conversation_id.key)
        return found.context if found and history.last_reply_id() in found.reply_ids else ""
