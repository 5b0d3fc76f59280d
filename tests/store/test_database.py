"""Formats of earlier and later releases, the folder's lock, backups, and expiry."""

import fcntl
import shutil
import sqlite3
import stat
import threading
from contextlib import closing

import pytest
from click.testing import CliRunner
from sqlite_utils import Database

from sessions.caller import Caller
from sessions.cli import main
from sessions.errors import StartError
from sessions.records import ConversationId, timestamp
from sessions.store.sqlite.migrations import migrations
from sessions.store.store import Store
from tests.support.server import ROOT, SCRIPTED, Server, eventually

FORMATS = range(1, 1 + len(migrations.pending(Database(memory=True))))


def back_up(folder, file, *flags):
    return CliRunner().invoke(main, ["backup", str(file), "--data-dir", str(folder), *flags])


@pytest.mark.slow
@pytest.mark.parametrize("number", FORMATS)
def test_a_database_of_each_format_opens_whole_and_goes_on(tmp_path, number):
    shutil.copy(ROOT / f"tests/data/format-{number}.db", tmp_path / "sessions.db")
    with Server(tmp_path, command=SCRIPTED) as server:
        room = server.get("/sessions/%23ops%2Fgénéral")
        assert room["settings"] == {"temperature": 0.7, "stop": ["END"], "logit_bias": {"5": False}}
        assert (room["template"], room["messages"][0]["content"]) == ("chatml", "Be brief.")
        seven = server.get("/sessions/7")
        query = seven["messages"][1]
        assert (seven["overflow"], query["name"], query["metadata"]) == ("error", "Ann", {"at": 1})
        assert [each["uuid"] for each in server.get("/sessions", q="hi")["sessions"]] == ["7"]
        assert server.chat(7, "Bye")["query_id"] == 5
        assert server.said(7) == ["Hi 🙂", "ok", "Bye", "ok"]


def test_a_database_from_a_newer_release_is_refused_untouched(make_bot, tmp_path):
    (tmp_path / "data").mkdir()
    path = shutil.copy(ROOT / "tests/data/format-1.db", tmp_path / "data/sessions.db")
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("INSERT INTO _sqlite_migrations (migration_set, name) VALUES ('sessions', 'z')")
    before = path.read_bytes()
    with pytest.raises(StartError, match="newer release"):
        make_bot()
    assert path.read_bytes() == before


def test_the_folders_lock_is_the_flock_that_earlier_releases_take(tmp_path, monkeypatch):
    monkeypatch.setattr("sessions.store.sqlite.database._LOCK_SECONDS", 0)
    store = Store(tmp_path)
    assert stat.S_IMODE((tmp_path / "lock").stat().st_mode) == 0o600
    with (tmp_path / "lock").open() as earlier_release:
        with pytest.raises(BlockingIOError):
            fcntl.flock(earlier_release, fcntl.LOCK_EX | fcntl.LOCK_NB)
        closer = threading.Thread(target=store.close)
        closer.start()
        closer.join()
        fcntl.flock(earlier_release, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(StartError, match="Another server uses"):
            Store(tmp_path)
    Store(tmp_path).close()


@pytest.mark.slow
def test_a_backup_while_serving_holds_whole_turns_and_can_be_served(tmp_path):
    (tmp_path / "restored").mkdir()
    copy, done = tmp_path / "restored/sessions.db", threading.Event()
    with Server(tmp_path / "live", command=SCRIPTED) as server:
        server.put(uuid="a")
        server.chat("a", "first")
        talker = threading.Thread(
            target=lambda: [server.chat("a", "Hi") for _ in iter(done.is_set, True)]
        )
        talker.start()
        result = back_up(server.folder, copy)
        done.set()
        talker.join()
        assert "Wrote 1 conversation " in result.output
        assert "--force" in back_up(server.folder, copy).output
        assert "itself" in back_up(server.folder, server.folder / "sessions.db", "--force").output
        live = server.said("a")
    assert list(copy.parent.iterdir()) == [copy] and stat.S_IMODE(copy.stat().st_mode) == 0o600
    with Server(copy.parent, command=SCRIPTED) as restored:
        said = restored.said("a")
    assert said == live[: len(said)] and said[-1] == "ok"
    assert "holds no conversations" in back_up(tmp_path / "absent", tmp_path / "b").output


def test_only_conversations_past_their_age_expire_and_only_when_asked(make_bot):
    bot = make_bot()
    for name in ("old", "new"):
        bot.conversation_id = ConversationId(name)
        bot.put()
    with bot.service.store._file.writing() as db:
        db.execute("UPDATE conversations SET updated = '2000-01-01' WHERE uuid = 'old'")

    def left():
        return [each.conversation.uuid for each in bot.service.store.recent("default", 9)]

    bot = make_bot()
    assert left() == ["new", "old"]
    bot = make_bot(expire_after="30d")
    eventually(lambda: left() == ["new"])
    bot.conversation_id = ConversationId("new")
    with bot.service.queue.join(bot.conversation_id, Caller()):
        assert not bot.conversations.expire(bot.conversation_id, timestamp())
    assert not bot.conversations.expire(bot.conversation_id, "2001") and left() == ["new"]
