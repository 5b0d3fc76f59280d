import itertools
import json
import re
import unicodedata
from types import SimpleNamespace

import jsonschema_rs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sessions.config.settings import Settings
from sessions.engine.constraints.grammar import stop_grammars
from sessions.engine.stops import StopGate, StopPattern
from sessions.errors import InvalidRequest
from sessions.hashing import digest
from sessions.params.sampling import SamplingFields, SamplingParams
from tests.support.engine import cold, result, submit, together
from tests.support.scripted import EOS, IM_END, ByteTokenizer, ScriptedBackend, reciting

WORDS = ByteTokenizer(['{"', '": ', "true", "http", "://", ":x"])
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
    engine = start(backend, speculative_decoding=draft)
    for seed in range(8):
        fields = {"temperature": 1, "seed": seed, "max_length": 200}
        requests = [lambda f=fields | {k: v}: submit(engine, **f) for k, (v, _) in CASES.items()]
        for stream, (_, is_valid) in zip(together(backend, *requests), CASES.values(), strict=True):
            end = result(stream)
            assert end.reason == "eos" and is_valid(end.text), end.text


def test_forced_text_is_drafted_and_changes_nothing(start, cheap_drafts):
    plain, drafted = (
        result(
            submit(
                start(ScriptedBackend(noise, WORDS), speculative_decoding=on),
                json_schema=SCHEMA,
                max_length=0,
            )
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
        ("grammar", r'root ::= "\UFFFFFFFF"', "no character"),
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
def test_a_bad_constraint_is_refused_before_any_step(start, field, value, cause):
    backend = ScriptedBackend()
    engine = start(backend)
    with pytest.raises(InvalidRequest, match=re.escape(cause)) as refused:
        submit(engine, **{field: value})
    assert refused.value.details == {"field": field} and not backend.steps


@pytest.mark.parametrize("fields", [{"regex": "[a-z]+"}, {"stop_regex": ["!"]}])
def test_a_constraint_that_is_a_little_slow_at_every_token_fails_alone(start, monkeypatch, fields):
    clock = SimpleNamespace(thread_time=itertools.count(step=0.1).__next__)
    monkeypatch.setattr("sessions.engine.constraints.grammar.time", clock)
    engine = start(ScriptedBackend())
    with pytest.raises(InvalidRequest, match="too long to follow"):
        result(submit(engine, **fields))
    assert result(submit(engine, max_length=3, **fields)).reason == "length"


@pytest.mark.parametrize("fields, text", [({}, "//"), ({"regex": "x!"}, "x!")])
def test_healing_chooses_the_last_token_again(start, fields, text):
    http, slashes, x = (WORDS.ids[word] for word in (b"http", b"://", b":x"))

    def model(tokens, adapter):
        return {ord("z"): 9, slashes: 5, x: 4} if tokens == [http] else EOS

    engine = start(ScriptedBackend(model, WORDS))
    assert result(submit(engine, [http, ord(":")], token_healing=True, **fields)).text == text


@pytest.mark.parametrize("prompt", [[ord("a")], [ord("a"), IM_END], list("a猫".encode())])
def test_healing_leaves_a_lone_token_a_special_token_and_part_of_a_character(start, prompt):
    engine = start(ScriptedBackend())
    healed, plain = (result(submit(engine, prompt, token_healing=on)) for on in (True, False))
    assert healed.text == plain.text


@given(
    st.lists(st.text("ab\n猫", max_size=4), max_size=10),
    st.sampled_from([["a+b"], ["b\n\n", "猫[ab]{2}"], ["(?i)A.*\n"], ["(a|aa)+猫"]]),
    st.lists(st.text("ab\n猫", min_size=2, max_size=4), max_size=2),
)
def test_a_pattern_stops_where_pythons_own_would_first_match(pieces, patterns, strings):
    gate = StopGate(strings, StopPattern(*stop_grammars(SamplingParams(stop_regex=patterns))))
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
    gate = StopGate([], StopPattern(*stop_grammars(SamplingParams(stop_regex=["(a+)+b"]))))
    assert "".join(gate.feed("a" * 100) for _ in range(30)) == "a" * (3000 - 1024)
    assert gate.feed("b") == "" and gate.stopped_at.endswith("ab")


class Normalising(ByteTokenizer):
    """Changes text as it tokenises, as those of SentencePiece and Qwen do."""

    def _tokenize(self, text, place):
        return super()._tokenize(unicodedata.normalize("NFC", text).replace("▁", " "), place)


@pytest.mark.parametrize("draft", [False, True])
@pytest.mark.parametrize("text", ["a▁b c", "cafe\u0301 noir"])
def test_forced_text_that_the_tokenizer_would_change_comes_as_it_is(start, text, draft):
    engine = start(ScriptedBackend(tokenizer=Normalising()), speculative_decoding=draft)
    assert result(submit(engine, choices=[text])).text == text


def test_no_token_stands_in_for_an_end_that_the_model_lacks(start):
    tokenizer = ByteTokenizer()
    tokenizer.end_tokens = frozenset()
    engine = start(ScriptedBackend(lambda *_: {0: 9}, tokenizer))
    assert result(submit(engine, regex="a+", max_length=3)).text == "aaa"
    end = result(submit(engine, choices=["a\0b"]))
    assert (end.text, end.reason) == ("a\0b", "eos")


def test_rows_without_a_token_are_never_chosen(start):
    tokenizer = ByteTokenizer(["padding"])
    tokenizer.pieces[-1] = b""
    engine = start(ScriptedBackend(lambda *_: len(tokenizer) - 1, tokenizer))
    assert result(submit(engine, regex="[ab]{2}", repetition_penalty=1)).ids == [97, 97]


@pytest.mark.parametrize("last", ["\x7f", "\\", '"', "\n"])
def test_any_character_can_be_healed_under_a_constraint(start, last):
    engine = start(ScriptedBackend())
    assert result(submit(engine, f"a{last}".encode(), token_healing=True, regex="b")).text == "b"


def test_healing_leaves_an_end_token_that_is_plain_text(start):
    tokenizer = ByteTokenizer()
    tokenizer.end_tokens = frozenset(b"!")
    engine = start(ScriptedBackend(tokenizer=tokenizer))
    assert result(submit(engine, b"a!", token_healing=True)).text == cold(b"a!")


def test_a_schema_given_as_text_is_parsed_like_a_request_body():
    given = SamplingFields.parse({"json_schema": '\ufeff{"const": "\\ud800"}'}, Settings()).given()
    assert given == {"json_schema": {"const": "\ufffd"}}
