"""The samplers that penalise repetition: repetition, presence and frequency penalties, and DRY."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache, lru_cache

import numpy as np

from sessions.backends.base import Logits
from sessions.engine.sampling.filters import Ids
from sessions.params.sampling import SamplingParams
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
        if params.spares_facts and params.repetition_penalty != 1:
            self._exempt |= _digit_tokens(tokenizer)
            prompt = ()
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


@lru_cache(maxsize=4)
def _digit_tokens(tokenizer: Tokenizer) -> frozenset[int]:
    """The tokens that numbers, times and addresses are made of."""
    pieces = enumerate(tokenizer.pieces)
    return frozenset(token for token, piece in pieces if not piece.strip(b" 0123456789.,:-"))


class Dry:
    """The DRY sampler: penalises tokens that would extend a repeat, exponentially in its length."""

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer, prompt: Sequence[int]):
        self._params = params
        texts = tuple(text.encode()[:_MAX_BREAKER_BYTES] for text in params.dry_sequence_breakers)
        self._breakers = _breakers(tokenizer, texts)
        self._exempt = tokenizer.control | tokenizer.end_tokens
        self._tokens = list(prompt)
        self._array = np.array(prompt, np.intp)
        lengths = np.array(_suffix_matches(prompt), np.intp)
        self._ends = lengths.nonzero()[0]
        self._lengths = lengths[self._ends]
        """For each earlier occurrence of the context's suffix: where it ends, and its length."""
        recent = range(min(len(prompt), _MAX_REPEAT))
        breaks = (back for back in recent if self._breakers.end_at(prompt, len(prompt) - back))
        self._since_breaker = next(breaks, len(prompt))

    def add(self, token: int) -> None:
        runs = np.ones(self._array.size + 1, np.intp)
        runs[self._ends + 1] += self._lengths
        self._ends = (self._array == token).nonzero()[0]
        self._lengths = runs[self._ends]
        self._array = np.append(self._array, token)
        self._tokens.append(token)
        is_break = self._breakers.end_at(self._tokens, len(self._tokens))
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
            is_breaker = () in self._breakers.tails(token)
            if token not in self._exempt and not is_breaker:
                exponent = (length - params.dry_allowed_length) * math.log(params.dry_base)
                exponent = min(exponent, math.log(_MAX_PENALTY))
                logits[token] -= params.dry_multiplier * math.exp(exponent)


def _suffix_matches(tokens: Sequence[int]) -> list[int]:
    """For each position but the last, the length of the longest suffix that also ends there.

    This is the Z algorithm on the reversed tokens, so it takes linear time.
    """
    backwards = tokens[::-1]
    count = len(backwards)
    lengths = [0] * count
    left = right = 0  # The match that reaches furthest so far.
    for at in range(1, count):
        length = min(right - at, lengths[at - left]) if at < right else 0
        while at + length < count and backwards[length] == backwards[at + length]:
            length += 1
        lengths[at] = length
        if at + length > right:
            left, right = at, at + length
    return lengths[:0:-1]


class _Breakers:
    """Finds DRY's sequence breakers in tokens.

    It looks only at the tokens that occur. A scan of the vocabulary would take seconds.
    """

    def __init__(self, tokenizer: Tokenizer, texts: tuple[bytes, ...]) -> None:
        self._pieces = tokenizer.pieces
        self._texts = texts
        self._rests: dict[bytes, list[tuple[bytes, tuple[int, ...]]]] = {}
        """For each proper prefix of a breaker: that breaker, and the tokens of its rest."""
        for text in texts:
            for cut in range(1, len(text)):
                rest = tokenizer.encode_plain(text[cut:].decode(errors="ignore"))
                tail = tuple(rest[:_MAX_BREAKER_TAIL_TOKENS])
                self._rests.setdefault(text[:cut], []).append((text, tail))
        self.tails = cache(self._find_tails)

    def end_at(self, tokens: Sequence[int], end: int) -> bool:
        """Whether `tokens[:end]` ends with a breaker."""
        recent = tokens[max(end - _MAX_BREAKER_TAIL_TOKENS - 1, 0) : end]
        heads = enumerate(map(self.tails, recent), 1)
        return any(tuple(recent[after:]) in tails for after, tails in heads if tails)

    def _find_tails(self, token: int) -> Collection[tuple[int, ...]]:
        """The token sequences that complete a breaker which starts in `token`."""
        piece = self._pieces[token]
        inside = {text for text in self._texts if text in piece}
        tails: set[tuple[int, ...]] = {()} if inside else set()
        for length in range(1, min(len(piece), _MAX_BREAKER_BYTES) + 1):
            started = self._rests.get(piece[-length:], ())
            tails.update(tail for text, tail in started if text not in inside)
        return tails or ()


_breakers = lru_cache(maxsize=8)(_Breakers)
