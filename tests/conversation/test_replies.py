"""What holds for every reply, whichever API asked for it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from sessions.caller import Caller
from sessions.conversation.turn_prompts import Query
from sessions.conversation.turns import Turn
from sessions.engine.base import Delta
from sessions.engine.constraints.compile_queues import Compiled
from sessions.errors import Busy, ConversationDeleted, NotFound
from sessions.params.sampling import SamplingParams
from sessions.prompt.tools import syntax
from sessions.prompt.tools.syntax import ToolOptions
from sessions.records import ConversationId, Message, Reply, timestamp
from tests.support.scripted import ScriptedBackend, reciting
from tests.support.server import eventually

PARAMETERS = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]
CALL = b'Sure.\n<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>'
STREAM = SamplingParams(stream=True, temperature=0)


@pytest.fixture
def make_bot(make_bot):
    """With prefetch on, which competes with the replies for slots and for the database."""
    return partial(make_bot, prefetch=True)


def until_text(events):
    next(event for event in events if isinstance(event, Delta))
    return events


def respond(bot, id, previous=None, store=True):
    return bot.respond(id, "Hi", {"id": id}, previous=previous, params=STREAM, store=store)


def test_cached_tokens_never_exceed_the_prompt(make_bot):
    bot = make_bot(ScriptedBackend(reciting(CALL[6:])))
    for _ in range(2):
        bot.put(tools=TOOLS)
        reply = bot.say("Go", tool_options=ToolOptions(must_call=True))
        assert reply.finished.reason == "tool_calls"
    assert reply.finished.cached_tokens == reply.prompt_tokens


def test_a_tool_call_goes_on_during_the_grace_period_and_is_stored(make_bot):
    bot = make_bot(ScriptedBackend(reciting(CALL)))
    bot.put(tools=TOOLS)
    query = Query(Message("user", "Go"))
    events = until_text(bot.service.turns.chat(Turn(bot.conversation_id, query, STREAM), Caller()))
    bot.engine.stop(60)
    *_, reply = events
    assert reply.finished.reason == "tool_calls" and bot.stored()[-1].tool_calls
    with pytest.raises(Busy):
        bot.say("A new turn")


def test_a_list_of_prompts_goes_on_during_the_grace_period(bot):
    def build(prompts, params):
        return [prompts.for_text(text) for text in "abc"]

    events = until_text(bot.stateless(build, stream=True, n=2))
    bot.engine.stop(60)
    *_, reply = events
    assert [(each.index, each.text) for each in reply.completions] == [
        (index, " Fine.") for index in range(6)
    ]


@pytest.mark.parametrize("previews", [False, True])
def test_compiling_tools_holds_no_database_connection(bot, monkeypatch, previews):
    compiling, may_finish = [], threading.Event()

    def slow_compile(field, schema):
        compiling.append(schema)
        may_finish.wait(60)
        return Compiled("", "", 0)

    def turn(uuid):
        query = Query(Message("user", "Go"), tool_options=ToolOptions(tools=TOOLS))
        if previews:
            return bot.service.turns.preview(Turn(ConversationId(uuid), query, STREAM), Caller())
        return list(bot.service.turns.chat(Turn(ConversationId(uuid), query, STREAM), Caller()))

    for uuid in range(17):
        bot.conversation_id = ConversationId(uuid)
        bot.put()
    monkeypatch.setattr(syntax, "compiled", slow_compile)
    with ThreadPoolExecutor(16) as pool:
        turns = pool.map(turn, range(16))
        try:
            eventually(lambda: len(compiling) == 16, 30)
            assert bot.say("Hi").finished.text == " Fine."
        finally:
            may_finish.set()
        assert all(turns)


@pytest.mark.parametrize("store", [False, True])
def test_a_chain_does_not_expire_while_a_response_runs(bot, store):
    list(respond(bot, "first"))
    running = until_text(respond(bot, "second", "first", store))
    assert not bot.conversations.expire(ConversationId("first"), timestamp())
    assert isinstance(list(running)[-1], Reply)
    assert bot.conversations.expire(ConversationId("first"), timestamp())


@pytest.mark.parametrize("store", [False, True])
@pytest.mark.parametrize("route", ["responses", "sessions"])
def test_deleting_its_chain_fails_a_running_response(bot, store, route):
    list(respond(bot, "first"))
    running = until_text(respond(bot, "second", "first", store))
    if route == "responses":
        bot.service.responses.delete(Caller(), "first")
    else:
        bot.conversations.delete(ConversationId("first"), Caller())
    with pytest.raises(ConversationDeleted):
        list(running)
    with pytest.raises(NotFound):
        bot.service.responses.get(Caller(), "second")


def test_any_number_of_responses_may_branch_from_one(make_bot):
    bot = make_bot(max_waiting_per_conversation=1)
    list(respond(bot, "root"))
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda id: list(respond(bot, id, "root")), "abcdef"))
    assert [bot.service.responses.get(Caller(), id)["id"] for id in "abcdef"] == [*"abcdef"]


def test_closing_the_events_frees_the_place_and_stores_nothing(bot):
    bot.put()
    query = Query(Message("user", "Go"))
    until_text(bot.service.turns.chat(Turn(bot.conversation_id, query, STREAM), Caller())).close()
    assert bot.service.queue.request_count == 0 and len(bot.stored()) == 1


def test_a_waiting_request_does_not_come_between_the_stages_of_a_reply(make_bot, monkeypatch):
    monkeypatch.setattr("sessions.engine.reservations.RESERVED_SECONDS", 600)
    bot = make_bot(ScriptedBackend(reciting(CALL), slots=1), time_slice=0)
    bot.put(tools=TOOLS)
    query = Query(Message("user", "Go"))
    events = until_text(bot.service.turns.chat(Turn(bot.conversation_id, query, STREAM), Caller()))
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(list, bot.complete("~", max_length=1))
        eventually(lambda: bot.service.queue.request_count == 2)
        assert list(events)[-1].finished.reason == "tool_calls"
        other.result()
    tokens = [token for chunks, _ in bot.backend.steps for token in chunks[0].tokens]
    assert b'"a": 2' in bytes(tokens[: tokens.index(ord("~"))])
