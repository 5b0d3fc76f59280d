"""Reading, in idle time, what the next prompts are known to start with."""

import logging
import threading
from typing import Generic, TypeVar

from sessions.backends.base import Backend, Chunk
from sessions.engine.base import CacheOwner, Prefix, PrefixHint
from sessions.engine.kv_cache.slots import Slot, Slots

log = logging.getLogger(__name__)

MAX_HINTS = 16
"""Only the newest are kept, however many conversations a script creates."""


Task = TypeVar("Task")


class HintQueue(Generic[Task]):
    """What is still to be read, for each conversation. Safe to use from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tasks: dict[CacheOwner, Task] = {}
        """Oldest first."""

    def __bool__(self) -> bool:
        return bool(self._tasks)

    def prefetch(self, cache_owner: CacheOwner, task: Task) -> None:
        with self._lock:
            self._tasks.pop(cache_owner, None)
            self._tasks[cache_owner] = task
            if len(self._tasks) > MAX_HINTS:
                del self._tasks[next(iter(self._tasks))]

    def drop(self, cache_owner: CacheOwner) -> None:
        with self._lock:
            self._tasks.pop(cache_owner, None)

    def newest(self) -> tuple[CacheOwner, Task] | None:
        with self._lock:
            return next(reversed(self._tasks.items()), None)

    def settle(self, cache_owner: CacheOwner, task: Task, left: Task | None = None) -> None:
        """Keep what is `left` of a task, unless a newer one has taken its place."""
        with self._lock:
            if self._tasks.get(cache_owner) is task:
                if left:
                    self._tasks[cache_owner] = left
                else:
                    del self._tasks[cache_owner]


class Prefetcher(HintQueue[PrefixHint | list[Prefix]]):
    """A forecast becomes its prefixes when its turn comes."""

    def __init__(self, backend: Backend, slots: Slots, chunk: int) -> None:
        super().__init__()
        self._backend, self._slots, self._chunk = backend, slots, chunk
        self._last: tuple[Prefix, Slot, str] | None = None
        """What the last step read, where, and the label that it left."""

    def step(self) -> None:
        """One small piece of work for the newest forecast. It holds no slot between steps."""
        if not (newest := self.newest()):
            return
        cache_owner, task = newest
        try:
            left = self._advance(cache_owner, task) if isinstance(task, list) else list(task())
        except Exception:
            log.exception("Reading ahead failed.")
            left = []
        self.settle(cache_owner, task, left)

    def _advance(self, cache_owner: CacheOwner, prefixes: list[Prefix]) -> list[Prefix]:
        tokens, adapter, later = prefixes[0]
        # Looking for a better start at every step could undo each one, and so never end.
        slot = self._unfinished(prefixes[0]) or self._slots.prepare(
            tokens, adapter, cache_owner, beside=later
        )
        if slot is None or len(slot.tokens) == len(tokens):
            return prefixes[1:]
        chunk = Chunk(slot.index, tokens[len(slot.tokens) :][: self._chunk], outputs=0)
        try:
            self._backend.forward([chunk], adapter)
        except Exception:
            self._slots.cut(slot, 0)
            raise
        slot.tokens += chunk.tokens
        self._slots.changed(slot)
        self._last = prefixes[0], slot, slot.label
        return prefixes[len(slot.tokens) == len(tokens) :]

    def _unfinished(self, prefix: Prefix) -> Slot | None:
        if self._last and self._last[0] is prefix and self._last[1].label == self._last[2]:
            return self._last[1]
        return None
