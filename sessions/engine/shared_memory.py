"""The slots share one KV cache. These rules say who runs when it cannot hold all sequences.

A sequence that has waited a time slice for memory displaces running ones. Each displacement copies
KV caches, so within a lane, sequences of a like size simply run in order of arrival.
"""

import math
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from sessions.backends.capacity import Capacity
from sessions.engine.fair_share import LONG_REPLY_SLICES
from sessions.engine.sequence import Sequence

_WORK_PER_COPYING = 4  # Seconds of work for each second of copying, so requests do not thrash.
_TOKENS_TO_START = 256  # Room to grow, so that a sequence is not paused as soon as it starts.


class SharedMemory:
    def __init__(self, capacity: Capacity, time_slice: float, tokens_per_step: int) -> None:
        """`tokens_per_step` is the most that one step adds to a sequence."""
        self._capacity = capacity
        self._time_slice = time_slice or math.inf
        self._tokens_per_step = tokens_per_step
        self._waits_since: WeakKeyDictionary[Sequence, float] = WeakKeyDictionary()
        self._settled_until = -math.inf

    def record_wait(self, sequence: Sequence) -> None:
        self._waits_since[sequence] = time.monotonic()

    @contextmanager
    def displacing(self) -> Iterator[None]:
        """Times the copies. The newcomer then keeps the memory long enough to make up for them."""
        began = time.monotonic()
        yield
        now = time.monotonic()
        self._settled_until = now + max(self._time_slice, _WORK_PER_COPYING * (now - began))

    def fits(self, sequence: Sequence, running: Iterable[Sequence]) -> bool:
        return self._excess([sequence, *running], _TOKENS_TO_START) <= 0

    def fitting(self, waiting: list[Sequence], running: Collection[Sequence]) -> list[Sequence]:
        """Those that can start beside `running`. Without pauses, overtaking could starve others."""
        room = -self._excess(running, _TOKENS_TO_START)
        found, is_blocked = [], False
        for sequence in waiting:
            if self._need(sequence, _TOKENS_TO_START) > room:
                is_blocked = self._time_slice == math.inf
            elif sequence.has_reservation or not is_blocked:
                found.append(sequence)
        return found

    def outgrown(self, running: Collection[Sequence]) -> Sequence | None:
        """The sequence to pause, if the next step would not fit."""
        if self._excess(running, self._tokens_per_step) <= 0:
            return None
        return max(running, key=lambda sequence: sequence.arrived)

    def displaced_by(self, sequence: Sequence, running: Collection[Sequence]) -> list[Sequence]:
        """The running sequences that now owe their memory to a waiting one, if they have enough."""
        slices = LONG_REPLY_SLICES if sequence.has_started else 1
        due = self._waits_since[sequence] + slices * self._time_slice
        if time.monotonic() < max(due, self._settled_until):
            return []
        staying, victims = set(running), []
        for victim in sorted(running, key=lambda each: -len(each.tokens)):
            if not self.fits(sequence, staying) and _gives_way(victim, sequence):
                staying.remove(victim)
                victims.append(victim)
        return victims if self.fits(sequence, staying) else []

    def _need(self, sequence: Sequence, growth: int) -> int:
        return min(len(sequence.tokens) + growth, self._capacity.context)

    def _excess(self, sequences: Iterable[Sequence], growth: int) -> int:
        return sum(self._need(each, growth) for each in sequences) - self._capacity.total


def _gives_way(running: Sequence, waiting: Sequence) -> bool:
    if running.request.cache_owner.lane != waiting.request.cache_owner.lane:
        return True
    return running.arrived > waiting.arrived or len(running.tokens) > 2 * len(waiting.tokens)
