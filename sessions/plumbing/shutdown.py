"""A shutdown with a grace period."""

import math
import time


class Shutdown:
    """It takes no lock, so a signal handler may begin it."""

    def __init__(self) -> None:
        self.deadline = math.inf
        """When the grace period ends, in `time.monotonic`."""

    def begin(self, grace_seconds: float = 0) -> None:
        """A second call can only shorten the grace period."""
        self.deadline = min(self.deadline, time.monotonic() + grace_seconds)

    @property
    def has_begun(self) -> bool:
        return self.deadline < math.inf

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self.deadline
