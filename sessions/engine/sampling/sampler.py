"""Sampling a token: the logit bias, the constraint's mask, the enabled samplers, then the draw."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sessions.backends.base import Logits
from sessions.engine.base import Transcript
from sessions.engine.sampling import filters
from sessions.engine.sampling.filters import Candidates
from sessions.engine.sampling.penalties import Dry, Penalties
from sessions.engine.sampling.self_repeat import SelfRepeat
from sessions.errors import InvalidRequest
from sessions.params.sampling import SamplingParams
from sessions.tokenizer import Tokenizer

Mask = NDArray[np.bool_]
Step = Callable[[Candidates], None]
_Penalty = Penalties | Dry | SelfRepeat

_PENALTIES: dict[str, type[Penalties | Dry]] = {"penalties": Penalties, "dry": Dry}
_GUESSES = 8
_GUESS_TEMPERATURE = 0.5
_ZIPF_SAMPLE = 100  # The likeliest tokens, from which Mirostat 1 estimates the distribution.


class Guess(NamedTuple):
    token: int
    probability: float
    """Among the likeliest few, at a fixed temperature. It only says how sure the guess is."""


class Sampler:
    """Samples one sequence's tokens, with its own random generator and penalty state."""

    def __init__(
        self,
        params: SamplingParams,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        seed: int | None = None,
        index: int = 0,
        transcript: Transcript | None = None,
    ):
        """`seed` is `Request.seed`. Each completion's `index` gives it other random numbers."""
        self._params = params
        self._random = random.Random()
        if seed is not None:
            self._random.seed(f"{seed} {index}" if index else str(seed))
        order = params.samplers_in_use()
        self._penalties: dict[str, _Penalty] = {
            name: kind(params, tokenizer, prompt)
            for name, kind in _PENALTIES.items()
            if name in order
        }
        has_penalties = "penalties" in params.samplers and not params.mirostat
        if transcript and params.self_repeat_penalty and has_penalties and not params.constraint:
            self._penalties["self"] = SelfRepeat(params.self_repeat_penalty, tokenizer, transcript)
            order.insert(0, "self")
        self._max_surprise = 2 * params.mirostat_tau
        self._steps = self._steps_for(order)
        bias = params.bias(tokenizer)
        self._biased = np.fromiter(bias, np.intp)
        values = [-math.inf if value is False else value for value in bias.values()]
        self._bias = np.array(values, np.float32)

    def candidates(self, logits: Logits, allowed: Mask | None = None) -> Candidates:
        """The distribution that the next token is drawn from. Overwrites `logits`."""
        if self._biased.size:
            logits[self._biased] += self._bias
        candidates = Candidates(logits)
        if allowed is not None:
            candidates.keep(allowed)
        highest = candidates.logits.max(initial=-math.inf)  # A NaN counts as the highest.
        if highest == -math.inf:
            problem = "logit_bias or ignore_eos bans every token that may follow. Allow one."
            raise InvalidRequest(problem, field="logit_bias")
        if not math.isfinite(highest):
            raise FloatingPointError("the model's logits are not finite")
        for step in self._steps:
            step(candidates)
        return candidates

    def guesses(self, logits: Logits, size: int, *, is_next: bool) -> Iterator[Guess]:
        """The likeliest tokens by a draft's logits, of any size. The sampler is left as it is.

        The penalties that depend on the very last tokens apply only to the next token.
        """
        if logits.size < size:
            logits = np.pad(logits, (0, size - logits.size), constant_values=-math.inf)
        if self._biased.size:
            logits[self._biased] += self._bias
        for name, penalty in self._penalties.items():
            if is_next or name == "penalties":
                penalty.apply(logits)
        candidates = Candidates(logits)
        if math.isfinite(logits.max()):
            candidates.keep_best(min(_GUESSES, size))
            candidates.apply_temperature(_GUESS_TEMPERATURE)
            yield from map(Guess, candidates.ids.tolist(), candidates.probabilities().tolist())

    def draw(self, candidates: Candidates) -> int:
        """Sample a token by inverting the cumulative distribution, and record it."""
        sums = candidates.weights().cumsum()
        chance = self._random.random() ** math.exp(-self._params.skew)
        just_below_total = math.nextafter(sums.item(-1), 0)
        token = candidates.ids.item(sums.searchsorted(chance * just_below_total, "right"))
        self.accept(token, candidates)
        return token

    def accept(self, token: int, candidates: Candidates) -> None:
        """Update the penalties and Mirostat's target with a sampled token."""
        params = self._params
        for penalty in self._penalties.values():
            penalty.add(token)
        if params.mirostat:
            surprise = -math.log2(candidates.probabilities()[candidates.ids == token].item())
            self._max_surprise -= params.mirostat_eta * (surprise - params.mirostat_tau)

    def _steps_for(self, order: list[str]) -> list[Step]:
        params = self._params
        steps: dict[str, Step] = {
            "temperature": self._apply_temperature,
            "top_k": lambda c: c.keep_best(min(params.top_k, c.row.size)),
            "top_p": lambda c: filters.top_p(c, params.top_p),
            "top_a": lambda c: filters.top_a(c, params.top_a),
            "min_p": lambda c: filters.min_p(c, params.min_p),
            "tfs_z": lambda c: filters.tail_free(c, params.tfs_z),
            "typ_p": lambda c: filters.typical(c, params.typical),
            "top_n_sigma": lambda c: filters.top_n_sigma(c, params.top_n_sigma),
            "xtc": self._xtc,
            "mirostat": self._mirostat_v1 if params.mirostat == 1 else self._mirostat_v2,
            "skew": lambda c: c.keep_best(c.row.size),  # Skew needs the candidates sorted.
            **{name: _penalty_step(penalty) for name, penalty in self._penalties.items()},
        }
        # A fixed temperature keeps the ranking, so top-k can run first and leave it less to scale.
        if "top_k" in order and params.temperature and not params.dynatemp_range:
            at = order.index("top_k")
            if at > 0 and order[at - 1] == "temperature":
                order[at - 1 : at + 1] = ["top_k", "temperature"]
        if params.mirostat:
            order += ["temperature", "mirostat"]
        if params.skew:
            order.append("skew")
        return [steps[name] for name in order]

    def _apply_temperature(self, candidates: Candidates) -> None:
        params = self._params
        if params.dynatemp_range and not params.mirostat:
            low = max(params.temperature - params.dynatemp_range, 0)
            high = params.temperature + params.dynatemp_range
            filters.dynamic_temperature(candidates, low, high, params.dynatemp_exponent)
        else:
            candidates.apply_temperature(params.temperature)

    def _xtc(self, candidates: Candidates) -> None:
        if self._random.random() < self._params.xtc_probability:
            filters.exclude_top_choices(candidates, self._params.xtc_threshold)

    def _mirostat_v1(self, candidates: Candidates) -> None:
        """Estimate the Zipf exponent `s`, and keep the top-k that meets the target surprise."""
        logits = candidates.logits
        best = logits[filters.top_indexes(logits, _ZIPF_SAMPLE)].astype(np.float64)
        best = best[best > -np.inf]
        steps = np.diff(np.log(np.arange(1, best.size + 1)))
        with np.errstate(all="ignore"):  # A flat or a tiny distribution gives no estimate.
            s = (steps * -np.diff(best)).sum() / (steps * steps).sum()
            share = (s - 1) / (1 - np.float64(candidates.row.size) ** (1 - s))
            count = (share * np.exp2(self._max_surprise)) ** (1 / s)
        if count < logits.size:
            candidates.keep_best(max(int(count), 1))

    def _mirostat_v2(self, candidates: Candidates) -> None:
        """Drop the tokens whose surprise exceeds the current maximum."""
        weights = candidates.weights()
        least = weights.sum() * 2 ** -min(max(self._max_surprise, 0), 1000)
        candidates.keep(weights >= min(least, 1))


def _penalty_step(penalty: _Penalty) -> Step:
    def step(candidates: Candidates) -> None:
        penalty.apply(candidates.row)
        candidates.ranked = False

    return step
