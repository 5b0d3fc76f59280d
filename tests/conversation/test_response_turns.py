"""Turns with the instructions and tools of the Responses API, in idle time and after an edit."""

import pytest

from sessions.caller import Caller
from sessions.conversation.turn_prompts import Query
from sessions.conversation.turns import Turn
from sessions.params.sampling import DEFAULT_PARAMS
from sessions.records import Message
from tests.support.bot import response_writer
from tests.support.erasure import FUNCTION, TOOLS, sweep, undo
from tests.support.memory import INSTRUCTION, append, backend, lines, rest, stored

pytestmark = pytest.mark.usefixtures("quick_idle")

BODY = {"conversation": {"id": "room"}, "instructions": "Be brief. " * 8, "tools": [FUNCTION]}
OWN = len("Hi\nASSISTANT:")


def prefilled(bot):
    query = Query(Message("user", "Hi"), instructions=BODY["instructions"], tool_options=TOOLS)
    params = DEFAULT_PARAMS.replace(max_length=16)
    turn = Turn(bot.conversation_id, query, params, response=response_writer("a", BODY))
    *_, reply = bot.service.turns.chat(turn, Caller())
    return reply.prompt_tokens - reply.finished.cached_tokens


def test_prefetch_and_the_summary_expect_the_last_instructions_and_tools(make_bot):
    bot = make_bot(backend(), prefetch=True)
    bot.put(("system", "You cook."), memory={"summary": 40, "instruction": INSTRUCTION})
    assert prefilled(bot) > 300
    for number in range(12):
        append(bot, *lines([number]))
        rest(bot)
        assert prefilled(bot) == OWN
    assert stored(bot).window.start and stored(bot).summary.text.startswith("From line 0")


def test_erasure_keeps_the_kv_cache_of_the_instructions_and_tools(make_bot):
    bot = make_bot(backend())
    bot.put(("system", "You cook."))
    prefilled(bot)
    prefilled(bot)
    undo(bot)
    sweep(bot)
    assert prefilled(bot) <= OWN
