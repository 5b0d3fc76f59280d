"""Masks of the tokens that may come next, for constrained decoding and for token healing."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper

from sessions.engine.constraints.compile_worker import lark_string
from sessions.engine.constraints.grammar import MatcherGuard, new_matcher
from sessions.engine.sampling.sampler import Mask
from sessions.tokenizer import Tokenizer

_OVERRUN = r"/[\]}),\s]{1,8}/?"


class Constraint:
    """Follows one sequence through a grammar, and gives the mask for its next token."""

    def __init__(
        self,
        grammar: str,
        field: str,
        tokenizer: Tokenizer,
        healed: bytes,
        may_overrun: bool = False,
    ) -> None:
        """`healed` is text that token healing removed, to be generated before the grammar's."""
        if healed or may_overrun:
            grammar = _framed(healed.decode(), grammar, _OVERRUN if may_overrun else "")
        self._may_overrun = may_overrun
        self._matcher = new_matcher(_llguidance_tokenizer(tokenizer), grammar, field)
        self._size = len(tokenizer)
        self._guard = MatcherGuard(field, self._matcher)
        self.forced: Sequence[int] = ()
        """The tokens that the grammar forces next, used as a draft for speculative decoding."""

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped() or (self._may_overrun and self._matcher.is_accepting())

    def allowed(self) -> Mask:
        with self._guard:
            bias = self._matcher.compute_logit_bias()
        return np.frombuffer(bias, np.uint8, self._size).astype(np.bool_)

    def allowed_prefix(self, tokens: list[int]) -> list[int]:
        with self._guard:
            return tokens[: self._matcher.validate_tokens(tokens)]

    def add(self, token: int) -> None:
        with self._guard:
            self._matcher.consume_token(token)
            self.forced = () if self.is_complete else self._matcher.compute_ff_tokens()


def healable_text(tokenizer: Tokenizer, prompt: Sequence[int]) -> bytes:
    """The bytes of the prompt's last token, or none if token healing cannot remove that token."""
    piece = tokenizer.pieces[prompt[-1]]
    is_whole = piece.decode(errors="ignore").encode() == piece
    is_special = any(is_special for _, is_special in tokenizer.parts(piece.decode(errors="ignore")))
    is_text = not is_special and prompt[-1] not in tokenizer.control | tokenizer.end_tokens
    return piece if is_whole and is_text and len(prompt) > 1 else b""


def tokens_starting_with(tokenizer: Tokenizer, start: bytes) -> Mask:
    mask = np.array([piece.startswith(start) for piece in tokenizer.pieces])
    mask[list(tokenizer.control | tokenizer.end_tokens)] = False
    return mask


def _framed(text: str, grammar: str, ending: str) -> str:
    """A grammar for `text`, then whatever `grammar` accepts, then the Lark expression `ending`."""
    is_json = grammar.startswith("{")
    rest = json.loads(grammar)["grammars"][0] if is_json else {"lark_grammar": grammar}
    opening = {"lark_grammar": f"start: {lark_string(text) if text else ''} @rest {ending}"}
    return json.dumps({"grammars": [opening, rest | {"name": "rest"}]})


class _TokenizerAdapter:
    """Our tokenizer in the shape that llguidance's `TokenizerWrapper` expects."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._encode = tokenizer.encode_plain
        self.tokens = list(tokenizer.pieces)
        self.end_tokens = sorted(tokenizer.end_tokens)
        if not self.end_tokens:
            # llguidance needs an end token. Add one that the model cannot sample.
            self.end_tokens.append(len(self.tokens))
            self.tokens.append(b"<no end>")
        self.special_token_ids = sorted({*tokenizer.control, *self.end_tokens})
        self.bos_token_id = tokenizer.bos
        self.eos_token_id = self.end_tokens[0]
        self.greedy: Callable[[str], list[int]] = lambda _: []

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize forced text exactly. If our tokenizer would normalise it, tokenize greedily."""
        tokens = list(self._encode(text.decode()))
        is_exact = b"".join(self.tokens[token] for token in tokens) == text
        return tokens if is_exact else self.greedy(text.decode())


@lru_cache(maxsize=4)
def _llguidance_tokenizer(tokenizer: Tokenizer) -> LLTokenizer:
    adapter = _TokenizerAdapter(tokenizer)
    converted = LLTokenizer(TokenizerWrapper(adapter), eos_token=adapter.end_tokens)
    adapter.greedy = converted.greedy_tokenize
    return converted
