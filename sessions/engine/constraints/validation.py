"""Checking a finished JSON value against a schema, with the grammar that would constrain it."""

import json
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from sessions.engine.constraints.grammar import byte_tokenizer, constraint_grammar, new_matcher
from sessions.params.sampling import DEFAULT_PARAMS


def conforms(value: Any, schema: Mapping[str, Any]) -> bool:
    """Whether decoding under `schema` could have produced `value`, in some order of its keys."""
    grammar = constraint_grammar(DEFAULT_PARAMS.replace(json_schema=schema))
    assert grammar
    try:
        declarations = list(_declared_keys(schema))
        # llguidance merges `properties` with those of an `anyOf` or `allOf`, in either order.
        merged = ([[*chain(*declarations)]], [[*chain(*reversed(declarations))]])
        orders = (_in_declared_order(value, each) for each in (declarations, *merged))
        return any(_accepts(grammar, ordered) for ordered in orders)
    except RecursionError:
        return False


def _accepts(grammar: str, value: Any) -> bool:
    text = json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
    matcher = new_matcher(byte_tokenizer(), grammar, "json_schema")
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def _declared_keys(schema: Any) -> Iterator[list[str]]:
    """The keys of each `properties` in the schema."""
    if isinstance(schema, dict):
        if isinstance(properties := schema.get("properties"), dict):
            yield list(properties)
        schema = list(schema.values())
    if isinstance(schema, list):
        for member in schema:
            yield from _declared_keys(member)


def _in_declared_order(value: Any, declarations: list[list[str]]) -> Any:
    """The grammar takes keys only in the schema's order. Use the declaration that fits best."""
    if isinstance(value, list):
        return [_in_declared_order(item, declarations) for item in value]
    if not isinstance(value, dict):
        return value
    best = max(declarations, key=lambda keys: (len(value.keys() & keys), -len(keys)), default=[])
    keys = dict.fromkeys([*(key for key in best if key in value), *value])
    return {key: _in_declared_order(value[key], declarations) for key in keys}
