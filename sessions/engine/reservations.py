"""Keeping a slot free between two stages of a reply, such as its thought and its answer.

The next stage arrives a moment after the last one has finished. Without a reservation, a waiting
request would take the slot in that moment, and the reply would stall until another slot is free.
"""

import threading
import time

from sessions.engine.base import Request

RESERVED_SECONDS = 0.25
"""A reply whose client reads slowly loses its slot after this time."""


class Reservations:
    """The replies that are between two stages. Each is identified by its `reply_ended` event."""

    def __init__(self) -> None:
        self._deadlines: dict[threading.Event, float] = {}

    def add(self, finished: Request) -> None:
        if finished.reply_ended:
            self._deadlines[finished.reply_ended] = time.monotonic() + RESERVED_SECONDS
        self._drop_lapsed()

    def remove(self, next_step: Request) -> bool:
        """Returns whether the stage's reply still had a reservation."""
        if not next_step.reply_ended:
            return False
        return self._deadlines.pop(next_step.reply_ended, 0) >= time.monotonic()

    def count(self) -> int:
        self._drop_lapsed()
        return len(self._deadlines)

    def _drop_lapsed(self) -> None:
        for reply_ended, deadline in list(self._deadlines.items()):
            if reply_ended.is_set() or deadline < time.monotonic():
                del self._deadlines[reply_ended]
