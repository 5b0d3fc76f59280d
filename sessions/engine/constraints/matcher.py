"""Which tokens may come next: under a constraint, and in the place of a healed token."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper

from sessions.engine.constraints.compile_worker import lark_string
from sessions.engine.constraints.grammar import Guard, matcher
from sessions.engine.sampling.sampler import Mask
from sessions.tokenizer import Tokenizer


class Constraint:
    def __init__(self, grammar: str, field: str, tokenizer: Tokenizer, start: bytes) -> None:
        """`start` is healed text, which comes before the grammar's own."""
        grammar = _after(start.decode(), grammar) if start else grammar
        self._matcher = matcher(_llguidance_tokenizer(tokenizer), grammar, field)
        self._size = len(tokenizer)
        self._guard = Guard(field, self._matcher)
        self.forced: Sequence[int] = ()
        """The tokens that must come next, which make a perfect draft."""

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self) -> Mask:
        with self._guard:
            bias = self._matcher.compute_logit_bias()
        return np.frombuffer(bias, np.uint8, self._size).astype(np.bool_)

    def add(self, token: int) -> None:
        with self._guard:
            self._matcher.consume_token(token)
            self.forced = () if self.is_complete else self._matcher.compute_ff_tokens()


def healable(tokenizer: Tokenizer, prompt: Sequence[int]) -> bytes:
    """The text of the last token, if that can be taken back and chosen again."""
    piece = tokenizer.pieces[prompt[-1]]
    is_whole = piece.decode(errors="ignore").encode() == piece
    is_text = prompt[-1] not in tokenizer.control | tokenizer.end_tokens
    return piece if is_whole and is_text and len(prompt) > 1 else b""


def starting_with(tokenizer: Tokenizer, start: bytes) -> Mask:
    mask = np.array([piece.startswith(start) for piece in tokenizer.pieces])
    mask[list(tokenizer.control | tokenizer.end_tokens)] = False
    return mask


def _after(start: str, grammar: str) -> str:
    parts = (
        json.loads(grammar)["grammars"] if grammar.startswith("{") else [{"lark_grammar": grammar}]
    )
    opening = {"lark_grammar": f"start: {lark_string(start)} @rest"}
    return json.dumps({"grammars": [opening, parts[0] | {"name": "rest"}]})


class _Tokens:
    """A vocabulary as llguidance takes one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._encode = tokenizer.encode_plain
        self.tokens = list(tokenizer.pieces)
        self.ends = sorted(tokenizer.end_tokens)
        if not self.ends:  # It needs one, so it gets one that the model cannot choose.
            self.ends.append(len(self.tokens))
            self.tokens.append(b"<no end>")
        self.special_token_ids = sorted({*tokenizer.control, *self.ends})
        self.bos_token_id, self.eos_token_id = tokenizer.bos, self.ends[0]
        self.greedy: Callable[[str], list[int]] = lambda _: []

    def __call__(self, text: bytes) -> list[int]:
        """Forced text has to stay as it is, although a tokenizer may normalise it."""
        tokens = list(self._encode(text.decode()))
        is_exact = b"".join(self.tokens[token] for token in tokens) == text
        return tokens if is_exact else self.greedy(text.decode())


@lru_cache(maxsize=2)
def _llguidance_tokenizer(tokenizer: Tokenizer) -> LLTokenizer:
    tokens = _Tokens(tokenizer)
    converted = LLTokenizer(TokenizerWrapper(tokens), eos_token=tokens.ends)
    tokens.greedy = converted.greedy_tokenize
    return converted
