"""Forks, imports and deletions that take many transactions, and what happens between those."""

import json
from contextlib import contextmanager

import pytest

from sessions.errors import Busy, Conflict, UnknownConversation
from sessions.records import ConversationId, Format, Message, timestamp
from sessions.store.sqlite import bulk, database, erasure
from sessions.store.sqlite.database import DatabaseFile
from sessions.stored_response import StoredResponse
from tests.support.database import folder_bytes, query, run

COPY = ConversationId("copy")
TURNS = [
    Message(role, f"{role} {n}", id=2 * n + 1 + is_reply, query_id=2 * n + 1 if is_reply else None)
    for n in range(20)
    for is_reply, role in enumerate(["user", "assistant"])
]


@pytest.fixture
def between(monkeypatch):
    """Makes batches small. Each function in this list is called after one batch, in order."""
    monkeypatch.setattr(bulk, "BATCH_BYTES", 7000)
    monkeypatch.setattr(database, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(erasure, "INTERVAL_SECONDS", 600)
    writing_batch, actions = DatabaseFile.writing_batch, []

    @contextmanager
    def then_act(file):
        with writing_batch(file) as db:
            yield db
        if actions:
            actions.pop(0)()

    monkeypatch.setattr(DatabaseFile, "writing_batch", then_act)
    yield actions
    assert actions == []


def shape(messages):
    """Each message's text, with the text of its query."""
    contents = {message.id: message.content for message in messages}
    return [(message.content, contents.get(message.query_id)) for message in messages]


def record(uuid, first_id=0):
    messages = [
        {"role": "user", "content": f"imported {n}", "id": first_id and first_id + n}
        for n in range(20)
    ]
    return json.dumps({"uuid": uuid, "messages": messages}) + "\n"


def rows_after_purge(store):
    assert erasure.erase_now(store._file)
    tables = ("conversations", "messages", "words")
    return [query(store.path, f"SELECT count(*) FROM {table}")[0][0] for table in tables]


@pytest.mark.parametrize("length", [1, 7, 8, 40])
def test_a_fork_is_whole_although_others_write_meanwhile(between, store, length):
    source, other = store.fill("source", TURNS), store.fill("other", [])
    if length == 40:
        between += [lambda: store.change(other, lambda e: e.append(TURNS[:1]), None)] * 5
    store.fork(source, COPY, store.messages(source)[length - 1].id, None)
    assert shape(store.messages(COPY)) == shape(TURNS[:length])
    assert store.matching("default", 1, None, "user 0").found[0].conversation.uuid != "source"


def test_a_fork_in_progress_is_neither_seen_nor_purged(between, store, tmp_path):
    source, folder = store.fill("source", TURNS), store.path.parent

    def look():
        assert query(store.path, "SELECT count(*) FROM conversations") == [(2,)]
        assert store.uuids() == ["source"] and store.unchanged_since(timestamp()) == [source]
        assert len(run(folder, "export").stdout.splitlines()) == 1
        assert "Wrote 1 conversation " in run(folder, "backup", tmp_path / "backup.db").output
        assert query(tmp_path / "backup.db", "SELECT count(*) FROM words") == [(40,)]
        assert not bulk.purge(store._file)

    between.append(look)
    store.fork(source, COPY, None, None)
    assert shape(store.messages(COPY)) == shape(TURNS)


@pytest.mark.parametrize(
    "meanwhile, error, left",
    [
        (lambda store: store.delete(ConversationId("source")), UnknownConversation, [0, 0, 0]),
        (lambda store: store.fill("source", ["new"]), Busy, [1, 1, 1]),
        (
            lambda store: store.change(ConversationId("source"), lambda e: e.undo(), None),
            Busy,
            [1, 38, 38],
        ),
        (lambda store: store.fill("copy", ["first"]), Conflict, [2, 41, 41]),
    ],
)
def test_a_fork_that_is_overtaken_leaves_nothing(between, store, meanwhile, error, left):
    source = store.fill("source", TURNS)
    between.append(lambda: meanwhile(store))
    with pytest.raises(error):
        store.fork(source, COPY, None, None)
    assert rows_after_purge(store) == left


def test_a_branch_of_a_long_chain_is_copied_and_deleted_in_batches(between, store):
    def add(id, previous, messages):
        last = Message(
            "assistant", id, position=len(messages), response=StoredResponse(id, None, {})
        )
        store.add_response(
            ConversationId(id), previous, Format("model"), [*messages, last], id, None
        )

    add("root", None, [m._replace(position=n) for n, m in enumerate(TURNS)])
    add("trunk", "root", [])
    between.append(lambda: store.delete_response("default", "trunk"))
    add("branch", "root", [])
    assert [m.content for m in store.messages(ConversationId("branch"))[-2:]] == ["root", "branch"]
    assert store.delete_response("default", "branch") == ConversationId("branch")
    assert rows_after_purge(store) == [1, 41, 41]


def test_a_long_conversation_is_gone_at_once_and_purged_later(between, store, tmp_path):
    store.delete(store.fill("a", ["longword"] * 40))
    assert store.uuids() == [] and query(store.path, "SELECT count(*) FROM messages") == [(33,)]
    assert [m.content for m in store.messages(store.fill("a", ["new"]))] == ["new"]
    run(store.path.parent, "backup", tmp_path / "backup.db")
    assert b"longword" not in folder_bytes(store.path.parent) + folder_bytes(tmp_path)
    assert rows_after_purge(store) == [1, 1, 1]


def test_an_interrupted_import_keeps_its_ids_the_second_time(between, store):
    def interrupt():
        raise KeyboardInterrupt

    between.append(interrupt)
    assert run(store.path.parent, "import", "-", input=record("a", 1)).exit_code
    assert not run(store.path.parent, "import", "-", input=record("a", 1)).exit_code
    assert [m.id for m in store.messages(ConversationId("a"))] == list(range(1, 21))


def test_an_import_into_a_new_database_keeps_its_ids_while_a_server_assigns_others(between, store):
    other = ConversationId("other")

    def append():
        if not store.uuids():
            store.fill("other", [])
        assert store.uuids() == ["other"]
        store.change(other, lambda editor: editor.append(TURNS[:1]), None)

    between += [append] * 4
    result = run(store.path.parent, "import", "-", input=record("a", 10) + record("b", 30))
    assert result.output == "Imported 2 conversations.\n"
    imported = [m.id for uuid in "ab" for m in store.messages(ConversationId(uuid))]
    assert imported == list(range(10, 50))
    assert [m.id for m in store.messages(other)] == [50, 51, 52, 53, 54]


@pytest.mark.parametrize(
    "if_taken, output, left",
    [
        ("fail", "Nothing was imported", [1, 1, 1]),
        ("skip", "Imported 1 conversation, and skipped 1", [2, 21, 21]),
        ("replace", "Imported 2 conversations", [2, 40, 40]),
    ],
)
def test_a_uuid_that_is_taken_during_an_import(between, store, if_taken, output, left):
    between.append(lambda: store.fill("a", ["first"]))
    data = record("a") + record("b")
    result = run(store.path.parent, "import", "-", "--if-taken", if_taken, input=data)
    assert output in result.output and rows_after_purge(store) == left


@pytest.mark.parametrize("owner", ["=deleted", "=staged x"])
def test_an_import_cannot_name_a_hidden_owner(tmp_path, owner):
    result = run(tmp_path, "import", "-", "--owner", owner, input=record("a"))
    assert "owner should be" in result.stderr
