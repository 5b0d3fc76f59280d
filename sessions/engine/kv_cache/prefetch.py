"""Reading, in idle time, what the next prompts are known to start with."""

import logging
import threading
from typing import Generic, TypeVar

from sessions.backends.base import Backend, Chunk
from sessions.engine.base import Forecast, Prefix, Source
from sessions.engine.kv_cache.slots import Slot, Slots

log = logging.getLogger(__name__)

MOST_FORECASTS = 16
"""Only the newest are kept, however many conversations a script creates."""


Task = TypeVar("Task")


class Forecasts(Generic[Task]):
    """What is still to be read, for each conversation. Safe to use from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tasks: dict[Source, Task] = {}
        """Oldest first."""

    def __bool__(self) -> bool:
        return bool(self._tasks)

    def expect(self, source: Source, task: Task) -> None:
        with self._lock:
            self._tasks.pop(source, None)
            self._tasks[source] = task
            if len(self._tasks) > MOST_FORECASTS:
                del self._tasks[next(iter(self._tasks))]

    def drop(self, source: Source) -> None:
        with self._lock:
            self._tasks.pop(source, None)

    def newest(self) -> tuple[Source, Task] | None:
        with self._lock:
            return next(reversed(self._tasks.items()), None)

    def settle(self, source: Source, task: Task, left: Task | None = None) -> None:
        """Keep what is `left` of a task, unless a newer one has taken its place."""
        with self._lock:
            if self._tasks.get(source) is task:
                if left:
                    self._tasks[source] = left
                else:
                    del self._tasks[source]


class ReadAhead(Forecasts[Forecast | list[Prefix]]):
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
        source, task = newest
        try:
            left = self._advance(source, task) if isinstance(task, list) else list(task())
        except Exception:
            log.exception("Reading ahead failed.")
            left = []
        self.settle(source, task, left)

    def _advance(self, source: Source, prefixes: list[Prefix]) -> list[Prefix]:
        tokens, adapter, later = prefixes[0]
        # Looking for a better start at every step could undo each one, and so never end.
        slot = self._unfinished(prefixes[0]) or self._slots.prepare(
            tokens, adapter, source, beside=later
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
