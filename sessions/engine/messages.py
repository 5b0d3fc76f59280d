"""The messages that other threads send to the engine thread, which reads them between batches."""

import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from queue import SimpleQueue

from sessions.engine.base import CacheOwner
from sessions.engine.sequence import Sequence


@dataclass
class Submit:
    """Queue a request: one sequence for each of its `n` completions."""

    sequences: list[Sequence]


@dataclass
class Forget:
    """Cancel a conversation's sequences and delete its KV cache, then set `done`."""

    cache_owner: CacheOwner
    done: threading.Event = field(default_factory=threading.Event)


@dataclass
class Erase:
    """Delete the KV cache files that only these revisions hold, then set `done`."""

    outdated: Collection[str]
    done: threading.Event = field(default_factory=threading.Event)


@dataclass
class NotifyWhenIdle:
    """Set `idle` once no work is pending."""

    idle: threading.Event = field(default_factory=threading.Event)


class HintAdded:
    """The prefetcher has a new hint, to start on after a short delay."""


Message = Submit | Forget | Erase | NotifyWhenIdle | HintAdded


class Inbox:
    """One engine's messages. Any thread may put one, and only one thread at a time takes them."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Message] = SimpleQueue()
        self._lock = threading.Lock()
        self._is_closed = False
        self.sequences_sent = 0
        """In all `Submit` messages so far."""

    def put(self, message: Message) -> bool:
        """Returns False once the inbox is closed."""
        with self._lock:
            if self._is_closed:
                return False
            if isinstance(message, Submit):
                self.sequences_sent += len(message.sequences)
            self._queue.put(message)
        return True

    def take(self) -> Message | None:
        return None if self._queue.empty() else self._queue.get()

    def close(self) -> None:
        """Refuse further messages. Those that were accepted must still be taken."""
        with self._lock:
            self._is_closed = True
