"""From logits to a token: bias, penalties, temperature, top-k, top-p, min-p, typical."""

import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sessions.backends.base import Logits
from sessions.backends.vocabulary import Vocabulary
from sessions.engine.generator import Generation
from sessions.errors import InvalidRequest

Ids = NDArray[np.intp]
Weights = NDArray[np.float64]

_COLDEST = 1e-6  # Below this, a temperature is greedy.


class Candidates(NamedTuple):
    """Tokens, with weights in proportion to their probabilities."""

    ids: Ids
    weights: Weights
    ranked: bool = False
    """Known to be in order, the likeliest first."""

    def only(self, chosen: NDArray[np.bool_] | Ids | slice) -> "Candidates":
        return Candidates(self.ids[chosen], self.weights[chosen])


def top_indexes(scores: NDArray[np.floating], k: int) -> Ids:
    """Where the `k` highest scores are, highest first, without sorting the rest."""
    width = 16 * k
    if scores.size < 8 * width:
        return (-scores).argsort(kind="stable")[:k]
    # At least k scores reach the k-th highest of these column maxima, and few others do.
    maxima = scores[: scores.size - scores.size % width].reshape(-1, width).max(axis=0)
    maxima.partition(width - k)
    near: Ids = (scores >= maxima[width - k]).nonzero()[0]
    return near[(-scores[near]).argsort(kind="stable")[:k]]


def _best_with_mass(candidates: Candidates, scores: Weights, mass: float) -> Candidates:
    """The fewest best-scoring candidates whose probabilities add up to `mass`."""
    wanted = mass * candidates.weights.sum()
    count = 64
    while True:
        best = top_indexes(scores, count)
        sums = candidates.weights[best].cumsum()
        if sums[-1] >= wanted or best.size < count:
            return candidates.only(best[: sums.searchsorted(wanted) + 1])
        count = count * 4 if count * 512 <= scores.size else scores.size + 1


def keep_top_p(candidates: Candidates, top_p: float) -> Candidates:
    if not candidates.ranked:
        return _best_with_mass(candidates, candidates.weights, top_p)
    sums = candidates.weights.cumsum()
    return candidates.only(slice(int(sums.searchsorted(top_p * sums.item(-1))) + 1))


def keep_min_p(candidates: Candidates, min_p: float) -> Candidates:
    return candidates.only(candidates.weights >= min_p * candidates.weights.max())


def keep_typical(candidates: Candidates, typical: float) -> Candidates:
    candidates = candidates.only(candidates.weights > 1e-300)
    probabilities = candidates.weights / candidates.weights.sum()
    surprise = -np.log(probabilities)
    entropy = (probabilities * surprise).sum()  # Not a dot product, which would wake BLAS threads.
    return _best_with_mass(candidates, -np.abs(surprise - entropy), typical)


def _filters(g: Generation) -> list[tuple[Callable[[Candidates, float], Candidates], float]]:
    """The filters that are on, in order, each with its value."""
    filters = [
        (keep_top_p, g.top_p, 0 < g.top_p < 1),
        (keep_min_p, g.min_p, g.min_p > 0),
        (keep_typical, g.typical, 0 < g.typical < 1),
    ]
    return [(keep, value) for keep, value, is_on in filters if is_on]


class Penalties:
    """Lowers the logits of tokens already seen. Control tokens are exempt, or no reply ends."""

    def __init__(self, generation: Generation, vocabulary: Vocabulary, prompt: Sequence[int]):
        self._generation = generation
        self._exempt = vocabulary.control | vocabulary.end_tokens
        self._tokens = list(prompt)
        span = generation.repetition_range
        # Counts matter only where tokens leave the range again.
        self._in_range = Counter(prompt[-span:] if span > 0 else set(prompt))
        self._repeated: Ids | None = None
        self._in_reply: Counter[int] = Counter()

    def add(self, token: int) -> None:
        self._tokens.append(token)
        if token not in self._exempt:
            self._in_reply[token] += 1
            if token not in self._in_range and self._repeated is not None:
                self._repeated = np.append(self._repeated, token)
        self._in_range[token] += 1
        if 0 < (span := self._generation.repetition_range) < len(self._tokens):
            leaving = self._tokens[-span - 1]
            self._in_range[leaving] -= 1
            if not self._in_range[leaving]:
                del self._in_range[leaving]
                self._repeated = None

    def apply(self, logits: Logits) -> None:
        g = self._generation
        if (penalty := g.repetition_penalty) != 1:
            if self._repeated is None:
                self._repeated = np.fromiter(self._in_range.keys() - self._exempt, np.intp)
            seen = logits[self._repeated]
            logits[self._repeated] = np.where(seen > 0, seen / penalty, seen * penalty)
        if g.presence_penalty or g.frequency_penalty:
            counts = np.fromiter(self._in_reply.values(), np.float32)
            ids = np.fromiter(self._in_reply, np.intp)
            logits[ids] -= counts * g.frequency_penalty + g.presence_penalty


class Sampler:
    """Picks one reply's tokens. Each takes one random number, so a seed fixes them all."""

    def __init__(
        self,
        generation: Generation,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        entropy: str | None = None,
    ):
        self._generation = generation
        self._random = random.Random(entropy if generation.seed == -1 else str(generation.seed))
        self._penalties = Penalties(generation, vocabulary, prompt)
        self._filters = _filters(generation)
        bias = {t: -np.inf if b is False else b for t, b in generation.logit_bias.items()}
        if generation.ignore_eos:
            bias |= dict.fromkeys(vocabulary.end_tokens, -np.inf)
        self._biased = np.fromiter(bias, np.intp)
        self._bias = np.fromiter(bias.values(), np.float32)

    def pick(self, logits: Logits) -> int:
        """Overwrites `logits`."""
        candidates = self.candidates(logits)
        sums = candidates.weights.cumsum()
        token = candidates.ids.item(
            sums.searchsorted(self._random.random() * sums.item(-1), "right")
        )
        self._penalties.add(token)
        return token

    def candidates(self, logits: Logits) -> Candidates:
        """The distribution that the next token is drawn from. Overwrites `logits`."""
        g = self._generation
        if self._biased.size:
            logits[self._biased] += self._bias
        self._penalties.apply(logits)
        best = logits.argmax()  # A NaN counts as the highest.
        highest = logits.item(best)
        if highest == -math.inf:
            raise InvalidRequest("logit_bias bans every token. Allow one.", field="logit_bias")
        if not math.isfinite(highest):
            raise FloatingPointError("the model's logits are not finite")
        if g.temperature < _COLDEST:
            return Candidates(np.array([best]), np.ones(1))
        # Temperature keeps the order, so top-k may go first and spare it most of the vocabulary.
        ranked = 0 < g.top_k < logits.size
        ids = top_indexes(logits, g.top_k) if ranked else np.arange(logits.size)
        weights = np.exp((logits[ids] - highest) / g.temperature, dtype=np.float64)
        candidates = Candidates(ids, weights, ranked)
        for keep, value in self._filters:
            candidates = keep(candidates, value)
        return candidates
