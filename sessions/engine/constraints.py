"""Which tokens may come next: under a constraint, and in the place of a healed token."""

import json
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper

from sessions.backends.vocabulary import Vocabulary
from sessions.engine import grammars
from sessions.engine.sampling import Mask

T = TypeVar("T")

_SLOWEST_SECONDS = 0.5  # Of this thread's own time. Every other stream waits meanwhile.


class Constraint:
    def __init__(self, grammar: str, field: str, vocabulary: Vocabulary, start: bytes) -> None:
        """`start` is healed text, which comes before the grammar's own."""
        self._field = field
        grammar = _after(start.decode(), grammar) if start else grammar
        self._matcher = grammars.matcher(_tokenizer(vocabulary), grammar, field)
        self.forced: Sequence[int] = ()
        """The tokens that must come next, which make a perfect draft."""

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self) -> Mask:
        bias = self._guarded(self._matcher.compute_logit_bias)
        return np.frombuffer(bias, np.uint8).astype(np.bool_)

    def add(self, token: int) -> None:
        self._guarded(lambda: self._matcher.consume_token(token))
        self.forced = () if self.is_complete else self._guarded(self._matcher.compute_ff_tokens)

    def _guarded(self, call: Callable[[], T]) -> T:
        began = time.thread_time()
        result = call()
        grammars.check(self._matcher, self._field)
        if time.thread_time() - began > _SLOWEST_SECONDS:
            raise grammars.refusal(self._field, "it takes too long to follow. Simplify it")
        return result


def healable(vocabulary: Vocabulary, prompt: Sequence[int]) -> bytes:
    """The text of the last token, if that can be taken back and chosen again."""
    piece = vocabulary.pieces[prompt[-1]]
    is_whole = piece.decode(errors="ignore").encode() == piece
    return piece if is_whole and len(prompt) > 1 and prompt[-1] not in vocabulary.control else b""


def starting_with(vocabulary: Vocabulary, start: bytes) -> Mask:
    mask = np.array([piece.startswith(start) for piece in vocabulary.pieces])
    mask[list(vocabulary.control | vocabulary.end_tokens)] = False
    return mask


def _after(start: str, grammar: str) -> str:
    parts = (
        json.loads(grammar)["grammars"] if grammar.startswith("{") else [{"lark_grammar": grammar}]
    )
    opening = {"lark_grammar": f"start: {json.dumps(start, ensure_ascii=False)} @rest"}
    return json.dumps({"grammars": [opening, parts[0] | {"name": "rest"}]})


class _Tokens:
    """A vocabulary as llguidance takes one."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._encode = vocabulary.encode_plain
        self.tokens = list(vocabulary.pieces)
        self.special_token_ids = sorted(vocabulary.control | vocabulary.end_tokens)
        self.bos_token_id, self.eos_token_id = vocabulary.bos, min(vocabulary.end_tokens, default=0)

    def __call__(self, text: bytes) -> list[int]:
        return list(self._encode(text.decode()))


@lru_cache(maxsize=2)
def _tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    ends = sorted(vocabulary.end_tokens) or None
    return LLTokenizer(TokenizerWrapper(_Tokens(vocabulary)), eos_token=ends)
