import json
import re

import jsonschema_rs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sessions.backends.base import digest
from sessions.engine.generator import Generation
from sessions.engine.grammars import stop_grammars
from sessions.engine.stops import StopGate, StopPattern
from sessions.errors import InvalidRequest
from tests.support.jobs import result, submit, together
from tests.support.scripted import EOS, IM_END, ByteVocabulary, ScriptedBackend, reciting

WORDS = ByteVocabulary(['{"', '": ', "true", "http", "://", ":x"])
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["a", "猫", None]}, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}
CASES = {
    "json_schema": (SCHEMA, lambda text: jsonschema_rs.is_valid(SCHEMA, json.loads(text))),
    "regex": (r"[a-c]{2}-\d{1,3}", re.compile(r"[a-c]{2}-\d{1,3}").fullmatch),
    "choices": (["yes", 'a "b"\\', "yes, 🙂\x7f"], {"yes", 'a "b"\\', "yes, 🙂\x7f"}.__contains__),
    "grammar": (
        '\ufeffroot ::= "(" x ")"\r\nx ::= [\\u00e0-\\u00e5] | "\\u732b\\\\u0041"\r\n',
        re.compile(r"\(([à-å]|猫\\u0041)\)").fullmatch,
    ),
}


def noise(tokens, adapter):
    scores = np.random.default_rng(int(digest(tokens), 16)).normal(size=len(WORDS))
    return dict(enumerate(scores)) | {IM_END: 9, ord("\n"): 5}


@pytest.mark.parametrize("draft", [False, True])
def test_noise_in_one_batch_obeys_each_constraint(start, draft):
    backend = ScriptedBackend(noise, WORDS, slots=8)
    engine = start(backend, draft=draft)
    for seed in range(8):
        fields = {"temperature": 1, "seed": seed, "max_length": 200}
        jobs = [lambda f=fields | {k: v}: submit(engine, **f) for k, (v, _) in CASES.items()]
        for stream, (_, is_valid) in zip(together(backend, *jobs), CASES.values(), strict=True):
            end = result(stream)
            assert end.reason == "eos" and is_valid(end.text), end.text


def test_forced_text_is_drafted_and_changes_nothing(start):
    plain, drafted = (
        result(
            submit(start(ScriptedBackend(noise, WORDS), draft=on), json_schema=SCHEMA, max_length=0)
        )
        for on in (False, True)
    )
    assert plain.ids == drafted.ids and drafted.accepted > 10


def test_json_ends_at_its_brace_though_the_model_prefers_line_breaks(start):
    engine = start(ScriptedBackend(reciting(b'{"a": 1}' + b"\n" * 50)))
    assert result(submit(engine, json_schema={})).text == '{"a": 1}'


def test_a_lark_grammar_can_name_a_control_token(start):
    engine = start(ScriptedBackend(noise, WORDS))
    assert result(submit(engine, grammar='start: "a" <|im_end|> "b"')).ids == [97, IM_END, 98]


@pytest.mark.parametrize(
    "field, value, cause",
    [
        ("json_schema", {"type": "string", "pattern": "^(a$"}, "unclosed group"),
        ("json_schema", {"$ref": "http://localhost/x"}, "localhost/x"),
        ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json_schema", {"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ("regex", "a(?=b)", "look-ahead"),
        ("grammar", "root ::= missing", "missing"),
        ("grammar", "start: <|nothing|>", "nothing"),
        ("stop_regex", ["a*"], "empty text"),
        ("stop_regex", ["["], "unclosed"),
        pytest.param("regex", "a?b?" * 15000, "too large", id="hang"),
        pytest.param(
            "grammar",
            "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(5000)) + 'r5000: "b"',
            "too large",
            id="crash",
        ),
    ],
)
def test_a_bad_one_is_refused_before_any_step(start, field, value, cause):
    backend = ScriptedBackend()
    engine = start(backend)
    with pytest.raises(InvalidRequest, match=re.escape(cause)) as refused:
        submit(engine, **{field: value})
    assert refused.value.details == {"field": field} and not backend.steps


def test_one_that_is_slow_to_follow_fails_alone(start, monkeypatch):
    monkeypatch.setattr("sessions.engine.constraints._SLOWEST_SECONDS", -1)
    engine = start(ScriptedBackend())
    with pytest.raises(InvalidRequest, match="too long to follow"):
        result(submit(engine, regex="a+"))
    assert result(submit(engine)).reason == "length"


@pytest.mark.parametrize("fields, text", [({}, "//"), ({"regex": "x!"}, "x!")])
def test_healing_chooses_the_last_token_again(start, fields, text):
    http, slashes, x = (WORDS.ids[word] for word in (b"http", b"://", b":x"))

    def model(tokens, adapter):
        return {ord("z"): 9, slashes: 5, x: 4} if tokens == [http] else EOS

    engine = start(ScriptedBackend(model, WORDS))
    assert result(submit(engine, [http, ord(":")], token_healing=True, **fields)).text == text


@pytest.mark.parametrize("prompt", [[ord("a")], [ord("a"), IM_END], list("a猫".encode())])
def test_healing_leaves_a_lone_token_markup_and_part_of_a_character(start, prompt):
    engine = start(ScriptedBackend())
    healed, plain = (result(submit(engine, prompt, token_healing=on)) for on in (True, False))
    assert healed.text == plain.text


@given(
    st.lists(st.text("ab\n猫", max_size=4), max_size=10),
    st.sampled_from([["a+b"], ["b\n\n", "猫[ab]{2}"], ["(?i)A.*\n"], ["(a|aa)+猫"]]),
    st.lists(st.text("ab\n猫", min_size=2, max_size=4), max_size=2),
)
def test_a_pattern_stops_where_pythons_own_would_first_match(pieces, patterns, strings):
    gate = StopGate(strings, StopPattern(*stop_grammars(Generation(stop_regex=patterns))))
    released, text = "", "".join(pieces)
    for piece in pieces:
        released += gate.feed(piece)
        if gate.stopped_at:
            break
    every = [*patterns, *map(re.escape, strings)]
    spans = ((a, b) for b in range(len(text) + 1) for a in range(b))
    hits = (
        (text[:a], text[a:b]) for a, b in spans if any(re.fullmatch(p, text[a:b]) for p in every)
    )
    assert (released + gate.held, gate.stopped_at) == next(hits, (text, None))


def test_a_pattern_that_would_backtrack_for_ever_holds_back_a_bounded_part():
    gate = StopGate([], StopPattern(*stop_grammars(Generation(stop_regex=["(a+)+b"]))))
    assert "".join(gate.feed("a" * 100) for _ in range(30)) == "a" * (3000 - 1024)
    assert gate.feed("b") == "" and gate.stopped_at.endswith("ab")
