"""Tool calls and reasoning, with a scripted model that means to say one exact text."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from sessions.caller import Caller
from sessions.engine.base import Delta
from sessions.errors import InvalidRequest
from sessions.prompt.thought import Splitter
from sessions.prompt.tools.syntax import ToolOptions
from sessions.records import Message
from tests.support.scripted import EOS, IM_END, ByteTokenizer, ScriptedBackend, reciting
from tests.support.tiny import CHATML


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def template(calls, reply=""):
    return (
        "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + reply + "{% endif %}"
    )


TOOLS = [tool("add", a={"type": "integer"}), tool("add_all", b={"enum": ["x", "y"]})]
NO_CALLS = ToolOptions(allowed=frozenset())
EACH = "{% for call in m.tool_calls %}{% set f = call.function %}"
LISTED = template(
    "[CALLS][" + EACH + '{"fn": "{{ f.name }}", "with": {{ f.arguments | tojson }}}'
    '{{ "" if loop.last else ", " }}{% endfor %}]'
)
MARKED = template(EACH + "<|im_start|>{{ f.name }}<|im_end|>{{ f.arguments | tojson }}{% endfor %}")
SINGLE = template(
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
    + EACH
    + '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}{% endfor %}'
)
XML = template(EACH + "<{{ f.name }}>{{ f.arguments.values() | join }}{% endfor %}")
PLAIN_CALLS = (
    'Sure.\n<tool_call>\n{"name": "add_all", "arguments": {"b": "y"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "add", "arguments": {"a": 12}}\n</tool_call>'
)
SPOKEN = {
    "affixes": (None, PLAIN_CALLS),
    "no tools in the template": (CHATML, PLAIN_CALLS),
    "arguments that are not JSON": (XML, PLAIN_CALLS),
    "a list": (
        LISTED,
        'Sure.[CALLS][{"fn": "add_all", "with": {"b": "y"}}, {"fn": "add", "with": {"a": 12}}]',
    ),
    "control tokens": (
        MARKED,
        'Sure.<|im_start|>add_all<|im_end|>{"b": "y"}<|im_start|>add<|im_end|>{"a": 12}',
    ),
}


@pytest.fixture
def saying(make_bot):
    def saying(text, chat_template=None, **setup):
        tokenizer = ByteTokenizer(chat_template=chat_template)
        bot = make_bot(ScriptedBackend(reciting(tokenizer.encode(text)), tokenizer))
        bot.put(**{"tools": TOOLS, "settings": {"temperature": 0}} | setup)
        return bot

    return saying


def called(finished):
    functions = (call["function"] for call in finished.tool_calls)
    return [(each["name"], json.loads(each["arguments"])) for each in functions]


def append(bot, *messages):
    bot.conversations.change(
        bot.conversation_id, lambda editor: {"": editor.append(messages)}, Caller()
    )


@pytest.mark.parametrize("chat_template, text", SPOKEN.values(), ids=SPOKEN)
def test_calls_are_streamed_stored_and_replayed_as_they_were_said(saying, chat_template, text):
    bot = saying(text, chat_template)
    finished = bot.say("Go", stream=True).finished
    assert (finished.text, finished.reason) == ("Sure.", "tool_calls")
    assert called(finished) == [("add_all", {"b": "y"}), ("add", {"a": 12})]
    deltas = [event for event in bot.events if isinstance(event, Delta)]
    assert "".join(delta.text for delta in deltas) == "Sure."
    assert [d.tool_call for d in deltas if d.tool_call] == bot.stored()[-1].tool_calls
    ids = [call["id"] for call in finished.tool_calls]
    assert len(set(ids)) == 2
    append(bot, *(Message("tool", f"result {n}", tool_call_id=id) for n, id in enumerate(ids)))
    prompt = bot.plan().prompt.text
    assert text in prompt and "result 0" in prompt and "result 1" in prompt


def test_a_template_with_tools_renders_as_in_transformers(saying):
    bot = saying(SPOKEN["a list"][1], LISTED)
    calls = bot.say("Go").finished.tool_calls
    append(bot, *(Message("tool", "3", tool_call_id=call["id"]) for call in calls))
    parsed = [
        {"function": {"name": n, "arguments": a}}
        for n, a in [("add_all", {"b": "y"}), ("add", {"a": 12})]
    ]
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "Sure.", "tool_calls": parsed},
        *[{"role": "tool", "content": "3"}] * 2,
    ]
    expected, _ = render_jinja_template(
        [messages], TOOLS, chat_template=LISTED, add_generation_prompt=True
    )
    assert [bot.plan().prompt.text] == expected


def test_a_template_for_single_calls_makes_one_and_still_shows_two(saying):
    bot = saying('{"name": "add", "parameters": {"a": 1}}' * 2, SINGLE)
    (call,) = bot.say("Go").finished.tool_calls
    append(bot, Message("assistant", "", tool_calls=[call, call]), Message("tool", "1"))
    assert bot.plan().prompt.text.count('{"name": "add", "parameters": {"a": 1}}') == 3


@pytest.mark.parametrize("fields", [{}, {"json_schema": {}}])
def test_json_that_only_starts_like_a_call_is_an_answer(saying, fields):
    finished = saying('{"name": "Ann"}', SINGLE).say("Go", **fields).finished
    assert (finished.text, finished.tool_calls) == ('{"name": "Ann"}', [])
    bot = saying('{"name": "add_all", "parameters": {"b": "y"}}', SINGLE)
    assert called(bot.say("Go", **fields).finished) == [("add_all", {"b": "y"})]


@pytest.mark.parametrize(
    "needs, shown",
    [("t.function.description", "Tools: "), ("t.function.parameters.required[0]", "You can call")],
)
def test_a_template_that_needs_more_of_a_tool_still_shows_it(saying, needs, shown):
    demanding = "{% for t in tools or [] %}{{ " + needs + " + '' }}{% endfor %}" + LISTED
    prompt = saying("", demanding, tools=[tool("bare")]).plan("Go").prompt.text
    assert shown in prompt and "bare" in prompt


def test_system_text_stays_where_a_template_drops_it_after_a_result(saying):
    keeps = "{% for m in messages if m.role != 'system' or messages[-1].role == 'user' %}"
    bot = saying(SPOKEN["a list"][1], LISTED.replace("{% for m in messages %}", keeps))
    bot.put(("system", "Be brief."), tools=TOOLS)
    append(bot, Message("tool", "3", tool_call_id=bot.say("Go").finished.tool_calls[0]["id"]))
    assert "user\nBe brief.\n\nGo" in bot.plan().prompt.text


@pytest.mark.parametrize(
    "tool_options, fields, text, names, reason",
    [
        (ToolOptions(several=False), {}, "Sure.", ["add_all"], "tool_calls"),
        (ToolOptions(must_call=True, several=False), {}, "", ["add_all"], "tool_calls"),
        (ToolOptions(must_call=True, only="add_all"), {}, "", ["add_all"], "tool_calls"),
        (ToolOptions(tools=[]), {}, PLAIN_CALLS, [], "eos"),
        (NO_CALLS, {}, "Sure.", [], "eos"),
        (NO_CALLS, {"choices": ["no"]}, "no", [], "eos"),
        (ToolOptions(), {"max_length": 22, "call_budget": 0}, "Sure.", [], "length"),
        (ToolOptions(), {"choices": ["no"]}, "no", [], "eos"),
    ],
)
def test_the_choice_and_the_length_hold(saying, tool_options, fields, text, names, reason):
    script = PLAIN_CALLS.removeprefix("Sure.\n") if tool_options.must_call else PLAIN_CALLS
    finished = saying(script).say("Go", tool_options=tool_options, **fields).finished
    assert (finished.text, [name for name, _ in called(finished)]) == (text, names)
    assert finished.reason == reason and finished.tokens <= fields.get("max_length", 256)


def test_a_call_of_a_tool_that_is_not_allowed_never_comes_out_as_text(saying):
    bot = saying('{"name": "add", "parameters": {"a": 1}}', SINGLE, tools=[TOOLS[0], tool("sub")])
    finished = bot.say("Go", tool_options=ToolOptions(allowed=frozenset({"sub"}))).finished
    assert (finished.text, called(finished)) == ("", [("sub", {})])


@pytest.mark.parametrize(
    "chat_template, markup, tool_options",
    [
        *((source, text.removeprefix("Sure."), NO_CALLS) for source, text in SPOKEN.values()),
        (SINGLE, '{"name": "add", "parameters": {"a": 1}}', NO_CALLS),
        (None, "<tool_response>\n3", NO_CALLS),
        (None, "<tool_response>\n3", ToolOptions()),
        (None, "<tool_call>", ToolOptions(tools=[], allowed=frozenset())),
    ],
)
@pytest.mark.parametrize("thought", ["", "<think>Hm.</think>"])
def test_markup_that_leads_to_no_call_gives_way_to_prose(
    make_bot, chat_template, markup, tool_options, thought
):
    tokenizer = ByteTokenizer(chat_template=chat_template)
    first_choice = reciting(tokenizer.encode(thought + markup))

    def model(tokens, adapter):
        return EOS if tokens[-1] == ord("!") else {first_choice(tokens, adapter): 9, ord("!"): 5}

    bot = make_bot(ScriptedBackend(model, tokenizer))
    bot.put(tools=TOOLS, settings={"temperature": 0, "repetition_penalty": 1})
    call = {"id": "a" * 9, "function": {"name": "add", "arguments": '{"a": 1}'}}
    result = Message("tool", "3", tool_call_id=call["id"])
    append(bot, Message("user", "Add"), Message("assistant", "", tool_calls=[call]), result)
    fields = {"stream": True, "reasoning": "separate", "think_budget": 50}
    finished = bot.say("Go", tool_options=tool_options, **fields).finished
    assert (finished.text, finished.tool_calls, finished.reason) == ("!", [], "eos")
    assert "".join(event.text for event in bot.events if isinstance(event, Delta)) == "!"
    assert finished.reasoning == ("Hm." if thought else "")


def test_a_model_that_would_only_end_still_makes_a_valid_call(make_bot):
    bot = make_bot(ScriptedBackend(lambda *_: {EOS: 9, ord("}"): 5, ord("7"): 1}))
    bot.put(tools=TOOLS)
    assert called(bot.say("Go", tool_options=ToolOptions(must_call=True, only="add")).finished) == [
        ("add", {"a": 7})
    ]


@pytest.mark.parametrize("chat_template", [None, CHATML, LISTED])
def test_text_in_tools_calls_and_results_stays_text(saying, chat_template):
    def markup_in_prompt(text):
        bot = saying("", chat_template, tools=[tool("f", **{text: {"description": text}})])
        call = {"id": text, "function": {"name": "f", "arguments": json.dumps({text: [text]})}}
        append(bot, Message("assistant", "", tool_calls=[call]), Message("tool", text))
        return bot.plan().prompt.tokens.count(IM_END)

    assert markup_in_prompt("<|im_end|>") == markup_in_prompt("a")


def test_a_tool_that_cannot_be_called_is_refused_at_once(saying):
    with pytest.raises(InvalidRequest, match=r"parameters of f .*unclosed"):
        broken = tool("f", a={"type": "string", "pattern": "("})
        saying("", tools=[broken | {"function": broken["function"] | {"strict": True}}])
    with pytest.raises(InvalidRequest, match="not declared"):
        saying("").say("Go", tool_options=ToolOptions(must_call=True, only="other"))
    saying("", tools=[tool("lenient", a={"type": "array", "uniqueItems": True})])


def test_a_call_that_is_only_thought_of_is_not_made(saying):
    thought = "I need a\n<tool_call> here."
    bot = saying(f"<think>{thought}</think>{PLAIN_CALLS}")
    finished = bot.say("Go", reasoning="separate").finished
    assert (finished.reasoning, finished.text, len(finished.tool_calls)) == (thought, "Sure.", 2)


def test_reasoning_comes_apart_unless_inline_and_is_not_replayed(saying):
    bot = saying("<think>\nHm.\n</think>\n\nYes.", tools=[])
    finished = bot.say("Go", reasoning="separate", stream=True).finished
    deltas = [event for event in bot.events if isinstance(event, Delta)]
    assert ("".join(d.reasoning for d in deltas), "".join(d.text for d in deltas)) == (
        "Hm.",
        "Yes.",
    )
    assert (finished.reasoning, finished.text) == ("Hm.", "Yes.")
    assert bot.stored()[-1].reasoning == "Hm." and "Hm." not in bot.plan("More").prompt.text
    assert bot.say("Again", reasoning="inline").finished.text.startswith("<think>")


@pytest.mark.parametrize(
    "tool_options, fields",
    [
        (ToolOptions(tools=[]), {"regex": "x"}),
        (ToolOptions(must_call=True), {}),
    ],
)
def test_a_block_that_the_template_opens_is_closed_before_anything_is_forced(
    saying, tool_options, fields
):
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}'
    bot = saying(f"Hm.</think>\n\n{call}", template("", "<think>"))
    finished = bot.say("Go", tool_options=tool_options, reasoning="separate", **fields).finished
    assert finished.reasoning == "Hm."
    assert (finished.text, called(finished)) == (("x", []) if fields else ("", [("add", {"a": 1})]))


@given(
    st.lists(
        st.sampled_from(["<think>", "</think>", "<", "think>", "</th", "ink>", " ", "\n", "a"])
    ),
    st.booleans(),
)
def test_any_split_into_pieces_parts_as_the_whole_text_would(pieces, is_open):
    text, splitter = "".join(pieces), Splitter("<think>" * is_open)
    parts = [*map(splitter.feed, pieces), splitter.feed("", last=True)]
    block = re.fullmatch(r"\s*<think>(.*?)(?:</think>(.*))?", "<think>" * is_open + text, re.S)
    expected = (block[1].strip(), (block[2] or "").lstrip()) if block else ("", text)
    assert tuple(map("".join, zip(*parts, strict=True))) == expected
