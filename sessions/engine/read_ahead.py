"""Reading, in idle time, what the next prompts are known to start with."""

import logging
import threading

from sessions.backends.base import Backend, Chunk
from sessions.engine.generator import Forecast, Prefix, Source
from sessions.engine.slots import Slot, Slots

log = logging.getLogger(__name__)

MOST_FORECASTS = 16
"""Only the newest are kept, however many conversations a script creates."""


class ReadAhead:
    def __init__(self, backend: Backend, slots: Slots, chunk: int) -> None:
        self._backend, self._slots, self._chunk = backend, slots, chunk
        self._lock = threading.Lock()
        self._forecasts: dict[Source, Forecast | list[Prefix]] = {}
        """Oldest first. One becomes its prefixes when its turn comes."""
        self._last: tuple[Prefix, Slot, str] | None = None
        """What the last step read, where, and the label that it left."""

    def __bool__(self) -> bool:
        return bool(self._forecasts)

    def expect(self, source: Source, forecast: Forecast) -> None:
        """From any thread."""
        with self._lock:
            self._forecasts.pop(source, None)
            self._forecasts[source] = forecast
            if len(self._forecasts) > MOST_FORECASTS:
                del self._forecasts[next(iter(self._forecasts))]

    def drop(self, source: Source) -> None:
        with self._lock:
            self._forecasts.pop(source, None)

    def step(self) -> None:
        """One small piece of work for the newest forecast. It holds no slot between steps."""
        with self._lock:
            source, task = next(reversed(self._forecasts.items()))
        try:
            left = self._advance(source, task) if isinstance(task, list) else list(task())
        except Exception:
            log.exception("Reading ahead failed.")
            left = []
        with self._lock:
            if self._forecasts.get(source) is task:
                if left:
                    self._forecasts[source] = left
                else:
                    del self._forecasts[source]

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
