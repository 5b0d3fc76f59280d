"""Histories with tool calls, as clients send them, on every real chat template.

Each case starts as a flawless history, which transformers renders. We get a damaged copy of it.
"""

import json
import random
import re
from datetime import date
from itertools import count, pairwise

import pytest

from sessions.prompt.jinja_template import JinjaTemplate
from sessions.prompt.template_messages import REPLY_TO_RESULT
from sessions.prompt.tools.history import MISSING_RESULT
from sessions.prompt.tools.syntax import new_call
from sessions.records import Message
from sessions.tokenizer import ESCAPE_MARK
from tests.support.templates import TemplateTokenizer
from tests.support.tools import call_turn, reference_prompt, tool

CASES = 12
TOOLS = [
    tool("find", city={"type": "string", "description": "A <name> or [code]"}),
    tool("count", n={"type": "integer"}),
]
MARK = re.compile(r"#\d+#")
"""Each text in a history is one such mark."""
ID = re.compile(r"(call_)?[0-9a-f]{9}\b")


@pytest.fixture(scope="module")
def templates(chat_templates):
    """Each usable template's name, source and `JinjaTemplate`."""
    loaded = []
    for name, source in chat_templates.items():
        try:
            loaded.append((name, source, JinjaTemplate(source, TemplateTokenizer(source))))
        except ValueError:
            continue
    return loaded


def render(template, messages, tools=TOOLS):
    return template.render(messages, date.today().isoformat(), tools).replace(ESCAPE_MARK, "")


def history(seed):
    """Flawless turns for transformers, and the same conversation as a careless client sends it."""
    rng = random.Random(seed)
    marks = (f"#{n}#" for n in count())
    turns, messages, late = [], [], []

    def say(role):
        turns.append({"role": role, "content": next(marks)})
        messages.extend([Message(**turns[-1]), *late])
        late.clear()

    def arguments():
        mark = next(marks)
        good = {"city": mark, "tags": ["a <b>", 2]}
        cut = f'{{"city": {mark}'
        return rng.choice(
            [(good, json.dumps(good))] * 3
            + [({}, ""), ({}, "null"), ({"arguments": cut}, cut)]
            + [({"arguments": [mark]}, json.dumps([mark]))]
        )

    def call_tools():
        parsed, texts = zip(*(arguments() for _ in range(rng.randint(1, 3))), strict=True)
        ids = [f"{rng.getrandbits(36):09x}" for _ in parsed]
        prefix = rng.choice(["", "call_"])
        turns.append(call_turn([("find", each) for each in parsed], ids))
        calls = [new_call("find", text, prefix + id) for text, id in zip(texts, ids, strict=True)]
        messages.append(Message("assistant", "", tool_calls=calls))
        fault = rng.choice(["none", "shuffled", "late", "missing", "no ids"])
        results = []
        for id in ids:
            is_missing = fault == "missing" and rng.random() < 0.6
            text = MISSING_RESULT if is_missing else next(marks)
            turns.append({"role": "tool", "content": text, "tool_call_id": id, "name": "find"})
            if not is_missing:
                sent_id = None if fault == "no ids" else prefix + id
                results.append(Message("tool", text, tool_call_id=sent_id))
        if fault == "shuffled":
            rng.shuffle(results)
        (late if fault == "late" else messages).extend(results)

    for _ in range(rng.randint(1, 2)):
        say("user")
        for _ in range(rng.randint(1, 2)):
            call_tools()
        if is_answered := rng.random() < 0.5:
            say("assistant")
    if is_answered or rng.random() < 0.5:
        say("user")
    return turns, messages + late


def one_call_at_a_time(turns):
    results = {turn["tool_call_id"]: turn for turn in turns if turn["role"] == "tool"}
    split = []
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            split += [turn | {"tool_calls": [call]}, results[call["id"]]]
        if turn["role"] != "tool" and "tool_calls" not in turn:
            split.append(turn)
    return split


def with_replies_to_results(turns):
    replied = turns[:1]
    for before, turn in pairwise(turns):
        if (before["role"], turn["role"]) == ("tool", "user"):
            replied.append({"role": "assistant", "content": REPLY_TO_RESULT})
        replied.append(turn)
    return replied


def with_calls_as_text(turns, syntax):
    """For a template that leaves `tool_calls` out, or garbles them."""
    written = []
    for turn in turns:
        calls = [
            new_call(each["function"]["name"], json.dumps(each["function"]["arguments"]))
            for each in turn.get("tool_calls", ())
        ]
        if turn["role"] == "tool":
            turn = turn | {"content": turn["content"].join(syntax.around_result)}
        written.append({"role": "assistant", "content": syntax.write(calls)} if calls else turn)
    return written


def reference(source, turns, tools):
    """What transformers renders for the least changed turns of which it loses nothing."""
    marks = set(MARK.findall(json.dumps(turns)))
    calls = sum(len(turn.get("tool_calls", ())) for turn in turns)
    for shaped in (turns, one_call_at_a_time(turns), with_replies_to_results(turns)):
        try:
            text = reference_prompt(source, shaped, tools)
        except Exception:
            continue
        if set(MARK.findall(text)) == marks and text.partition("#0#")[2].count("find") >= calls:
            return text
    raise AssertionError("transformers cannot render this history")


def test_a_damaged_history_renders_as_transformers_renders_the_flawless_one(templates):
    compared = 0
    for name, source, template in templates:
        if not (support := template._tool_support):
            continue
        for seed in range(compared, compared + CASES):
            turns, messages = history(seed)
            if not template.syntax.between:
                turns = one_call_at_a_time(turns)
            if not support.renders_calls:
                turns = with_calls_as_text(turns, support.syntax)
            ours = render(template, messages)
            theirs = reference(source, turns, TOOLS if support.renders_tools else None)
            if not support.renders_tools:  # We have put them into the system text.
                ours, theirs = ours.partition("#0#")[2], theirs.partition("#0#")[2]
            theirs = theirs.replace(ESCAPE_MARK, "")
            assert ID.sub("ID", ours) == ID.sub("ID", theirs), (name, seed)
        compared += CASES
    assert compared >= 66 * CASES


def test_a_history_without_tools_renders_as_in_transformers(templates):
    turns = [
        {"role": role, "content": f"#{n}#"} for n, role in enumerate(["user", "assistant"] * 3)
    ]
    for name, source, template in templates:
        ours = render(template, [Message(**turn) for turn in turns[:-1]], ())
        try:
            theirs = reference_prompt(source, turns[:-1], None)
        except TypeError:  # The Hermes and Command R+ templates loop over None.
            theirs = reference_prompt(source, turns[:-1], [])
        assert ours == theirs, name


def jumble(seed, text):
    """Messages in any order, with results for no call and ids that repeat."""
    rng = random.Random(seed)
    marks = (f"#{n}#{text}" for n in count())
    messages = []
    for role in rng.choices(["system", "user", "assistant", "calls", "calls", "tool", "tool"], k=7):
        if role == "calls":
            ids = rng.choices(["a", "call_b", "functions.find:0"], k=rng.randint(1, 2))
            calls = [new_call("find", json.dumps({"city": next(marks)}), id) for id in ids]
            messages.append(Message("assistant", rng.choice(["", "Wait."]), tool_calls=calls))
        else:
            id = rng.choice(["a", "call_b", "other", None]) if role == "tool" else None
            messages.append(Message(role, next(marks), tool_call_id=id))
    return [*messages, Message(rng.choice(["user", "tool"]), next(marks))]


def test_no_order_of_messages_loses_text_or_the_native_form(templates):
    for number, (name, _, template) in enumerate(templates):
        trigger = template.syntax.triggers(["find"]).popitem()[0]
        for seed in range(number * CASES, (number + 1) * CASES):
            messages = jumble(seed, "")
            text = render(template, messages, TOOLS if seed % 4 else ())
            assert set(MARK.findall(text)) == set(MARK.findall(str(messages))), (name, seed)
            assert "probe" not in text and r"\ud8" not in text and text.encode(), (name, seed)
            if any(message.tool_calls for message in messages):
                assert trigger in text, (name, seed)


def test_text_in_tools_calls_and_results_never_becomes_a_special_token(templates):
    for number, (name, source, template) in enumerate(templates):
        tokenizer = TemplateTokenizer(source)
        counts = []
        for text in ("plain", tokenizer.decode(sorted(tokenizer.control))):
            tools = [tool("find", city={"type": "string", "description": text})]
            prompt = template.render(jumble(number, text), "2026-01-01", tools)
            counts.append(sum(token in tokenizer.control for token in tokenizer.encode(prompt)))
        assert counts[0] == counts[1], name


AWKWARD_SCHEMAS = [
    {},
    {"type": "object"},
    {"properties": {"a": {}, "b": True, "c": {"type": ["string", "null"]}, "d": {"type": "array"}}},
    {"properties": {"a": {"anyOf": [{"$ref": "#/$defs/a"}, {"enum": [1]}]}}, "$defs": {"a": {}}},
]


def test_every_template_shows_a_tool_with_any_schema(templates):
    for name, _, template in templates:
        for schema in AWKWARD_SCHEMAS:
            function = {"name": "lookup"} | ({"parameters": schema} if schema else {})
            tools = [{"type": "function", "function": function}]
            assert "lookup" in render(template, [Message("user", "Hi")], tools), (name, schema)


def test_gemma_4_goes_on_with_its_turn_after_a_call_that_had_text(templates):
    template = next(each for name, _, each in templates if name == "google-gemma-4-31B-it")
    reply = Message("assistant", "Wait.", tool_calls=[new_call("find", "{}", "a")])
    text = render(template, [Message("user", "Hi"), reply, Message("tool", "Oslo")])
    assert text.endswith("<tool_response|>") and text.index("Wait.") < text.index("<|tool_call>")
