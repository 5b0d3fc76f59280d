"""What the parts of a step cost on this hardware, as measured while it serves requests."""

import time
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
        self._passes_by_size: dict[int, float] = {0: 1}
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

    @property
    def most_tokens(self) -> int:
        """The most draft tokens for a pass. Sizes are tried step by step, as they may be costly."""
        return 2 * max(*self._passes_by_size, self._streams) + 2

    def of(self, work: Work) -> float:
        samples = self._samples[work]
        return median_low(samples) if _is_trusted(samples) else min([_PRIORS[work], *samples])

    def of_drafts(self, tokens: int) -> float:
        """What so many draft tokens add to a pass."""
        if tokens not in self._curve:
            bounds = [cost for size, cost in self._passes_by_size.items() if size >= tokens]
            if tokens and not _is_trusted(self._samples[tokens]):
                bounds.append(self._from_other_sizes(tokens))
            self._curve[tokens] = max(min(bounds) - 1, _LEAST_PER_TOKEN * tokens) if tokens else 0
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
        samples = self._samples[draft_tokens]
        if draft_tokens:
            samples.append(seconds / self._unit)
            self._passes_by_size[draft_tokens] = median_low(samples)
            self._curve.clear()
        if not draft_tokens or _is_trusted(samples):
            self._units.append(seconds / self._passes_by_size[draft_tokens])

    def record_step(self, tokens: float, cost: float) -> None:
        self._tokens = self._tokens * _RATE_DECAY + tokens
        self._spent = self._spent * _RATE_DECAY + cost

    @property
    def _unit(self) -> float:
        return median_low(self._units)

    def _from_other_sizes(self, tokens: int) -> float:
        costs = self._passes_by_size
        below = max(size for size in costs if size < tokens)
        slopes = [(costs[below] - 1) / below if below else _PRIOR_PER_TOKEN]
        slopes += [(costs[size] - costs[below]) / (size - below) for size in costs if size > tokens]
        return costs[below] + min(slopes) * (tokens - below)


def _is_trusted(samples: deque[float]) -> bool:
    """The first samples are often slow, as buffers grow and caches are cold."""
    return len(samples) >= _TRUSTED_SAMPLES
