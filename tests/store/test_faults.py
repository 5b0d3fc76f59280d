"""Damaged, empty and locked databases."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from sessions.errors import Busy, DiskFailed, StartError
from sessions.records import Message
from sessions.store.sqlite import database
from sessions.store.store import Store
from tests.support.database import HandyStore, run
from tests.support.server import SCRIPTED, Server

PAGE = 4096


@pytest.fixture
def folder(store):
    store.fill("long", [f"line{n:03} " * 20 for n in range(200)])
    store.fill("short", ["Hi"])
    store.fill("wide", [Message("user", "-" * 7500 + "THE END", metadata={"a": 1})])
    store.close()
    return store.path.parent


def rewrite(folder, change):
    path = folder / "sessions.db"
    data = bytearray(path.read_bytes())
    change(data)
    path.write_bytes(data)


def overwrite_a_page(data):
    start = data.index(b"userline100") // PAGE * PAGE
    data[start : start + PAGE] = b"\xaa" * PAGE


def zero_the_end_of_a_long_row(data):
    start = data.index(b"THE END") // PAGE * PAGE
    data[start : start + PAGE] = bytes(PAGE)


def break_utf8(data):
    data[data.index(b"userline100") + 6] = 0xFF


def break_an_index(data):
    data[data.rindex(b"defaultshort") + 8] ^= 1


def overwrite_the_header(data):
    data[:16] = bytes(16)


def cut_short(data):
    del data[-3 * PAGE :]


@pytest.mark.parametrize(
    "damage",
    [
        overwrite_a_page,
        zero_the_end_of_a_long_row,
        break_utf8,
        break_an_index,
        overwrite_the_header,
        cut_short,
    ],
)
def test_damage_fails_check_and_backup_and_the_good_backup_stays(folder, tmp_path, damage):
    (backups := tmp_path / "backups").mkdir()
    good = backups / "good.db"
    assert run(folder, "backup", good).exit_code == 0
    assert "no damage" in run(folder, "check").output
    before = good.read_bytes()
    rewrite(folder, damage)
    for command in (["check"], ["check", folder / "sessions.db"], ["backup", good, "--force"]):
        result = run(folder, *command)
        assert result.exit_code == 4 and "is damaged" in result.stderr
        assert "backup" in result.stderr and "line100" not in result.stderr
    assert "no damage" in run(folder, "check", good).output
    assert list(backups.iterdir()) == [good] and good.read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage, uuid", [(overwrite_a_page, "long"), (zero_the_end_of_a_long_row, "wide")]
)
def test_a_server_that_meets_damage_says_so_and_serves_the_rest(folder, damage, uuid):
    rewrite(folder, damage)
    with Server(folder, "--no-prefetch", command=SCRIPTED) as server:
        for _ in range(2):
            response = server.http.get(f"/sessions/{uuid}")
            assert (response.status_code, response.json()["error"]) == (500, "database_damaged")
        health = server.http.get("/health")
        assert health.status_code == 503 and "restore the last backup" in health.text
        assert str(folder) not in health.text
        assert server.log.count("is damaged") == 1 and "restore the last backup" in server.log
        assert server.chat("short", "Again")["text"] == "ok"


@pytest.mark.parametrize("content", [b"", b"\n"])
def test_an_empty_file_is_reported_and_left_alone(tmp_path, content):
    (path := tmp_path / "sessions.db").write_bytes(content)
    with pytest.raises(StartError, match=f"has {len(content)} bytes"):
        Store(tmp_path)
    for command in (["check"], ["backup", tmp_path / "copy"], ["export"], ["import", "-"]):
        result = run(tmp_path, *command, input="")
        assert result.exit_code == 4 and f"has {len(content)} bytes" in result.stderr
    assert path.read_bytes() == content and not (tmp_path / "copy").exists()


def test_a_log_without_its_database_is_reported(tmp_path):
    (tmp_path / "sessions.db-wal").write_bytes(b"frames")
    with pytest.raises(StartError, match="is missing"):
        Store(tmp_path)


def test_a_crash_while_the_file_is_created_does_not_stop_the_next_start(tmp_path):
    (tmp_path / "sessions.db.1.partial").touch()
    Store(tmp_path).close()
    assert sorted(path.name for path in tmp_path.glob("sessions*")) == ["sessions.db"]


def test_another_programs_write_lock_is_busy_and_reading_goes_on(store, monkeypatch):
    monkeypatch.setattr(database, "_WAIT_SECONDS", 0.05)
    name = store.fill("a", ["Hi"])
    with closing(sqlite3.connect(store.path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(Busy, match="Another program"):
            store.delete(name)
        assert store.matching("default", 1, None, "hi").found
    store.delete(name)
    assert store.uuids() == []


def test_a_failed_write_on_a_disk_with_room_deletes_nothing(tmp_path, caplog):
    asked_for_room = []
    with closing(HandyStore(tmp_path, lambda: asked_for_room.append(True))) as store:
        store.fill("before", ["Hi"])
        handles = [
            each.fd for each in psutil.Process().open_files() if each.path == f"{store.path}-wal"
        ]
        with Path(f"{store.path}-wal").open("rb") as read_only:
            for handle in handles:
                os.dup2(read_only.fileno(), handle)
        with pytest.raises(DiskFailed, match="I/O error"):
            store.fill("after", ["Hi"])
    assert not asked_for_room and "SQLITE_IOERR_WRITE" in caplog.text
