"""Export and import, on the data folder, beside a running server or without one."""

import json
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import IO, Literal

from sqlite_utils import Database

from sessions.conversation.schemas.import_file import VERSION, Imported
from sessions.conversation.store import idempotency, rows
from sessions.conversation.store.database import DatabaseFile, require_database
from sessions.conversation.store.history import History, insert_copy
from sessions.errors import StartError

IfTaken = Literal["fail", "skip", "replace"]


def export(folder: Path, out: IO[bytes], owner: str | None = None) -> int:
    """One consistent moment, written a message at a time. Returns the number of conversations."""
    require_database(folder)
    count, sql = 0, "SELECT * FROM conversations WHERE coalesce(?, owner) = owner ORDER BY id"
    with closing(DatabaseFile(folder, serving=False)) as file, file.reading() as db:
        try:
            for row in db.query(sql, (owner,)):
                out.writelines(_line(row["owner"], History(db, rows.to_conversation(row))))
                count += 1
            out.flush()
        except BrokenPipeError:  # Its reader, such as `head`, has had enough.
            raise
        except OSError as error:
            raise StartError(f"Cannot write the export: {error.strerror}.") from None
    return count


def _line(owner: str, history: History) -> Iterator[bytes]:
    head = {"version": VERSION, "owner": owner, **asdict(history.conversation)}
    del head["id"], head["message_count"]
    yield _encode(head)[:-1] + b', "messages": ['
    for n, message in enumerate(history.read()):
        yield b", " * bool(n) + _encode(message.as_json(hidden=()))
    yield b"]}\n"


def import_all(folder: Path, records: Iterable[Imported], if_taken: IfTaken) -> tuple[int, int]:
    """All or nothing. Returns how many conversations were stored, and how many skipped."""
    file, count = DatabaseFile(folder, serving=False), 0
    # Read to the end first: a server cannot store a turn while the database is being written.
    with closing(file), tempfile.TemporaryFile(dir=folder) as checked:
        for record in records:
            pickle.dump(record, checked)
            count += 1
        checked.seek(0)
        with file.writing() as db:
            stored = sum(_store(db, (pickle.load(checked) for _ in range(count)), if_taken))
    return stored, count - stored


def _store(db: Database, records: Iterable[Imported], if_taken: IfTaken) -> Iterator[bool]:
    last = dict(db.execute("SELECT name, seq FROM sqlite_sequence").fetchall())
    for place, conversation_id, conversation, messages in records:
        if old := rows.find_conversation(db, conversation_id):
            if old.id > last.get("conversations", 0):
                raise StartError(
                    f"{place} repeats the uuid {conversation_id.uuid!r}. Give each its own."
                )
            if if_taken == "fail":
                raise StartError(
                    f"{place} has the uuid {conversation_id.uuid!r}, which is taken. "
                    "Add --if-taken skip or --if-taken replace."
                )
            if if_taken == "skip":
                yield False
                continue
            db.execute("DELETE FROM conversations WHERE id = ?", (old.id,))
            idempotency.drop_for(db, conversation_id)
        ids = [message.id for message in messages]
        keep_ids = _are_new(db, ids, last.get("messages", 0))
        insert_copy(db, conversation_id.owner, conversation, messages, keep_ids=keep_ids)
        yield True


def _are_new(db: Database, ids: list[int], last_used: int) -> bool:
    """Messages keep their ids, unless this database may have given one of them out."""
    if min(ids, default=0) <= last_used or len(set(ids)) < len(ids):
        return False
    sql = "SELECT 1 FROM messages WHERE id IN (SELECT value FROM json_each(?))"
    return not db.execute(sql, (json.dumps(ids),)).fetchone()


def _encode(value: object) -> bytes:
    # ASCII, so that no text can break a line or send an escape code to a terminal.
    return json.dumps(value).encode()
