"""Erasing a speaker takes the replies that drew on them, from every copy, and nothing else."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sessions.caller import Caller
from sessions.prompt.tools.syntax import new_call
from sessions.records import ConversationId, Message
from sessions.store.speakers import Who
from sessions.store.sqlite import bulk
from tests.support.database import folder_bytes
from tests.support.memory import backend, lines
from tests.support.server import eventually

SYSTEM = ("system", "You cook.")
EVE = ("user", "gone", "eve")
CALL = Message("assistant", "gone", tool_calls=[new_call("tide", "{}", "a")])
RESULT = Message("tool", "gone", tool_call_id="a")
BOB = ("user", "lol", "bob")
GONE, KEPT = ("assistant", "gone"), ("assistant", "To Bob")


def erase(bot):
    return bot.service.speaker_erasure.erase(Who("name", "eve"), Caller())


def contents(bot):
    return [message.content for message in bot.stored()]


@pytest.mark.parametrize("batch_bytes", [1, 2**20])
@pytest.mark.parametrize(
    "history",
    [
        [EVE, CALL, RESULT, ("system", "A note"), GONE, BOB, KEPT],
        [BOB, KEPT, EVE, BOB, BOB, GONE, GONE, BOB, KEPT],
        [EVE, EVE, EVE, GONE, BOB, KEPT, EVE],
        [EVE, CALL, BOB, RESULT, GONE, BOB, KEPT],
        [EVE, CALL, RESULT, BOB, GONE, BOB, KEPT],
        [BOB, CALL._replace(content=""), EVE, RESULT._replace(content="Dry"), GONE],
        [("user", "Hello", "Eve"), KEPT, Message(*EVE, pinned=True), GONE],
        [BOB, ("assistant", "gone", "eve"), BOB, KEPT],
    ],
)
def test_the_replies_since_a_speakers_lines_go_too(bot, monkeypatch, history, batch_bytes):
    monkeypatch.setattr(bulk, "BATCH_BYTES", batch_bytes)
    rooms = [ConversationId("a"), ConversationId("b"), ConversationId("a", "other key")]
    for bot.conversation_id in rooms:
        bot.put(SYSTEM, *history)
    before = contents(bot)
    assert erase(bot) == {"messages_removed": 2 * before.count("gone"), "conversations": 2}
    assert contents(bot) == before
    for bot.conversation_id in rooms[:2]:
        assert contents(bot) == [each for each in before if each != "gone"]


def test_a_reply_that_recalled_the_speaker_or_such_a_reply_goes_too(make_bot):
    bot = make_bot(backend())
    told = [("user", "I live in Quayside.", "eve"), ("assistant", "Near the lighthouse.")]
    bot.put(SYSTEM, *told, *lines(range(60), "bob"), memory={"recall": 128})
    drew = [bot.say("Who lives in Quayside?"), bot.say("Which lighthouse?")]
    bot.put(resume=True, memory={"recall": 0})
    bot.say(None, action="continue")
    unrelated = bot.say("Thanks")
    assert all(reply.recalled for reply in drew) and not unrelated.recalled
    assert erase(bot)["messages_removed"] == 4
    assert [each.id for each in bot.stored() if each.role == "assistant"] == [unrelated.reply_id]


def test_a_fork_that_waits_behind_a_turn_does_not_escape(bot, tmp_path):
    bot.put(SYSTEM, ("user", "Twelve Quayside", "eve"))
    fork, queue, may_go_on = ConversationId("fork"), bot.service.queue, threading.Event()
    bot.backend.before_step = lambda chunks: may_go_on.wait()
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(bot.say, "Hi")
        eventually(lambda: queue.request_count)
        forked = pool.submit(bot.conversations.fork, bot.conversation_id, fork, None, Caller())
        eventually(lambda: queue.waiting == 1)
        erased = pool.submit(erase, bot)
        eventually(lambda: queue.waiting == 2)
        may_go_on.set()
    assert turn.result() and forked.result()
    assert erased.result() == {"messages_removed": 4, "conversations": 2}
    assert b"Quayside" not in folder_bytes(tmp_path / "data")  # So a kill now leaves nothing.
