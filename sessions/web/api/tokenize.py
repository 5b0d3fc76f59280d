"""Tokenizing and detokenizing for clients, with a limit on the work per request."""

from collections.abc import Sequence
from operator import countOf
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from sessions.engine.base import ModelInfo
from sessions.errors import InvalidRequest, TooLarge
from sessions.params.validation import Integer, as_list

_MAX_TOKEN_IDS = 2**21
_MAX_TEXT_PARTS = 10_000  # Each is a call to the tokenizer.


def _check_parts(value: Any) -> list[str | int]:
    if type(value) in (str, int):
        return [str(value)]
    if not isinstance(value, list) or not {*map(type, value)} <= {str, int}:
        raise ValueError("should be a text, or a list of token ids and texts")
    if (count := countOf(map(type, value), str)) > _MAX_TEXT_PARTS:
        raise ValueError(f"has {count} texts, and the limit is {_MAX_TEXT_PARTS}")
    return value


TokenIds = Annotated[
    list[Integer],
    Field(max_length=_MAX_TOKEN_IDS, fail_fast=True),
    BeforeValidator(as_list, json_schema_input_type=int | list[int]),
]
TextsAndTokens = Annotated[
    list[str | int], PlainValidator(_check_parts, json_schema_input_type=str | list[str | int])
]
"""Texts and token ids in any mix."""


def max_text_bytes(model: ModelInfo) -> int:
    """The size limit. It is well above the context, as clients count tokens of longer texts."""
    return max(2**20, 16 * model.context)


class BoundedTokenizer:
    """Wraps the tokenizer to reject invalid token ids and oversized input."""

    def __init__(self, model: ModelInfo) -> None:
        self._tokenizer = model.tokenizer
        self._limit = max_text_bytes(model)

    def encode(
        self, parts: Sequence[str | int], field: str, *, add_bos: bool, special: bool = True
    ) -> list[int]:
        """With `add_bos`, BOS is added if the first part is text and the model uses BOS."""
        self._check(parts, field)
        tokenizer = self._tokenizer
        tokens = []
        for index, part in enumerate(parts):
            if isinstance(part, int):
                tokens.append(part)
            else:
                text = part if special else tokenizer.escape(part)
                needs_bos = add_bos and tokenizer.wants_bos and index == 0
                tokens += tokenizer.encode(text, add_bos=needs_bos)
        return tokens

    def decode(self, tokens: Sequence[int], field: str) -> str:
        self._check(tokens, field)
        return self._tokenizer.decode(tokens)

    def _check(self, parts: Sequence[str | int], field: str) -> None:
        pieces = self._tokenizer.pieces
        size = 0
        for part in parts:
            if isinstance(part, int) and not 0 <= part < len(pieces):
                problem = f"{field} should have token ids from 0 to {len(pieces) - 1}."
                raise InvalidRequest(problem, field=field)
            encoded = pieces[part] if isinstance(part, int) else part.encode()
            size += max(len(encoded), 1)  # An empty part still costs work.
            if size > self._limit:
                problem = f"{field} is over the limit of {self._limit} bytes of text."
                raise TooLarge(f"{problem} Send less at once.", field=field)
