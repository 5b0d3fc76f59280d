"""The database and the KV cache on one small, simulated disk. tests/slow/ fills a real one."""

import errno
import shutil
import sqlite3
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from sessions.caller import Caller
from sessions.engine.kv_cache import disk_space, file_format
from sessions.errors import DiskFull
from sessions.records import ConversationId
from sessions.store.sqlite import database
from sessions.store.sqlite.database import DatabaseFile
from tests.support.engine import settle

pytestmark = pytest.mark.usefixtures("quick_idle")

TOTAL = 2 * 10**6
RESERVE = TOTAL // 10


def database_full():
    error = sqlite3.OperationalError("database or disk is full")
    error.sqlite_errorcode = sqlite3.SQLITE_FULL
    return error


class Disk:
    """Holds the KV cache files and `other` bytes. A transaction needs some free space."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.other = 0
        self.hides_its_limit = False
        """As a quota does."""
        writing, write = DatabaseFile.writing, file_format.write

        @contextmanager
        def writing_if_room(file, *arguments, **options):
            with writing(file, *arguments, **options) as db:
                yield db
                if self.free <= 0:
                    raise database_full()

        def write_if_room(path, key, snapshot):
            if file_format.file_size(key, snapshot) > self.free:
                raise OSError(errno.EDQUOT, "Disk quota exceeded")
            write(path, key, snapshot)

        monkeypatch.setattr(DatabaseFile, "writing", writing_if_room)
        monkeypatch.setattr(file_format, "write", write_if_room)
        monkeypatch.setattr(shutil, "disk_usage", self._usage)

    @property
    def files(self):
        return list(self.folder.glob("cache/state/*/*"))

    @property
    def free(self):
        return TOTAL - self.other - sum(path.stat().st_size for path in self.files)

    @property
    def cached(self):
        """The names of the conversations that have a file."""
        return "".join(sorted(chr(file_format.read_key(p)[0].tokens()[0]) for p in self.files))

    def fill(self):
        self.other += self.free

    def _usage(self, _):
        return SimpleNamespace(total=TOTAL, free=TOTAL if self.hides_its_limit else self.free)


@pytest.fixture
def disk(tmp_path, monkeypatch):
    return Disk(tmp_path, monkeypatch)


def talk(bot, names):
    """Each conversation's file takes about 430 kB."""
    for name in names:
        bot.conversation_id = ConversationId(name)
        bot.put(("system", name * 400))
        bot.say("Hi")
        settle(bot.engine)
    return bot


@pytest.mark.parametrize("is_quota", [False, True])
def test_a_full_cache_disk_evicts_its_oldest_files(disk, bot, is_quota):
    disk.hides_its_limit = is_quota
    for name in "abcdefg":
        talk(bot, name)
        assert is_quota or disk.free >= RESERVE
    assert disk.cached == "defg"


def test_the_reserve_is_not_used_for_a_file_that_would_fit(disk, bot, caplog):
    disk.other = TOTAL - 500_000
    talk(bot, "ab")
    assert not disk.files and caplog.text.count("beyond the reserve") == 1


WRITES = {
    "turn": lambda bot: bot.say("Again"),
    "put": lambda bot: bot.put(("system", "New")),
    "undo": lambda bot: bot.conversations.change(
        bot.conversation_id, lambda editor: {"": editor.undo()}, Caller()
    ),
    "fork": lambda bot: bot.conversations.fork(
        bot.conversation_id, ConversationId("f"), None, Caller()
    ),
    "delete": lambda bot: bot.conversations.delete(bot.conversation_id, Caller()),
}


@pytest.mark.parametrize(
    "name, count", [("turn", 5), ("put", 1), ("undo", 1), ("fork", 6), ("delete", 0)]
)
def test_the_oldest_file_gives_way_to_a_write_which_happens_once(
    disk, bot, monkeypatch, name, count
):
    left, delete_oldest = [], disk_space._delete_oldest

    def delete_and_look(*arguments):  # Later, "a" may be saved again in the room that "c" leaves.
        has_deleted = delete_oldest(*arguments)
        left.append(disk.cached)
        return has_deleted

    talk(bot, "abc")
    monkeypatch.setattr(disk_space, "_delete_oldest", delete_and_look)
    disk.fill()
    WRITES[name](bot)
    assert left == ["bc"]
    found = bot.service.store.recent("default", 9)
    assert sum(e.conversation.message_count for e in found if e.conversation.uuid in "cf") == count


def test_a_write_is_refused_only_when_no_cache_is_left(disk, bot):
    talk(bot, "abc")
    disk.other = TOTAL
    with pytest.raises(DiskFull):
        bot.say("Again")
    assert not disk.files
    disk.other = 0
    assert talk(bot, "d") and "d" in disk.cached


def test_a_start_frees_the_reserve_even_from_another_services_files(disk, make_bot):
    talk(make_bot(), "abc").service.close()
    folder = disk.files[0].parent
    folder.rename(folder.with_name("another"))
    disk.fill()
    make_bot()
    assert disk.cached == "bc"


def test_a_migration_that_needs_more_than_the_reserve_gets_it(disk, make_bot, monkeypatch):
    talk(make_bot(), "abc").service.close()
    shutil.rmtree(disk.folder / "data")
    migrate = database.migrate

    def migrate_if_room(db):
        if disk.free < 800_000:
            raise database_full()
        migrate(db)

    monkeypatch.setattr(database, "migrate", migrate_if_room)
    disk.fill()
    assert make_bot().put(("system", "Started."))
