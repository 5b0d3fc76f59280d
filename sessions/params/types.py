"""The types of the sampling parameters that hold many values: texts, schemas and token ids.

Each checks its size before its entries, and stops at the first bad entry.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
)

from sessions.params.validation import as_list, check_count, limits, whole_characters

MAX_BIASED_TOKENS = 300_000
"""More than the largest vocabularies have."""

_INDENTATION_FACTOR = 8  # A schema that is given as text may be mostly white space.

_TEXTS: TypeAdapter[list[str]] = TypeAdapter(
    Annotated[list[str], Field(fail_fast=True)], config=ConfigDict(coerce_numbers_to_str=True)
)
_TOKEN_IDS: TypeAdapter[list[int]] = TypeAdapter(
    # The upper bound keeps out huge ids, which can be chosen to collide in a dictionary.
    Annotated[list[Annotated[int, Field(ge=0, lt=2**60)]], Field(fail_fast=True)]
)
_BIASES: TypeAdapter[list[float]] = TypeAdapter(
    Annotated[
        list[Annotated[float, Field(ge=-1e20, le=1e20, allow_inf_nan=False)]], Field(fail_fast=True)
    ]
)


def token_ids(values: Sequence[object]) -> list[int]:
    """Validate a long list at once. `Integer` would call a Python function for each entry."""
    return _TOKEN_IDS.validate_python(_without_bools(values))


def _without_bools(values: Sequence[object]) -> Sequence[object]:
    if bool in map(type, values):
        raise ValueError("should have numbers, not true or false")
    return values


def _bias_table(value: Any) -> dict[int, Literal[False] | float]:
    check_count(value, MAX_BIASED_TOKENS)
    try:
        if isinstance(value, dict):
            tokens, given = list(value), list(value.values())
        elif {*map(type, value)} <= {list, tuple}:
            tokens, given = [token for token, _ in value], [bias for _, bias in value]
        else:
            raise ValueError
        banned = [b is False or (isinstance(b, str) and b.lower() == "false") for b in given]
        numbers = [0 if is_banned else bias for bias, is_banned in zip(given, banned, strict=True)]
        biases = _BIASES.validate_python(_without_bools(numbers))
        entries = zip(token_ids(tokens), biases, banned, strict=True)
        return {token: False if is_banned else bias for token, bias, is_banned in entries}
    except (TypeError, ValueError):
        raise ValueError('should be {"id": bias} or [[id, bias or false]]') from None


def _texts(value: object, info: ValidationInfo) -> list[str]:
    """Accept a single string as a list, and drop empty strings."""
    # No field takes more texts than a constraint has bytes.
    texts = as_list(check_count(value, limits(info).max_constraint_bytes))
    return _TEXTS.validate_python([text for text in texts if text not in ("", None)])


def _schema(value: Any, info: ValidationInfo) -> Any:
    schema = value
    if isinstance(value, str) and value:
        if len(value) > _INDENTATION_FACTOR * (limit := limits(info).max_constraint_bytes):
            raise ValueError(f"has {len(value)} characters, and the limit is {limit} bytes")
        try:
            schema = json.loads(whole_characters(value.removeprefix("\ufeff")))
        except (ValueError, RecursionError):
            schema = None
    if schema != "" and not isinstance(schema, dict):
        raise ValueError("should be a JSON Schema object")
    return schema


def check_size(value: Any, limit: int) -> None:
    """Refuse a value whose JSON has more than `limit` bytes."""
    try:
        size = len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except ValueError:
        raise ValueError("should hold finite numbers only") from None
    if size > limit:
        raise ValueError(f"has {size} bytes, and the limit is {limit}")


def _bounded(value: Any, info: ValidationInfo) -> Any:
    check_size(value, limits(info).max_constraint_bytes)
    return value


BOUNDED = AfterValidator(_bounded)
"""Limits a value to the size of a constraint."""

Schema = Annotated[
    dict[str, Any] | Literal[""],
    BeforeValidator(_schema, json_schema_input_type=dict[str, Any] | str),
    BOUNDED,
]
Regex = Annotated[str, BOUNDED]
Texts = Annotated[Sequence[str], PlainValidator(_texts, json_schema_input_type=str | list[str])]
LogitBias = Annotated[
    Mapping[int, Literal[False] | float],
    PlainValidator(
        _bias_table, json_schema_input_type=dict[str, float | bool] | list[tuple[int, float | bool]]
    ),
]
