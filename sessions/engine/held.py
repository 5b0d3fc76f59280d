"""Which tokens of a KV cache a conversation holds. No others reach the disk."""

import math
import threading
import time
from dataclasses import dataclass, field

COMMIT_SECONDS = 1.0
"""How long after its last token a KV cache waits for its turn to be stored."""


@dataclass(frozen=True)
class Held:
    """The part of a prompt and its reply that is in the database, or is about to be."""

    end: float = math.inf
    """The number of tokens before the turn's own text, which is its context and recalled lines."""
    stored: threading.Event = field(default_factory=threading.Event)
    """Set once the turn is committed, and so never for a turn that fails."""

    def commit(self) -> None:
        if self.end:  # `NOTHING` is shared.
            self.stored.set()

    def may_be_stored(self, last_used: float) -> bool:
        return self.end > 0 and (self.stored.is_set() or time.time() < last_used + COMMIT_SECONDS)

    def wait_until_stored(self, last_used: float) -> bool:
        """A busy engine evicts a KV cache just before the commit of its turn."""
        return self.stored.wait(min(last_used - time.time(), 0) + COMMIT_SECONDS)


NOTHING = Held(0)
ALL = Held()
ALL.commit()
