"""The stateless samplers, such as top-p and min-p. Each filters or rescales the candidates."""

import math

import numpy as np
from numpy.typing import NDArray

from sessions.backends.base import Logits

Ids = NDArray[np.intp]
Weights = NDArray[np.float64]

MIN_TEMPERATURE = 1e-6
"""A temperature below this means greedy decoding."""


def top_indexes(scores: NDArray[np.floating], k: int) -> Ids:
    """The indexes of the `k` highest scores, highest first, without sorting the rest."""
    width = 16 * k
    if scores.size < 8 * width:
        return (-scores).argsort(kind="stable")[:k]
    # At least k scores reach the k-th highest of these column maxima, and few others do.
    maxima = scores[: scores.size - scores.size % width].reshape(-1, width).max(axis=0)
    maxima.partition(width - k)
    near: Ids = (scores >= maxima[width - k]).nonzero()[0]
    return near[(-scores[near]).argsort(kind="stable")[:k]]


class Candidates:
    """The tokens that may still be sampled, as a selection from `row`, the full row of logits."""

    def __init__(self, row: Logits) -> None:
        self.row = row
        self._kept: Ids | slice = slice(None)
        self.ranked = False
        """Whether the candidates are known to be sorted, most likely first."""

    @property
    def ids(self) -> Ids:
        return np.arange(self.row.size) if isinstance(self._kept, slice) else self._kept

    @property
    def logits(self) -> Logits:
        return self.row[self._kept]

    def weights(self) -> Weights:
        """Unnormalised probabilities, of which the highest is 1."""
        logits = self.logits
        highest = logits.item(0) if self.ranked else logits.max()
        weights: Weights = np.exp(logits - highest, dtype=np.float64)
        return weights

    def probabilities(self) -> Weights:
        weights = self.weights()
        return weights / float(weights.sum())

    def keep(self, chosen: NDArray[np.bool_]) -> None:
        self._kept = chosen.nonzero()[0] if isinstance(self._kept, slice) else self._kept[chosen]

    def reorder(self, positions: Ids, *, ranked: bool) -> None:
        self._kept = positions if isinstance(self._kept, slice) else self._kept[positions]
        self.ranked = ranked

    def keep_best(self, count: int) -> None:
        if self.ranked:
            self._kept = self.ids[:count]
        elif count == 1:
            self.reorder(np.array([self.logits.argmax()]), ranked=True)
        else:
            self.reorder(top_indexes(self.logits, count), ranked=True)

    def apply_temperature(self, temperature: float) -> None:
        if temperature < MIN_TEMPERATURE:
            self.keep_best(1)
        else:
            logits = self.logits
            self.row[self._kept] = (logits - logits.max()) / temperature


def _best_with_mass(weights: Weights, scores: Weights, mass: float) -> Ids:
    """The fewest best-scoring candidates whose probabilities add up to `mass`."""
    wanted = mass * weights.sum()
    count = 64
    while True:
        best = top_indexes(scores, count)
        sums = weights[best].cumsum()
        if sums[-1] >= wanted or best.size < count:
            return best[: sums.searchsorted(wanted) + 1]
        # Past a small share of the vocabulary, one full sort is cheaper than more rounds.
        count = count * 4 if count * 512 <= scores.size else scores.size + 1


def _surprise_and_entropy(probabilities: Weights) -> tuple[Weights, float]:
    surprise = -np.log(np.maximum(probabilities, 1e-300))
    return surprise, (probabilities * surprise).sum()  # A dot product would wake BLAS threads.


def top_p(candidates: Candidates, mass: float) -> None:
    weights = candidates.weights()
    if candidates.ranked:
        sums = weights.cumsum()
        candidates.keep_best(int(sums.searchsorted(mass * sums.item(-1))) + 1)
    else:
        candidates.reorder(_best_with_mass(weights, weights, mass), ranked=True)


def min_p(candidates: Candidates, share: float) -> None:
    logits = candidates.logits
    candidates.keep(logits >= logits.max() + math.log(share))


def top_a(candidates: Candidates, factor: float) -> None:
    """Keep the tokens with a probability of at least `factor` times the square of the highest."""
    min_p(candidates, max(factor / candidates.weights().sum(), 1e-300))


def typical(candidates: Candidates, mass: float) -> None:
    probabilities = candidates.probabilities()
    surprise, entropy = _surprise_and_entropy(probabilities)
    nearest = _best_with_mass(probabilities, -np.abs(surprise - entropy), mass)
    candidates.reorder(nearest, ranked=False)


def tail_free(candidates: Candidates, z: float) -> None:
    """Cut the tail where the sorted probabilities have used up the share `z` of their curvature."""
    curvature = np.abs(np.diff(np.sort(candidates.weights())[::-1], 2)).cumsum()
    if curvature.size and curvature.item(-1) > 0:
        candidates.keep_best(max(int(curvature.searchsorted(z * curvature.item(-1), "right")), 1))


def top_n_sigma(candidates: Candidates, n: float) -> None:
    logits = candidates.logits
    spread = logits[logits > -np.inf].std(dtype=np.float64)
    candidates.keep(logits >= logits.max() - n * spread)


def exclude_top_choices(candidates: Candidates, threshold: float) -> None:
    """XTC: of the tokens whose probability reaches the threshold, keep only the least likely."""
    probabilities = candidates.probabilities()
    excluded = (probabilities >= threshold) & (probabilities > 0)
    if excluded.sum() > 1:
        excluded[np.where(excluded, probabilities, np.inf).argmin()] = False
        candidates.keep(~excluded)


def dynamic_temperature(candidates: Candidates, low: float, high: float, exponent: float) -> None:
    """Apply a temperature between `low` and `high` that rises with the normalised entropy."""
    probabilities = candidates.probabilities()
    if probabilities.size > 1:
        share = _surprise_and_entropy(probabilities)[1] / math.log(probabilities.size)
        candidates.apply_temperature(low + (high - low) * max(share, 0.0) ** exponent)
