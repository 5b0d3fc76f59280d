import pytest

from sessions.caller import Caller
from sessions.prompt.tools.syntax import new_call
from sessions.records import ConversationId, Message
from sessions.store.sqlite import bulk
from tests.support.erasure import prefilled
from tests.support.memory import append, backend, lines, rest

SYSTEM = ("system", "You cook.")
OWN = len("Hi\nASSISTANT:")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("fields", [{"max_length": 60}, {"lora": "x"}], ids=str)
def test_prefetch_in_a_busy_room_follows_the_last_turns_request(start, fields, restarts):
    bot = start(backend(adapters=["x"]))
    bot.put(SYSTEM)
    bot.say("Hi", **fields)
    for count in (120, 14, 9):
        append(bot, *lines(range(count), "ann"))
        if restarts:
            bot = start(backend(adapters=["x"]))
        rest(bot)
        assert prefilled(bot, "Hi", **fields) == OWN


def test_prefetch_goes_on_when_the_last_turns_adapter_is_gone(start):
    bot = start(backend(adapters=["x"]))
    bot.put(SYSTEM)
    bot.say("Hi", lora="x")
    bot = start()
    rest(bot)
    assert prefilled(bot, "Hi") == OWN


def test_a_line_in_an_overflowing_room_does_not_cost_a_whole_window(start):
    bot = start(backend(context=4096))
    bot.put(SYSTEM, *lines(range(300)))
    rest(bot)
    bot.backend.steps.clear()
    for line in lines(range(300, 360)):
        append(bot, line)
        rest(bot)
    assert bot.backend.computed < 10 * 2048  # A window for each line would be 60 of them.
    assert prefilled(bot, "Hi") == OWN


def test_erasing_a_speaker_takes_the_replies_to_them_and_nothing_else(start, monkeypatch):
    monkeypatch.setattr(bulk, "BATCH_BYTES", 2500)
    bot = start(prefetch=False)
    rooms = [ConversationId("a"), ConversationId("b"), ConversationId("a", "other key")]
    for bot.conversation_id in rooms:
        bot.put(
            SYSTEM,
            ("user", "gone", "eve"),
            Message("assistant", "gone", tool_calls=[new_call("tide", "{}", "a")]),
            Message("tool", "gone", tool_call_id="a"),
            ("system", "A note"),
            ("assistant", "gone"),
            ("user", "gone", "eve"),
            ("user", "Hello", "Eve"),
            ("assistant", "To the other Eve"),
            Message("user", "gone", "eve", pinned=True),
        )
        bot.say(None)
        append(bot, Message("user", "gone", "eve"))
        query_id = bot.say("Deleted later").query_id
        bot.conversations.change(
            bot.conversation_id, lambda e, id=query_id: {"": e.remove([e.message(id)])}, Caller()
        )
    result = bot.conversations.erase_speaker("eve", Caller())
    assert result == {"messages_removed": 16, "conversations": 2}
    assert len(bot.stored()) == 13
    for bot.conversation_id in rooms[:2]:
        kept = ["You cook.", "A note", "Hello", "To the other Eve", "Fine."]
        assert [message.content for message in bot.stored()] == kept
