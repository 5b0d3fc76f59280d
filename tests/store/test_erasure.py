"""Removed text is in no byte of the data folder or of a later backup."""

import json
import os
import random
import re
import shutil
import signal
import sqlite3
import struct
import sys
from contextlib import closing

import pytest

from sessions.records import ConversationId, Message
from sessions.store.sqlite import erasure
from sessions.store.sqlite.wal import WriteAheadLog
from sessions.store.store import Store
from tests.support.database import HandyStore, folder_bytes, query, run
from tests.support.server import ROOT, Server, eventually

RECITING = [sys.executable, "-m", "tests.support.reciting_server"]
RELEASED = ROOT / "tests/data/releases/d458334/sessions.db"
OLDER_TEXT = re.compile(rb'olderword|"text": "H\\u00e9')


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("erasure"), command=RECITING) as server:
        yield server


def send(server, route, key=None, **body):
    method, path = route.split()
    return server.http.request(
        method, path, json=body, headers={"Idempotency-Key": key} if key else {}
    )


def stored_after_backup(folder, target):
    """The bytes of the data folder and of a new backup."""
    result = run(folder, "backup", target, "--force")
    assert result.exit_code == 0, result.output
    return folder_bytes(folder) + target.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    "route, body, keeps_query",
    [
        ("DELETE /sessions/{uuid}", {}, False),
        ("POST /sessions/{uuid}/undo", {}, False),
        ("POST /sessions/{uuid}/regenerate", {"choices": ["new"]}, True),
        ("PATCH /sessions/{uuid}/messages/{reply_id}", {"content": "new"}, True),
        ("DELETE /sessions/{uuid}/messages/{reply_id}", {}, True),
        ("PUT /prompt", {}, False),
    ],
)
def test_a_removed_reply_is_erased_and_its_retry_repeats_nothing(
    server, tmp_path, route, body, keeps_query
):
    uuid = tmp_path.name
    asked, said = f"asked{os.urandom(6).hex()}", f"said{os.urandom(6).hex()}z"
    turn = {"uuid": uuid, "query": asked, "reply_prefix": said, "logprobs": 1}
    server.put(uuid=uuid)
    earlier = send(server, "POST /chat", f"{uuid} earlier", uuid=uuid, query="Hi").json()
    reply = send(server, "POST /chat", uuid, **turn).json()
    assert said.encode() in stored_after_backup(server.folder, tmp_path / "before.db")

    assert send(server, route.format(**reply), uuid=uuid, **body).is_success
    stored = stored_after_backup(server.folder, tmp_path / "after.db")
    assert said.encode() not in stored and (asked.encode() in stored) == keeps_query

    if route == "DELETE /sessions/{uuid}":
        assert send(server, "POST /chat", uuid, **turn).status_code == 404
        server.put(uuid=uuid)
    elif route != "PUT /prompt":
        assert (
            send(server, "POST /chat", f"{uuid} earlier", uuid=uuid, query="Hi").json() == earlier
        )
    before = server.said(uuid)
    retry = send(server, "POST /chat", uuid, **turn)
    assert (retry.status_code, server.said(uuid)) == (409, before) and "erased" in retry.text


@pytest.mark.slow
def test_appends_edits_metadata_and_system_prompts_are_erased(server, tmp_path):
    def message(role, content, **more):
        return {"role": role, "content": content, **more}

    server.put(uuid="e", messages=[message("system", "oldpersona")])
    added = [message("user", "keptline"), message("user", "firstdraft", metadata="oldnote")]
    last = send(server, "POST /sessions/e/messages", "add", messages=added).json()["messages"][1]
    patch = f"PATCH /sessions/e/messages/{last['id']}"
    send(server, patch, "second", content="seconddraft")
    send(server, patch, "third", content="keptdraft")
    send(server, patch, metadata="keptnote")
    server.put(uuid="e", resume=True, messages=[message("system", "keptpersona")])
    stored = stored_after_backup(server.folder, tmp_path / "backup.db")
    assert not re.search(b"oldpersona|firstdraft|seconddraft|oldnote", stored)
    assert all(b"kept" + word in stored for word in (b"line", b"draft", b"note", b"persona"))
    assert send(server, "POST /sessions/e/messages", "add", messages=added).status_code == 409
    assert send(server, patch, "second", content="seconddraft").status_code == 409
    assert server.said("e") == ["keptline", "keptdraft"]


@pytest.mark.slow
def test_an_edit_erases_the_constraint_that_spelt_out_the_reply(server, tmp_path):
    server.put(uuid="c")
    schema = {"type": "json_schema", "name": "pick", "schema": {"enum": ["pickedword"]}}
    send(server, "POST /chat", uuid="c", query="Choose.", choices=["pickedword"])
    send(server, "POST /v1/responses", conversation="c", input="Again.", text={"format": schema})
    for reply in server.get("/sessions/c")["messages"][2::2]:
        assert "pickedword" in reply["content"]
        send(server, f"PATCH /sessions/c/messages/{reply['id']}", content="new")
    assert b"pickedword" not in stored_after_backup(server.folder, tmp_path / "backup.db")


@pytest.mark.slow
def test_a_change_that_removes_no_text_keeps_the_stored_response(server):
    server.put(uuid="k")
    turn = {"uuid": "k", "query": "«A long reply.»", "max_length": 3}
    reply = send(server, "POST /chat", "kept", **turn).json()
    assert send(server, "POST /sessions/k/continue").is_success
    assert send(server, f"PATCH /sessions/k/messages/{reply['reply_id']}", metadata=1).is_success
    assert send(server, "POST /chat", "kept", **turn).json() == reply


@pytest.mark.slow
def test_responses_and_branches_are_erased_once_no_conversation_holds_them(server, tmp_path):
    def respond(word, previous=None):
        body = {"input": f"«{word}»", "previous_response_id": previous}
        return send(server, "POST /v1/responses", **body).json()["id"]

    def left():
        stored = stored_after_backup(server.folder, tmp_path / "backup.db")
        return {word.decode() for word in re.findall(b"(root|trunk|branch)word", stored)}

    root = respond("rootword")
    trunk, branch = respond("trunkword", root), respond("branchword", root)
    assert left() == {"root", "trunk", "branch"}
    for message in server.get(f"/sessions/{root}")["messages"][2:]:
        send(server, f"PATCH /sessions/{root}/messages/{message['id']}", content="new")
    assert left() == {"root", "branch"} and respond("on", trunk)
    send(server, f"DELETE /sessions/{root}")
    assert left() == {"root", "branch"}
    send(server, f"DELETE /v1/responses/{branch}")
    assert left() == set()


@pytest.mark.slow
def test_a_clean_stop_erases_what_was_deleted_before_a_kill(tmp_path):
    with Server(tmp_path, command=RECITING) as server:
        for uuid in ("gone", "kept"):
            server.put(uuid=uuid)
            send(server, "POST /chat", uuid, uuid=uuid, query=f"«{uuid}word»")
        send(server, "DELETE /sessions/gone")
        os.kill(server.worker_pid, signal.SIGKILL)
        server.process.wait(60)
    with Server(tmp_path, command=RECITING) as server:
        assert server.stop() == 0
    assert b"goneword" not in folder_bytes(tmp_path) and b"keptword" in folder_bytes(tmp_path)


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(erasure, "INTERVAL_SECONDS", 0.02)


def test_expired_text_is_erased_in_the_background(eager, make_bot):
    bot = make_bot()
    bot.put(("user", "expiredword"))
    folder = bot.service.store.path.parent
    with bot.service.store._file.writing() as db:
        db.execute("UPDATE conversations SET updated = '2000-01-01'")
    assert b"expiredword" in folder_bytes(folder)
    make_bot(expire_after="30d")
    eventually(lambda: b"expiredword" not in folder_bytes(folder))


def test_another_programs_snapshot_delays_erasure_and_stays_whole(store):
    name = store.fill("a", ["heldword"])
    with closing(sqlite3.connect(store.path)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM messages").fetchall()
        store.delete(name)
        assert not store._file.empty_log()
        assert reader.execute("SELECT content FROM messages").fetchall() == [("heldword",)]
    assert store._file.empty_log() and b"heldword" not in folder_bytes(store.path.parent)


def test_a_write_that_slips_into_a_checkpoint_stays_in_the_log_for_the_next(store, monkeypatch):
    store.fill("a", ["Hi"])
    truncate = WriteAheadLog.truncate

    def after_another_programs_write(log, deadline):
        query(store.path, "UPDATE messages SET name = 'latecomer'")
        return truncate(log, deadline)

    with monkeypatch.context() as patch:
        patch.setattr(WriteAheadLog, "truncate", after_another_programs_write)
        assert not store._file.empty_log()
    assert b"latecomer" not in store.path.read_bytes()
    assert store._file.empty_log() and b"latecomer" in store.path.read_bytes()


@pytest.mark.slow
def test_no_copy_stays_where_sqlite_has_moved_rows_between_pages(store):
    """`secure_delete` alone fails this."""
    rng, numbers = random.Random(0), iter(range(10**6))

    def text():
        return f"m{next(numbers)}x " * rng.choice([1, 3, 10, 30, 100, 700])

    with store._file._connection() as db:
        db.execute("PRAGMA synchronous = OFF")
    names = [store.fill(str(n), []) for n in range(12)]
    for _ in range(1500):
        name, action = rng.choice(names), rng.random()

        def change(editor, action=action):
            newest = editor.last(30)
            if action < 0.6 or not newest:
                editor.append(Message("user", text()) for _ in range(2))
            elif action < 0.8:
                editor.edit(rng.choice(newest).id, {"content": text()})
            else:
                editor.remove([rng.choice(newest)])

        store.change(name, change, None)
    while len(names) > 1:
        store.delete(names.pop())
        assert erasure.erase_now(store._file)
        held = {m.content.partition(" ")[0] for name in names for m in store.messages(name)[1:]}
        found = re.findall(rb"m\d+x", folder_bytes(store.path.parent))
        assert {word.decode() for word in set(found)} == held
    assert query(store.path, "PRAGMA integrity_check") == [("ok",)]


def test_a_start_erases_leftovers_that_no_log_lists_from_every_kind_of_page(store):
    """After a crash, any reader may copy the log back. SQLite leaves such rows by chance."""
    for number in range(40):
        store.fill(f"{number} " * 200, ["word " * 100])
    store.close()
    data, kinds = bytearray(store.path.read_bytes()), set()
    for page in range(4096, len(data), 4096):
        kind, cells, content = struct.unpack_from(">BxxHH", data, page)
        if kind in (2, 5, 10, 13) and content > 12 + 2 * cells + 8:
            data[page + content - 8 : page + content] = b"leftover"
            kinds.add(kind)
    assert len(kinds) == 4  # Interior pages and leaves, of tables and of indexes.
    store.path.write_bytes(data)
    Store(store.path.parent).close()
    assert b"leftover" not in store.path.read_bytes()
    assert query(store.path, "PRAGMA integrity_check") == [("ok",)]


def test_the_scrub_spares_the_pointer_maps_of_auto_vacuum(store):
    store.close()
    with closing(sqlite3.connect(store.path)) as db:
        db.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
    with closing(HandyStore(store.path.parent)) as again:
        again.delete(again.fill("a", ["word " * 2000] * 900))
    assert query(store.path, "PRAGMA integrity_check") == [("ok",)]


def test_an_import_erases_what_it_replaces(store):
    store.fill("a", ["replacedword"])
    record = {"uuid": "a", "messages": [{"role": "user", "content": "new"}]}
    run(store.path.parent, "import", "-", "--if-taken", "replace", input=json.dumps(record))
    assert b"replacedword" not in folder_bytes(store.path.parent)
    assert [message.content for message in store.messages(ConversationId("a"))] == ["new"]


@pytest.fixture
def older(tmp_path):
    """A released database with an edited reply, and a message deleted without `secure_delete`."""
    (folder := tmp_path / "older").mkdir()
    shutil.copy(RELEASED, folder)
    with closing(sqlite3.connect(folder / "sessions.db")) as db:
        db.executescript(
            """
            PRAGMA secure_delete = OFF;
            UPDATE receipts SET created = '9999';
            INSERT INTO messages (conversation_id, position, role, content, created)
            VALUES (1, 99, 'user', replace(hex(zeroblob(2000)), '0', 'zzolderword '), '2026');
            DELETE FROM messages WHERE position = 99;
            """
        )
    assert len(set(OLDER_TEXT.findall(folder_bytes(folder)))) == 2
    return folder


def test_the_upgrade_erases_what_an_older_release_deleted(older):
    Store(older).close()
    assert not OLDER_TEXT.search(folder_bytes(older))


def test_the_upgrade_erases_the_old_text_of_a_response_whose_reply_was_edited(older):
    def outputs():
        sql = "SELECT json_extract(response, '$.body.output') FROM messages WHERE response NOT NULL"
        return [output for (output,) in query(older / "sessions.db", f"{sql} ORDER BY id")]

    first = "SELECT min(id) FROM messages WHERE response NOT NULL"
    query(older / "sessions.db", f"UPDATE messages SET content = 'new' WHERE id = ({first})")
    _, *others = outputs()
    Store(older).close()
    assert others and outputs() == ["[]", *others]


def test_records_past_their_day_are_deleted(older):
    query(older / "sessions.db", "UPDATE receipts SET created = '2000' WHERE key != 'undo'")
    Store(older).close()
    assert query(older / "sessions.db", "SELECT key FROM receipts") == [("undo",)]
