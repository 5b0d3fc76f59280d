"""What the parts of a step cost on this hardware, as measured while it serves requests."""

import time
from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median_low
from typing import Literal

Work = Literal["guess", "catch_up", "checkpoint"]
"""One step of the draft model, one token of its prefill, and one checkpoint of the target."""

clock = time.perf_counter

# Work that has not been measured is taken to be cheap, so that it gets tried.
_PRIORS: dict[Work, float] = {"guess": 0.1, "catch_up": 0.01, "checkpoint": 0.05}
_PRIOR_PER_TOKEN = 0.03
_LEAST_PER_TOKEN = 0.005
_SAMPLES = 9
_TRUSTED_SAMPLES = 3
_VALID_PASSES = 2048  # Longer contexts and other programs change the costs.
_RATE_DECAY = 0.95


class Costs:
    """For one number of streams. The unit is a forward pass without drafts.

    Times change with the context's length and the machine's load, but their ratios change little.
    So each time is divided by the unit that the last few passes imply.
    """

    def __init__(self, streams: int) -> None:
        self._streams = streams
        self._passes = 0
        self._units: deque[float] = deque(maxlen=_TRUSTED_SAMPLES)
        self._samples: dict[int | Work, deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self._measured: dict[int, float] = {0: 1}
        """The cost of a pass, by its number of draft tokens."""
        self._curve: dict[int, float] = {}
        self._tokens, self._spent = float(streams), 1.0

    @property
    def has_unit(self) -> bool:
        """Until then, passes must go without drafts."""
        return len(self._units) == _TRUSTED_SAMPLES

    @property
    def is_outdated(self) -> bool:
        return self._passes >= _VALID_PASSES

    @property
    def rate(self) -> float:
        """The tokens that a unit of time has yielded of late, which is what it is worth."""
        return max(self._tokens / self._spent, self._streams)

    def of(self, work: Work) -> float:
        return _estimate(self._samples[work], _PRIORS[work])

    def of_drafts(self, tokens: int) -> float:
        """What so many draft tokens add to a pass."""
        if tokens not in self._curve:
            estimate = _estimate(self._samples[tokens], self._interpolated(tokens))
            larger = (cost for size, cost in self._measured.items() if size > tokens)
            cost = min(estimate, min(larger, default=estimate))
            self._curve[tokens] = max(cost - 1, _LEAST_PER_TOKEN * tokens)
        return self._curve[tokens]

    @contextmanager
    def timing(self, work: Work, count: int = 1) -> Iterator[None]:
        began = clock()
        yield
        if self.has_unit:
            self._samples[work].append((clock() - began) / count / self._unit)

    @contextmanager
    def timing_pass(self, draft_tokens: int) -> Iterator[None]:
        began = clock()
        yield
        seconds = clock() - began
        self._passes += 1
        if draft_tokens:
            samples = self._samples[draft_tokens]
            samples.append(seconds / self._unit)
            if len(samples) >= _TRUSTED_SAMPLES:
                self._measured[draft_tokens] = median_low(samples)
            self._curve.clear()
        if draft_tokens in self._measured:
            self._units.append(seconds / self._measured[draft_tokens])

    def record_step(self, tokens: float, cost: float) -> None:
        self._tokens = self._tokens * _RATE_DECAY + tokens
        self._spent = self._spent * _RATE_DECAY + cost

    @property
    def _unit(self) -> float:
        return median_low(self._units)

    def _interpolated(self, tokens: int) -> float:
        sizes = sorted(self._measured)
        at = bisect(sizes, tokens)
        below, cost = sizes[at - 1], self._measured[sizes[at - 1]]
        if at < len(sizes):
            slope = (self._measured[sizes[at]] - cost) / (sizes[at] - below)
        else:
            slope = (cost - 1) / below if below else _PRIOR_PER_TOKEN
        return cost + slope * (tokens - below)


def _estimate(samples: deque[float], prior: float) -> float:
    """The first samples are often slow, as buffers grow and caches are cold."""
    return median_low(samples) if len(samples) >= _TRUSTED_SAMPLES else min([prior, *samples])
