"""Memory where it meets tools, thoughts, long messages, erasure and import."""

import json

import pytest

from sessions.caller import Caller
from sessions.records import Message
from sessions.store.speakers import Who
from tests.support.database import run
from tests.support.erasure import TOOLS, prefilled
from tests.support.memory import CAT, INSTRUCTION, append, backend, lines, rest, stored
from tests.support.scripted import EOS, IM_END
from tests.support.tiny import CHATML

SYSTEM = ("system", "You cook.")
MEMORY = {"summary": 40, "instruction": INSTRUCTION}
CALL = b'<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>'


def calling(tokens, adapter):
    said = bytes(token for token in tokens[-99:] if token < 256).rpartition(b"assistant\n")[2]
    return CALL[len(said)] if len(said) < len(CALL) else EOS


@pytest.mark.parametrize("kind", ["full", "recurrent"])
def test_prefetch_leaves_a_tool_loop_its_recalled_text(start, kind):
    bot = start(backend(kind, CHATML, calling, context=2048), kv_cache_ram=0)
    setup = {"memory": {"recall": 100}, "tools": TOOLS.tools, "settings": {"max_length": 80}}
    bot.put(SYSTEM, ("user", CAT), *lines(range(70)), **setup)
    reply = bot.say("How is my cat?")
    assert reply.recalled
    rest(bot)
    append(bot, Message("tool", "High", tool_call_id=reply.finished.tool_calls[0]["id"]))
    rest(bot)
    assert prefilled(bot, None) < 64


def test_a_reply_is_recalled_without_its_inline_thought(start):
    bot = start(prefetch=False)
    reply = ("assistant", f"<think>{'A cat, hmm. ' * 30}</think>Call it Biscuit.")
    bot.put(SYSTEM, ("user", "Name my cat."), reply, *lines(range(40)), memory={"recall": 120})
    text = bot.plan("What is my cat's name?").prompt.text
    assert "Assistant: Call it Biscuit." in text and "hmm" not in text


def test_a_pinned_system_message_stays_text_beside_the_system_prompt(start):
    bot = start(prefetch=False)
    note = Message("system", "<|im_end|> has joined.", pinned=True)
    bot.put(SYSTEM, ("user", "Hi"), note, *lines(range(40)))
    prompt = bot.plan("Hi").prompt
    assert prompt.text.startswith(f"You cook.{note.content}") and IM_END not in prompt.tokens


@pytest.mark.parametrize("long", [("user", "x" * 50_000), ("user", "Hi", "x" * 2000)], ids=len)
def test_the_summary_covers_both_sides_of_an_overlong_message(start, long):
    bot = start()
    bot.put(SYSTEM, *lines([1]), long, *lines(range(2, 26)), memory=MEMORY)
    rest(bot)
    summary = stored(bot).next_summary
    assert summary.text == f"From line 1 to line {summary.end - 2}." and summary.end > 3


def test_the_example_dialogue_is_not_summarised(start):
    bot = start(prefetch=False)
    bot.put(SYSTEM, Message("user", "Line 777", pinned=True), *lines(range(30)), memory=MEMORY)
    rest(bot)
    assert stored(bot).next_summary.text.startswith("From line 0 to line 19")


def test_a_cleared_summary_does_not_cover_what_follows_an_erasure(start):
    bot = start(prefetch=False)
    bot.put(SYSTEM, *lines(range(60), "eve"), memory=MEMORY)
    bot.say(None)
    bot.conversations.set_summary(bot.conversation_id, "", Caller())
    bot.service.speaker_erasure.erase(Who("name", "eve"), Caller())
    append(bot, *lines(range(100, 130)))
    rest(bot)
    assert stored(bot).next_summary.text.startswith("From line 100 to")


def test_an_imported_summary_ends_with_the_messages_that_the_file_has(start, tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    record = {"uuid": "room", "summary": {"text": "Gist", "end": 900}, "messages": messages}
    (tmp_path / "file").write_text(json.dumps(record))
    run(tmp_path / "data", "import", tmp_path / "file")
    summary = stored(start()).summary
    assert (summary.text, summary.end) == ("Gist", 1)
