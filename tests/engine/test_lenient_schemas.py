"""Schemas that are not strict, and checking a finished value against a schema."""

import jsonschema_rs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sessions.engine.constraints.grammar import constraint_grammar
from sessions.engine.constraints.validation import conforms
from sessions.errors import InvalidRequest
from sessions.params.sampling import DEFAULT_PARAMS
from sessions.prompt.tools.syntax import ToolOptions, leniently
from sessions.upstream.base import constraint_of

ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9\-]+\.)+[A-Za-z]{2,}$"
STRING = {"type": "string"}
CODE = STRING | {"pattern": "^[A-Z]{3}$"}
UNENFORCEABLE = {
    "look-ahead": (STRING | {"pattern": ZOD_EMAIL}, "a@b.no"),
    "backreference": (STRING | {"pattern": r"^(a)\1$"}, "aa"),
    "word boundary": (STRING | {"pattern": r"\bx"}, "x"),
    "nested": ({"items": {"anyOf": [STRING | {"pattern": "(?<=a)b"}]}}, ["ab"]),
    "keys": ({"patternProperties": {"^(?!a)": STRING}, "additionalProperties": False}, {"b": ""}),
    "overlapping keys": ({"patternProperties": {"a": STRING, "b": STRING}}, {"ab": ""}),
    "huge bound": ({"type": "number", "maximum": 1e308}, 1.5),
    "64-bit bound": ({"type": "integer", "maximum": 2**64}, 1),
    "unknown type": ({"type": "any"}, 1),
    "dangling reference": ({"$ref": "#/$defs/missing"}, 1),
    "other document": ({"$ref": "other.json"}, 1),
    "enum of another type": ({"enum": ["a", "b"], "type": "array"}, ["a"]),
    "empty range": ({"type": "integer", "minimum": 5, "maximum": 1}, 6),
    "at least one key": ({"properties": {"a": STRING}, "minProperties": 1}, {"a": ""}),
    "OpenAPI reference": ({"$ref": "#/components/schemas/email"}, "a@b.no"),
}


def test_only_the_keywords_that_cannot_be_enforced_are_skipped():
    properties = {key: schema for key, (schema, _) in UNENFORCEABLE.items()}
    properties["pattern"] = {"$ref": "#/$defs/code"}
    components = {"schemas": {"email": STRING | {"pattern": ZOD_EMAIL}}}
    schema = leniently(
        {"properties": properties, "$defs": {"code": CODE}, "components": components}
    )
    value = {key: value for key, (_, value) in UNENFORCEABLE.items()}
    assert conforms(value | {"pattern": "OSL"}, schema)
    assert not conforms({"pattern": "Oslo"}, schema)
    assert not conforms({"look-ahead": 1}, schema)

    sent_upstream = constraint_of(DEFAULT_PARAMS.replace(json_schema=schema))
    assert list(sent_upstream["properties"]) == list(properties)
    assert (sent_upstream["properties"]["look-ahead"], sent_upstream["$defs"]["code"]) == (
        STRING,
        CODE,
    )


def test_min_properties_never_forces_a_key_to_be_invented():
    schema, value = UNENFORCEABLE["at least one key"]
    assert conforms(value, leniently(schema))
    assert not conforms({}, leniently({"type": "object", "minProperties": 1}))


def test_a_strict_schema_is_still_refused():
    with pytest.raises(InvalidRequest, match="look-around"):
        constraint_grammar(DEFAULT_PARAMS.replace(json_schema=UNENFORCEABLE["look-ahead"][0]))


def test_keywords_that_fail_only_together_are_skipped_too():
    both = {"allOf": [{"patternProperties": {key: STRING}} for key in "ab"]}
    schema = leniently({"properties": {"a": both, "n": {"type": "integer", "maximum": 3}}})
    assert conforms({"a": {"ab": ""}, "n": 3}, schema) and not conforms({"n": 4}, schema)


NEEDS_A = {"properties": {"a": STRING}, "required": ["a"]}


@pytest.mark.parametrize(
    "keywords",
    [
        {"anyOf": [NEEDS_A]},
        {"allOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": NEEDS_A}},
        {"if": {"required": ["kind"]}, "then": NEEDS_A},
        {"minProperties": 2, "required": ["kind"]},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_tool_takes_an_unlisted_argument_only_if_its_schema_asks_for_one(keywords):
    def takes_it(parameters):
        options = ToolOptions(tools=[{"function": {"name": "f", "parameters": parameters}}])
        return conforms({"kind": "", "a": ""}, options.schemas()["f"])

    listed = {"type": "object", "properties": {"kind": STRING}}
    assert takes_it(listed | keywords) and not takes_it(listed)


def test_a_long_string_is_checked():
    assert conforms({"a": 'né\n"\x7f\0' * 20_000}, {"properties": {"a": STRING}})


INNER = {"type": "object", "properties": {"c": STRING, "b": {"type": "integer", "minimum": 0}}}
OUTER = {"type": "object", "properties": {"b": INNER, "a": {"maxLength": 1}}, "required": ["a"]}
SCALARS = st.none() | st.booleans() | st.integers(-2, 2) | st.text('aé\n"', max_size=2)
LEAVES = st.dictionaries(st.sampled_from("bcd"), SCALARS)


@given(st.dictionaries(st.sampled_from("ad"), SCALARS), LEAVES, st.booleans())
def test_a_value_conforms_as_a_validator_says_in_any_order_of_keys(outer, inner, inner_is_first):
    value = {"b": inner} | outer if inner_is_first else outer | {"b": inner}
    assert conforms(value, OUTER) == jsonschema_rs.is_valid(OUTER, value)
