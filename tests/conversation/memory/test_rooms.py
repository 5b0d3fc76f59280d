import pytest

from sessions.caller import Caller
from sessions.records import ConversationId
from tests.support.erasure import prefilled, undo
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


@pytest.mark.parametrize("how", ["undo", "fork"])
def test_going_back_to_the_start_of_the_window_brings_back_the_window_before(start, how):
    bot = start(backend(context=512))
    bot.put(SYSTEM)
    replies = [bot.say(f"Line {number}, about nothing much.") for number in range(13)]
    first_id = bot.stored()[-1].provenance["window_start"]
    [target] = [reply for reply in replies if reply.query_id == first_id]
    assert replies[-1].dropped_messages > target.dropped_messages
    if how == "fork":
        fork = ConversationId("fork")
        bot.conversations.fork(bot.conversation_id, fork, target.reply_id, Caller())
        bot.conversation_id = fork
    while bot.stored()[-1].id != target.reply_id and how == "undo":
        undo(bot)
    assert bot.plan("Hi").dropped_messages == target.dropped_messages
