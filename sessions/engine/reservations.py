"""Keeping a slot and its memory free between two stages of a reply, such as thought and answer.

The next stage arrives a moment after the last one has finished. Without a reservation, a waiting
request would take the slot in that moment, and the reply would stall until another slot is free.
"""

import threading
import time

from sessions.engine.sequence import Sequence

RESERVED_SECONDS = 0.25
"""A reply whose client reads slowly loses its slot after this time."""


class Reservations:
    """The replies that are between two stages. Each is identified by its `reply_ended` event."""

    def __init__(self) -> None:
        self._held: dict[threading.Event, tuple[Sequence, float]] = {}

    def add(self, finished: Sequence) -> None:
        if reply_ended := finished.request.reply_ended:
            self._held[reply_ended] = finished, time.monotonic() + RESERVED_SECONDS
        self._drop_lapsed()

    def remove(self, next_stage: Sequence) -> Sequence | None:
        """Returns the reply's last stage, if that still had a reservation."""
        self._drop_lapsed()
        reply_ended = next_stage.request.reply_ended
        return self._held.pop(reply_ended)[0] if reply_ended in self._held else None

    def stages(self) -> list[Sequence]:
        """The last stage of each reply that has a reservation."""
        self._drop_lapsed()
        return [stage for stage, _ in self._held.values()]

    def _drop_lapsed(self) -> None:
        for reply_ended, (_, deadline) in list(self._held.items()):
            if reply_ended.is_set() or deadline < time.monotonic():
                del self._held[reply_ended]
