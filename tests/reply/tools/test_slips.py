"""Calls without markup, in the thought, in the model's own order, or beyond `max_length`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sessions.engine.base import Delta
from sessions.prompt.tools.syntax import ToolOptions
from sessions.records import Message
from sessions.reply.tools.stray_calls import calls_in_answer, may_be_call
from tests.support.erasure import KINDS, prefilled
from tests.support.memory import append, rest
from tests.support.scripted import EOS, ByteTokenizer, ScriptedBackend
from tests.support.tiny import CHATML
from tests.support.tools import called, tool

INTEGER = {"type": "integer"}
SPAN = {"type": "object", "properties": {"to": INTEGER, "fro": INTEGER}, "required": ["to", "fro"]}
TOOLS = [
    tool("roll_dice", sides=INTEGER),
    tool("read", optional=["span"], end_line=INTEGER, start_line=INTEGER, span=SPAN),
    tool("stock", item={"type": "string"}),
]
BARE = '{"name": "roll_dice", "arguments": {"sides": 20}}'
ROLL = [("roll_dice", {"sides": 20})]


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


@pytest.fixture
def saying(make_bot, quick_idle):
    """The model follows the first script that fits what it has said. Its second choice is a dot."""

    def saying(*scripts, words=(), kind="full", history=(), **settings):
        tokenizer = ByteTokenizer(words, chat_template=CHATML)

        def model(tokens, adapter):
            said = tokenizer.decode(tokens).rpartition("assistant\n")[2]
            rests = [
                each[len(said) :] for each in scripts if each.startswith(said) and each != said
            ]
            firsts = [tokenizer.encode(rest)[0] for rest in rests] or [EOS]
            return {ord("."): 0} | {token: 99 - n * 30 for n, token in [*enumerate(firsts)][::-1]}

        bot = make_bot(ScriptedBackend(model, tokenizer, **KINDS[kind]), **settings)
        bot.put(*history, tools=TOOLS, settings={"temperature": 0})
        return bot

    return saying


def answer(bot, **fields):
    finished = bot.say("Go", stream=True, **fields).finished
    deltas = [event for event in bot.events if isinstance(event, Delta)]
    assert "".join(delta.text for delta in deltas) == finished.text == bot.stored()[-1].content
    assert [delta.tool_call for delta in deltas if delta.tool_call] == [*finished.tool_calls]
    assert (finished.reason == "tool_calls") == bool(finished.tool_calls)
    return finished.text, called(finished)


CALLS_WITHOUT_MARKUP = [
    BARE,
    f"\n{BARE}\nYou rolled 17!",
    f"```json\n{json.dumps(json.loads(BARE), indent=2)}\n```",
    f"[{BARE}]",
    f"<function>{BARE}</function>",
    '{"name": "roll_dice", "parameters": {"sides": 20}}',
    '{"arguments": {"sides": 20}, "name": "roll_dice"}',
    '{"type": "function", "function": {"name": "roll_dice", "arguments": "{\\"sides\\": 20}"}}',
    "roll_dice(sides=20)",
    "roll_dice(sides=20)\nYou rolled 17!",
    "```python\nroll_dice(sides=20)\n```",
]


@pytest.mark.parametrize("text", CALLS_WITHOUT_MARKUP)
def test_a_reply_that_is_a_call_is_a_call(saying, text):
    bot = saying(text)
    assert answer(bot) == ("", ROLL)
    assert f"assistant\n{tagged(BARE)}" in bot.plan("Hi").prompt.text


@given(st.sampled_from(CALLS_WITHOUT_MARKUP), st.integers(0, 120))
def test_no_start_of_a_call_is_released(text, length):
    assert calls_in_answer(text, ["roll_dice"]) and may_be_call(text[:length], ["roll_dice"])


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Bob", "arguments": {"sides": 20}}',
        '{"name": "roll_dice", "description": "Rolls a die", "parameters": {}}',
        f"You would write {BARE}",
        "roll_dice(20) rolls a die.",
        "roll_dice(sides=20) rolls a die (any size)",
        "```python\nprint(1)\n```",
        "[1, 2]",
        "read",
    ],
)
@pytest.mark.parametrize("history", [[], [("user", "Hi", "ann")]], ids=["alone", "in a room"])
def test_other_text_stays_text(saying, text, history):
    assert answer(saying(text, f"Assistant: {text}", history=history)) == (text, [])


@pytest.mark.parametrize("call", [BARE, "roll_dice(sides=20)"])
def test_several_calls_are_made_unless_only_one_may_be(saying, call):
    bot = saying(f"[{call}, {call.replace('20', '6')}]")
    assert answer(bot) == ("", [*ROLL, ("roll_dice", {"sides": 6})])
    assert answer(bot, tool_options=ToolOptions(several=False)) == ("", ROLL)


@pytest.mark.parametrize("text", [BARE.replace("20", '"many"'), "roll_dice(20)", BARE[:-9]])
def test_an_invalid_call_is_written_again_under_its_schema(saying, text):
    assert answer(saying(text, tagged(BARE))) == ("", ROLL)


def test_a_forbidden_call_reaches_neither_the_bot_nor_the_channel(saying):
    none = ToolOptions(allowed=frozenset())
    assert answer(saying(BARE, "Seven."), tool_options=none) == ("Seven.", [])


@pytest.mark.parametrize("text", [*CALLS_WITHOUT_MARKUP, tagged(BARE), f"Assistant: {BARE}"])
def test_a_call_is_made_in_a_room_where_answers_have_a_label(saying, text):
    tagged_otherwise = text.startswith("<function>")  # Unknown tags give way to the label.
    bot = saying(
        f"Assistant: {text}" if tagged_otherwise else text,
        tagged(BARE),
        history=[("user", "Hi", "ann")],
    )
    assert answer(bot) == ("", ROLL)


@pytest.mark.parametrize("call", [BARE, tagged(BARE)])
@pytest.mark.parametrize("ending", ["", "</think>", " Yes.</think>\n\n"])
def test_a_call_in_the_thought_is_made_if_no_answer_follows(saying, call, ending):
    draft = tagged(BARE.replace("20", "6"))
    bot = saying(f"<think>Not {draft} but {call}{ending}")
    text, calls = answer(bot, think=True, max_length=900)
    assert (text, calls) == ("", ROLL) and bot.stored()[-1].reasoning.startswith("Not")


@pytest.mark.parametrize(
    "thought, expected",
    [
        (tagged('{"name": "stock", "arguments": {"item": "read"}}'), [("stock", {"item": "read"})]),
        ("I could write <tool_call> for roll_dice, but no.", []),
    ],
)
def test_a_tools_name_elsewhere_in_the_thought_is_no_call(saying, thought, expected):
    assert answer(saying(f"<think>{thought}</think>"), think=True) == ("", expected)


@pytest.mark.parametrize(
    "text, length", [(BARE, 14), ("roll_dice(sides=20)", 14), (tagged(BARE), 6)]
)
def test_a_call_that_max_length_cuts_at_its_start_is_finished(saying, text, length):
    assert answer(saying(text, tagged(BARE)), max_length=length) == ("", ROLL)


def test_a_call_in_the_thought_is_not_made_beside_an_answer(saying):
    bot = saying(f"<think>{tagged(BARE)}</think>No dice.")
    assert answer(bot, think=True) == ("No dice.", [])


@pytest.mark.parametrize(
    "arguments",
    [
        '{"start_line": 10, "end_line": 20}',
        '{"end_line": 20, "start_line": 10}',
        '{"span": {"fro": 1, "to": 2}, "start_line": 10, "end_line": 20}',
    ],
)
def test_arguments_come_in_the_models_order(saying, arguments):
    finished = saying(tagged(f'{{"name": "read", "arguments": {arguments}}}')).say("Go").finished
    assert finished.tool_calls[0]["function"]["arguments"] == arguments


def test_a_missing_argument_is_demanded_after_the_given_ones(saying):
    start = '<tool_call>\n{"name": "read", "arguments": {"start_line": 10'
    bot = saying(start + "}}", start + ', "end_line": 20}}')
    assert answer(bot) == ("", [("read", {"start_line": 10, "end_line": 20})])


def test_the_token_that_closes_the_arguments_may_close_the_call_too(saying):
    call = tagged('{"name": "stock", "arguments": {"item": "rum"}}')
    assert answer(saying(call, words=['"}}'])) == ("", [("stock", {"item": "rum"})])


def test_a_call_may_outlast_max_length_and_a_cut_is_explained(saying):
    item = "rum " * 30
    bot = saying(tagged(json.dumps({"name": "stock", "arguments": {"item": item}})))
    assert answer(bot, max_length=30) == ("", [("stock", {"item": item})])
    cut = bot.say("Go", max_length=30, call_budget=20).finished
    assert (cut.reason, cut.tokens, cut.tool_calls) == ("length", 50, [])
    assert "cut off a call of stock" in cut.warning and "call_budget" in cut.warning


@pytest.mark.parametrize("kind", ["full", "recurrent"])
def test_context_lasts_until_the_turns_answer(saying, kind):
    bot = saying(tagged(BARE), kind=kind, prefetch=True, kv_cache_ram=0)
    reply = bot.say("Go", "It is noon.")
    for _ in range(2):
        append(bot, Message("tool", "17", tool_call_id=reply.finished.tool_calls[0]["id"]))
        rest(bot)
        assert "user\nIt is noon.\n\nGo<" in bot.plan().prompt.text
        assert (
            "noon" not in bot.plan("Never mind").prompt.text + bot.plan(None, "Dusk.").prompt.text
        )
        reply = bot.say(None)
        assert reply.prompt_tokens - reply.finished.cached_tokens < 120
    append(bot, Message("tool", "4", tool_call_id=reply.finished.tool_calls[0]["id"]))
    bot.say(None, choices=["Done."], tool_options=ToolOptions(allowed=frozenset()))
    append(bot, Message("user", "And?"))
    assert "noon" not in bot.plan().prompt.text and prefilled(bot, None)


def test_context_goes_with_its_calls_and_stays_in_its_conversation(saying):
    bot = saying(tagged(BARE))
    bot.say("Go", "It is noon.")
    bot.put(("user", "Go"), tools=TOOLS)
    assert "noon" not in bot.plan().prompt.text
