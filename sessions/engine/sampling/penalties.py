"""The samplers that lower the logits of what has been said before."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from sessions.backends.base import Logits
from sessions.engine.sampling.filters import Ids
from sessions.sampling_params import SamplingParams
from sessions.tokenizer import Tokenizer

_LONGEST_REPEAT = 1024  # A longer one counts as this long.
_LONGEST_BREAKER, _LONGEST_TAIL = 40, 20  # In bytes and in tokens, as llama.cpp cuts them.
_HIGHEST_PENALTY = 1e30


class Penalties:
    """Lowers the logits of tokens already seen. Control tokens are exempt, or no reply ends."""

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer, prompt: Sequence[int]):
        self._params = params
        self._exempt = tokenizer.control | tokenizer.end_tokens
        self._tokens = list(prompt)
        span = params.repetition_range
        counts_matter = span > 0 or params.penalize_prompt
        self._in_range = Counter(prompt[-max(span, 0) :] if counts_matter else set(prompt))
        self._repeated: Ids | None = None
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
    """Lowers the logits of tokens that would go on with a repeat, the more the longer it is."""

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer, prompt: Sequence[int]):
        self._params = params
        self._tails = _breakers(tokenizer, tuple(params.dry_sequence_breakers))
        self._exempt = tokenizer.control | tokenizer.end_tokens
        self._tokens = list(prompt[:-_LONGEST_REPEAT])
        self._array = np.array(self._tokens, np.intp)
        self._ends = self._lengths = np.empty(0, np.intp)
        """Where the last tokens stood before, and how many of them in each place."""
        self._since_breaker = len(self._tokens)
        for token in prompt[-_LONGEST_REPEAT:]:
            self.add(token)

    def add(self, token: int) -> None:
        runs = np.ones(self._array.size + 1, np.intp)
        runs[self._ends + 1] += self._lengths
        self._ends = (self._array == token).nonzero()[0]
        self._lengths = runs[self._ends]
        self._array = np.append(self._array, token)
        self._tokens.append(token)
        recent = self._tokens[-_LONGEST_TAIL - 1 :]
        is_break = any(
            tuple(recent[at + 1 :]) in self._tails.get(head, ()) for at, head in enumerate(recent)
        )
        self._since_breaker = 0 if is_break else self._since_breaker + 1

    def apply(self, logits: Logits) -> None:
        params = self._params
        start = (
            max(self._array.size - params.dry_penalty_last_n, 0)
            if params.dry_penalty_last_n > 0
            else 0
        )
        limit = np.minimum(self._ends - start + 1, min(self._since_breaker, _LONGEST_REPEAT))
        lengths = np.minimum(self._lengths, limit)
        long = (lengths >= max(params.dry_allowed_length, 1)).nonzero()[0]
        long = long[lengths[long].argsort()]  # So that each token's longest repeat wins.
        following = self._array[self._ends[long] + 1]
        for token, length in dict(
            zip(following.tolist(), lengths[long].tolist(), strict=True)
        ).items():
            if token not in self._exempt and () not in self._tails.get(token, ()):
                growth = (length - params.dry_allowed_length) * math.log(params.dry_base)
                logits[token] -= params.dry_multiplier * math.exp(
                    min(growth, math.log(_HIGHEST_PENALTY))
                )


@lru_cache(maxsize=8)
def _breakers(tokenizer: Tokenizer, texts: tuple[str, ...]) -> dict[int, set[tuple[int, ...]]]:
    """For each token that can start a breaker, the tokens that would complete it."""
    tails: dict[int, set[tuple[int, ...]]] = {}
    for text in (text.encode()[:_LONGEST_BREAKER] for text in texts):
        starts = tuple(text[:n] for n in range(1, len(text)))
        rests = [tokenizer.encode_plain(text[len(s) :].decode(errors="ignore")) for s in starts]
        for token, piece in enumerate(tokenizer.pieces):
            if text in piece:
                tails.setdefault(token, set()).add(())
            elif piece.endswith(starts):
                pairs = zip(starts, rests, strict=True)
                found = {tuple(rest[:_LONGEST_TAIL]) for s, rest in pairs if piece.endswith(s)}
                tails.setdefault(token, set()).update(found)
    return tails
