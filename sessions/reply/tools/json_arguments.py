"""Generating a call's arguments as JSON, with the keys in the order that the model chooses.

A schema's grammar takes the keys only in the schema's order. A model that begins with another key
would put its value under the wrong key, or skip one. So the first attempt has a looser schema.
"""

import json
import re
from typing import Any

from sessions.engine.constraints.grammar import compiled
from sessions.engine.constraints.validation import conforms
from sessions.errors import InvalidRequest
from sessions.prompt.tools.syntax import leniently, parse_json
from sessions.records import Json
from sessions.reply.stages import Stages, StageWriter

_SCHEMA_MAPS = ("properties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf")
_ABOUT_KEYS = {"patternProperties", "minProperties", "maxProperties", "$ref", "allOf", "oneOf"}
_REGEX_SYNTAX = re.compile(r"[\\.+*?()|\[\]{}^$]")


def generate_json(writer: StageWriter, schema: Json) -> Stages[str]:
    """JSON text that conforms to `schema`. It is not yet written."""
    if loose := _usable(_in_any_order(schema), schema):
        text = yield from _generate(writer, loose)
        attempt = parse_json(text)
        if rewritten := valid_json(attempt, schema):
            # The model's own text keeps every digit of a long number, but may have a key twice.
            return text if text.count('": ') == rewritten.count('": ') else rewritten
        # A required key is missing. Demand it after the keys that the model began with.
        properties = schema.get("properties")
        if isinstance(properties, dict) and isinstance(attempt, dict):
            begun = {key: properties[key] for key in attempt if key in properties}
            schema = {**schema, "properties": begun | properties}
    return (yield from _generate(writer, schema))


def valid_json(arguments: Any, schema: Json) -> str | None:
    """The arguments as JSON text, if they conform to `schema`."""
    if not (isinstance(arguments, dict) and conforms(arguments, schema)):
        return None
    return json.dumps(arguments, ensure_ascii=False)


def _generate(writer: StageWriter, schema: Json) -> Stages[str]:
    """A model ends `"rum"}}` with one token. Denied that token, it would write `"rum."}`."""
    text = yield from writer.generate_constrained(json_schema=schema, may_overrun=True)
    try:
        return text[: json.JSONDecoder().raw_decode(text)[1]]
    except (ValueError, RecursionError):  # Too deep or too long a number for Python's parser.
        return text


def _usable(loose: Json, schema: Json) -> Json | None:
    """None if the order of keys is no question, or if the looser schema does not compile."""
    if loose == schema:
        return None
    try:
        compiled("json_schema", leniently(loose))
    except InvalidRequest:
        return None
    return leniently(loose)


def _in_any_order(schema: Any) -> Any:
    """Each property becomes a pattern that matches only its key. So none is required."""
    if isinstance(schema, list):
        return [*map(_in_any_order, schema)]
    if not isinstance(schema, dict):
        return schema
    loose = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            loose[keyword] = {key: _in_any_order(each) for key, each in value.items()}
        elif keyword in _SUBSCHEMAS:
            loose[keyword] = _in_any_order(value)
    properties = loose.get("properties")
    if not (isinstance(properties, dict) and len(properties) > 1 and _ABOUT_KEYS.isdisjoint(loose)):
        return loose
    del loose["properties"]
    loose.pop("required", None)
    loose["patternProperties"] = {_only(key): each for key, each in properties.items()}
    if loose.get("additionalProperties") is False:  # Or a small model repeats keys without end.
        loose["maxProperties"] = len(properties)
    return loose


def _only(key: str) -> str:
    """`re.escape` would also escape characters that llguidance takes only as they are."""
    return "^{}$".format(_REGEX_SYNTAX.sub(r"\\\g<0>", key))
