"""What copying a KV cache costs, in tokens of prefill.

Small copies go by rough ratios. Large ones are timed, as a fast card computes a KV cache sooner
than it is copied there.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from sessions.engine.warm_up import CacheShape

Work = Literal["prefill", "save", "load", "read"]
"""Saving and loading copy between a slot and RAM. Reading brings a file into RAM."""

LARGE_BYTES = 32 * 2**20
_MIN_TIMED_TOKENS = 32
_DECAY = 0.8
_VALID_SECONDS = 600  # Then a copy is tried again, as a busy disk may have slowed it down.
# Loading 512 tokens from RAM takes about as long as prefilling one on a CPU.
_ROUGH_COSTS: dict[Work, float] = {"save": 7 / 512, "load": 1 / 512, "read": 3 / 512}


class _Timing(NamedTuple):
    """Sums in which recent work counts most."""

    seconds: float = 0
    amount: float = 0
    taken_at: float = 0


class Costs:
    def __init__(self, shape: CacheShape) -> None:
        self.shape = shape
        self._timings: dict[Work, _Timing] = {}

    def of(self, tokens: int, *steps: Work) -> float:
        """The cost of taking a KV cache of `tokens` through `steps`."""
        size, prefill = self.shape.size(tokens), self._seconds_for_one("prefill")
        cost = 0.0
        for step in steps:
            seconds = self._seconds_for_one(step) * size
            is_measured = prefill and seconds and size >= LARGE_BYTES
            cost += seconds / prefill if is_measured else _ROUGH_COSTS[step] * tokens
        return cost

    @contextmanager
    def timing(self, work: Work, amount: int) -> Iterator[None]:
        """`amount` is tokens for a prefill, and otherwise bytes. Each work has one thread."""
        began = time.perf_counter()
        yield
        if amount >= (_MIN_TIMED_TOKENS if work == "prefill" else LARGE_BYTES):
            old, now = self._recent(work), time.perf_counter()
            seconds = old.seconds * _DECAY + now - began
            self._timings[work] = _Timing(seconds, old.amount * _DECAY + amount, now)

    def _seconds_for_one(self, work: Work) -> float:
        timing = self._recent(work)
        return timing.seconds / (timing.amount or 1)

    def _recent(self, work: Work) -> _Timing:
        timing = self._timings.get(work, _Timing())
        return timing if time.perf_counter() < timing.taken_at + _VALID_SECONDS else _Timing()
