"""The samplers that penalise repetition: repetition, presence and frequency penalties, and DRY."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from sessions.backends.base import Logits
from sessions.engine.sampling.filters import Ids
from sessions.sampling_params import SamplingParams
from sessions.tokenizer import Tokenizer

_MAX_REPEAT = 1024  # A longer repeat counts as this long.
# llama.cpp cuts DRY's sequence breakers to the same lengths.
_MAX_BREAKER_BYTES = 40
_MAX_BREAKER_TAIL_TOKENS = 20
_MAX_PENALTY = 1e30


class Penalties:
    """The repetition, presence and frequency penalties of one sequence.

    Special and end tokens are exempt. Penalising them would keep replies from ending.
    """

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer, prompt: Sequence[int]):
        self._params = params
        self._exempt = tokenizer.control | tokenizer.end_tokens
        self._tokens = list(prompt)
        span = params.repetition_range
        self._in_range: Counter[int]
        """How often each token occurs within `repetition_range`."""
        if span > 0:
            self._in_range = Counter(prompt[-span:])
        elif params.penalize_prompt:
            self._in_range = Counter(prompt)
        else:  # Only membership matters, and a set is quicker to build.
            self._in_range = Counter(set(prompt))
        self._repeated: Ids | None = None
        """The ids that the repetition penalty applies to, or None if they must be recomputed."""
        self._in_reply: Counter[int] = Counter()

    def add(self, token: int) -> None:
        self._tokens.append(token)
        if token not in self._exempt:
            self._in_reply[token] += 1
            if token not in self._in_range and self._repeated is not None:
                self._repeated = np.append(self._repeated, token)
        self._in_range[token] += 1
        if 0 < (span := self._params.repetition_range) < len(self._tokens):
            leaving = self._tokens[-span - 1]
            self._in_range[leaving] -= 1
            if not self._in_range[leaving]:
                del self._in_range[leaving]
                self._repeated = None

    def apply(self, logits: Logits) -> None:
        params = self._params
        if (penalty := params.repetition_penalty) != 1:
            if self._repeated is None:
                self._repeated = np.fromiter(self._in_range.keys() - self._exempt, np.intp)
            seen = logits[self._repeated]
            logits[self._repeated] = np.where(seen > 0, seen / penalty, seen * penalty)
        if params.presence_penalty or params.frequency_penalty:
            counted = self._in_range if params.penalize_prompt else self._in_reply
            counted_ids = counted.keys() - self._exempt
            ids = np.fromiter(counted_ids, np.intp)
            counts = np.fromiter(map(counted.__getitem__, counted_ids), np.float32)
            logits[ids] -= counts * params.frequency_penalty + params.presence_penalty


class Dry:
    """The DRY sampler: penalises tokens that would extend a repeat, exponentially in its length."""

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer, prompt: Sequence[int]):
        self._params = params
        self._tails = _breakers(tokenizer, tuple(params.dry_sequence_breakers))
        self._exempt = tokenizer.control | tokenizer.end_tokens
        self._tokens = list(prompt[:-_MAX_REPEAT])
        self._array = np.array(self._tokens, np.intp)
        self._ends = self._lengths = np.empty(0, np.intp)
        """For each earlier occurrence of the context's suffix: where it ends, and its length."""
        self._since_breaker = len(self._tokens)
        for token in prompt[-_MAX_REPEAT:]:
            self.add(token)

    def add(self, token: int) -> None:
        runs = np.ones(self._array.size + 1, np.intp)
        runs[self._ends + 1] += self._lengths
        self._ends = (self._array == token).nonzero()[0]
        self._lengths = runs[self._ends]
        self._array = np.append(self._array, token)
        self._tokens.append(token)
        recent = self._tokens[-_MAX_BREAKER_TAIL_TOKENS - 1 :]
        is_break = any(
            tuple(recent[at + 1 :]) in self._tails.get(head, ()) for at, head in enumerate(recent)
        )
        self._since_breaker = 0 if is_break else self._since_breaker + 1

    def apply(self, logits: Logits) -> None:
        params = self._params
        start = 0
        if params.dry_penalty_last_n > 0:
            start = max(self._array.size - params.dry_penalty_last_n, 0)
        limit = np.minimum(self._ends - start + 1, min(self._since_breaker, _MAX_REPEAT))
        lengths = np.minimum(self._lengths, limit)
        long = (lengths >= max(params.dry_allowed_length, 1)).nonzero()[0]
        long = long[lengths[long].argsort()]  # So that each token's longest repeat wins.
        following = self._array[self._ends[long] + 1]
        repeat_lengths = dict(zip(following.tolist(), lengths[long].tolist(), strict=True))
        for token, length in repeat_lengths.items():
            is_breaker = () in self._tails.get(token, ())
            if token not in self._exempt and not is_breaker:
                exponent = (length - params.dry_allowed_length) * math.log(params.dry_base)
                exponent = min(exponent, math.log(_MAX_PENALTY))
                logits[token] -= params.dry_multiplier * math.exp(exponent)


@lru_cache(maxsize=8)
def _breakers(tokenizer: Tokenizer, texts: tuple[str, ...]) -> dict[int, set[tuple[int, ...]]]:
    """For each token that can start a sequence breaker, the token tails that complete it."""
    tails: dict[int, set[tuple[int, ...]]] = {}
    for text in (text.encode()[:_MAX_BREAKER_BYTES] for text in texts):
        starts = tuple(text[:n] for n in range(1, len(text)))
        rests = [tokenizer.encode_plain(text[len(s) :].decode(errors="ignore")) for s in starts]
        for token, piece in enumerate(tokenizer.pieces):
            if text in piece:
                tails.setdefault(token, set()).add(())
            elif piece.endswith(starts):
                pairs = zip(starts, rests, strict=True)
                found = {
                    tuple(rest[:_MAX_BREAKER_TAIL_TOKENS]) for s, rest in pairs if piece.endswith(s)
                }
                tails.setdefault(token, set()).update(found)
    return tails
