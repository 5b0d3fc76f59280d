"""Letting a model's running replies end, so that it can be unloaded.

New requests are held back meanwhile, but only briefly: a reply may go on for hours. They then run
beside it. Once the replies that the drain began with have ended, it begins again, and holds back
for as long as those took. So a model that is never idle still leaves.
"""

import math
import time
from collections.abc import Set

from sessions.models.lease import Lease

MIN_HOLD_SECONDS = 1.0
_MAX_HOLD_SECONDS = 30.0
STALL_SECONDS = 5.0
"""An unload stops waiting for leases once the model has computed nothing for this long."""


class Drain:
    def __init__(self, holders: Set[Lease]) -> None:
        self._awaited = set(holders)
        self._began = time.monotonic()
        self._stalled_since = math.inf
        self.holds_back_until = self._began + MIN_HOLD_SECONDS

    def update(self, holders: Set[Lease], is_computing: bool) -> None:
        now = time.monotonic()
        self._stalled_since = math.inf if is_computing else min(self._stalled_since, now)
        if self._awaited.isdisjoint(holders):
            took = now - self._began
            self._awaited, self._began = set(holders), now
            self.holds_back_until = now + min(max(took, MIN_HOLD_SECONDS), _MAX_HOLD_SECONDS)

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() > self._stalled_since + STALL_SECONDS
