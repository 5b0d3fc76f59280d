import sqlite3
import stat
import subprocess

import pytest

from sessions.caller import Caller
from sessions.errors import DiskFull, InvalidRequest, SessionsError
from sessions.records import ConversationId
from tests.support.scripted import EOS, ScriptedBackend, reciting
from tests.support.server import BIN


def contents(bot):
    return [(message.role, message.content) for message in bot.stored()]


def test_put_creates_then_replaces_and_ids_are_never_reused(bot):
    assert bot.put() is True
    assert contents(bot) == [("system", "")]
    first = bot.say("Hi")
    assert bot.put(("user", "anew")) is False
    assert contents(bot) == [("user", "anew")]
    assert bot.stored()[0].id > first.reply_id > first.query_id


def test_resume_keeps_the_history_and_what_is_left_out(bot):
    affixes = {"prefix": "Q:", "suffix": "A:"}
    assert bot.put(
        ("system", "1"), ("user", "a"), resume=True, affixes=affixes, settings={"max_length": 2}
    )
    bot.say(None)
    before = bot.stored()
    assert not bot.put(resume=True)
    assert not bot.put(("system", "1"), ("user", "only at creation"), resume=True)
    assert bot.stored() == before
    bot.put(("system", "2"), ("system", "3"), resume=True, affixes={"suffix": "B:"})
    assert bot.stored()[2:] == before[1:]
    assert bot.plan("b").prompt.text == "23Q:a\nB: F\nQ:b\nB:"
    assert bot.say("b").finished.tokens == 2
    bot.put(resume=True, settings={})
    assert bot.say("c").finished.text == " Fine."


@pytest.mark.parametrize(
    "roles, answers",
    [
        (["system"], False),
        (["user"], True),
        (["user", "assistant"], False),
        (["user", "assistant", "system"], False),
        (["assistant", "user", "system"], True),
    ],
)
def test_without_a_query_only_an_unanswered_user_message_is_answered(bot, roles, answers):
    bot.put(*((role, "text") for role in roles))
    if answers:
        assert bot.say(None, context="now").query_id is None
    else:
        with pytest.raises(InvalidRequest, match="query is required"):
            bot.say(None)
    assert len(bot.stored()) == len(roles) + answers


def test_context_is_for_one_turn_only(bot):
    bot.put()
    bot.say("Hi", context="It is noon.")
    assert "noon" not in bot.plan("Bye").prompt.text
    assert contents(bot)[1] == ("user", "Hi")


def test_a_request_beats_the_conversation_which_beats_the_server_and_stops_add_up(make_bot):
    backend = ScriptedBackend(reciting(b"abcdefgh"))
    bot = make_bot(backend, generation={"max_length": 1, "stop": "g"})
    bot.put()
    assert bot.say("q").finished.text == "a"
    bot.put(settings={"max_length": 2, "stop": ["f"]})
    assert bot.say("q").finished.text == "ab"
    assert bot.say("q", max_length=0, stop=["h"]).finished.text == "abcde"
    bot.put()
    assert bot.say("q", max_length=0, stop=["h"]).finished.text == "abcdef"


def test_temperature_zero_is_not_absent(make_bot):
    bot = make_bot(ScriptedBackend(lambda *_: {ord("a"): 1, ord("b"): 0.9}))
    bot.put(settings={"temperature": 0.8, "repetition_penalty": 1, "max_length": 30})
    assert "b" in bot.say("q", seed=1).finished.text
    assert {bot.say("q", temperature=0, seed=seed).finished.text for seed in (1, 2)} == {"a" * 30}


def test_replies_still_end_after_ten_turns_under_a_heavy_penalty(make_bot):
    bot = make_bot(ScriptedBackend(lambda *_: {EOS: 5, ord("z"): 4}))
    bot.put(affixes={"end": "</s>"}, settings={"repetition_penalty": 1.5, "temperature": 0})
    assert {bot.say("q").finished.tokens for _ in range(10)} == {1}


def test_adapters_are_chosen_by_default_conversation_or_request(make_bot):
    def model(tokens, adapter):
        return ord(adapter[:1] or "-")

    bot = make_bot(
        ScriptedBackend(model, adapters=["default", "x", "y"]), generation={"max_length": 1}
    )
    bot.put()
    assert [bot.say("q", **f).finished.text for f in ({}, {"lora": ""}, {"lora": "x"})] == list(
        "d-x"
    )
    bot.put(settings={"lora": "y"})
    assert [bot.say("q", **fields).finished.text for fields in ({}, {"lora": ""})] == list("y-")
    with pytest.raises(InvalidRequest, match="'default', 'x', 'y'"):
        bot.put(settings={"lora": "./x"})


def test_a_failed_turn_stores_nothing(make_bot):
    bot = make_bot(backend := ScriptedBackend())
    bot.put()
    backend.model = lambda tokens, adapter: 1 // (len(tokens) < 25)
    with pytest.raises(SessionsError):
        bot.say("Hi")
    assert contents(bot) == [("system", "")]


def test_a_full_disk_stores_no_half_turn(make_bot):
    bot = make_bot(ScriptedBackend(lambda *_: ord("x"), context=16384))
    bot.put()
    with bot.service.store._file._connection() as db:
        db.vacuum()  # The migrations leave free pages.
        db.execute("PRAGMA max_page_count = 1")
    with pytest.raises(DiskFull):
        bot.say("small enough to fit", max_length=4500)
    assert contents(bot) == [("system", "")]


def test_commits_wait_for_the_disk(bot):
    with bot.service.store._file.writing() as db:
        assert db.execute("PRAGMA synchronous").fetchone() == (2,)
        assert db.journal_mode == "wal"


def test_any_text_comes_back_as_it_was(bot):
    bot.conversation_id = ConversationId("a\0'; DROP TABLE messages; --")
    text = "nul \0, quote ', emoji 🙂, \r\n"
    bot.put(("user", text))
    assert contents(bot) == [("user", text)]


@pytest.mark.slow
def test_the_file_is_private_and_sqlite_utils_reads_it(bot):
    bot.put(("system", "Be brief."))
    bot.say("Hi")
    path = bot.service.store.path
    query = "select role, content from messages order by position"
    rows = subprocess.check_output([BIN / "sqlite-utils", path, query, "--csv"], text=True)
    assert rows.splitlines() == ["role,content", "system,Be brief.", "user,Hi", "assistant, Fine."]
    assert {stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()} == {0o600}


def test_deleting_leaves_no_rows(bot):
    bot.put()
    bot.say("Hi")
    bot.conversations.delete(bot.conversation_id, Caller())
    with sqlite3.connect(bot.service.store.path) as db:
        assert db.execute("SELECT count(*) FROM messages").fetchone() == (0,)
