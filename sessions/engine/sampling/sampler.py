"""From logits to a token: the bias, a constraint, then the samplers that are on, in order."""

import math
import random
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from sessions.backends.base import Logits
from sessions.engine.sampling import filters
from sessions.engine.sampling.filters import Candidates
from sessions.engine.sampling.penalties import Dry, Penalties
from sessions.errors import InvalidRequest
from sessions.sampling_params import SamplingParams
from sessions.tokenizer import Tokenizer

Mask = NDArray[np.bool_]
Step = Callable[[Candidates], None]

_MEMORIES: dict[str, type[Penalties | Dry]] = {"penalties": Penalties, "dry": Dry}
_ZIPF_SAMPLE = 100  # The likeliest tokens, from which Mirostat 1 estimates the distribution.


class Sampler:
    """Picks one reply's tokens. A seed fixes all its random numbers."""

    def __init__(
        self,
        params: SamplingParams,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        entropy: str | None = None,
        index: int = 0,
    ):
        self._params = params = params
        seed = entropy if params.seed == -1 else str(params.seed)
        self._random = random.Random(f"{seed} {index}" if seed and index else seed)
        order = params.samplers_in_use()
        self._memories = {
            n: kind(params, tokenizer, prompt) for n, kind in _MEMORIES.items() if n in order
        }
        self._most_surprise = 2 * params.mirostat_tau
        self._steps = self._steps_for(order)
        bias = {t: -np.inf if b is False else b for t, b in params.logit_bias.items()}
        if params.ignore_eos:
            bias |= dict.fromkeys(tokenizer.end_tokens, -np.inf)
        self._biased = np.fromiter(bias, np.intp)
        self._bias = np.fromiter(bias.values(), np.float32)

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

    def draw(self, candidates: Candidates) -> int:
        sums = candidates.weights().cumsum()
        chance = self._random.random() ** math.exp(-self._params.skew)
        below_all = math.nextafter(sums.item(-1), 0)
        token = candidates.ids.item(sums.searchsorted(chance * below_all, "right"))
        self.accept(token, candidates)
        return token

    def accept(self, token: int, candidates: Candidates) -> None:
        params = self._params
        for memory in self._memories.values():
            memory.add(token)
        if params.mirostat:
            surprise = -math.log2(candidates.probabilities()[candidates.ids == token].item())
            self._most_surprise -= params.mirostat_eta * (surprise - params.mirostat_tau)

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
            "xtc": self._sometimes_exclude,
            "mirostat": self._zipf_cut if params.mirostat == 1 else self._surprise_cut,
            "skew": lambda c: c.keep_best(c.row.size),  # It needs them ranked.
            **{name: _lowering(memory) for name, memory in self._memories.items()},
        }
        # A plain temperature keeps the ranking, so top-k may go first and spare it most tokens.
        at = order.index("top_k") if "top_k" in order else 0
        if (
            at
            and order[at - 1] == "temperature"
            and params.temperature
            and not params.dynatemp_range
        ):
            order[at - 1 : at + 1] = "top_k", "temperature"
        order += ["temperature", "mirostat"] * bool(params.mirostat) + ["skew"] * bool(params.skew)
        return [steps[name] for name in order]

    def _apply_temperature(self, candidates: Candidates) -> None:
        params = self._params
        if params.dynatemp_range and not params.mirostat:
            low, high = (
                max(params.temperature - params.dynatemp_range, 0),
                params.temperature + params.dynatemp_range,
            )
            filters.dynamic_temperature(candidates, low, high, params.dynatemp_exponent)
        else:
            candidates.divide(params.temperature)

    def _sometimes_exclude(self, candidates: Candidates) -> None:
        if self._random.random() < self._params.xtc_probability:
            filters.exclude_top_choices(candidates, self._params.xtc_threshold)

    def _zipf_cut(self, candidates: Candidates) -> None:
        logits = candidates.logits
        best = logits[filters.top_indexes(logits, _ZIPF_SAMPLE)].astype(np.float64)
        best = best[best > -np.inf]
        steps = np.diff(np.log(np.arange(1, best.size + 1)))
        with np.errstate(all="ignore"):  # A flat or a tiny distribution gives no estimate.
            s = (steps * -np.diff(best)).sum() / (steps * steps).sum()
            share = (s - 1) / (1 - np.float64(candidates.row.size) ** (1 - s))
            count = (share * np.exp2(self._most_surprise)) ** (1 / s)
        if count < logits.size:
            candidates.keep_best(max(int(count), 1))

    def _surprise_cut(self, candidates: Candidates) -> None:
        weights = candidates.weights()
        least = weights.sum() * 2 ** -min(max(self._most_surprise, 0), 1000)
        candidates.keep(weights >= min(least, 1))


def _lowering(memory: Penalties | Dry) -> Step:
    def step(candidates: Candidates) -> None:
        memory.apply(candidates.row)
        candidates.ranked = False

    return step
