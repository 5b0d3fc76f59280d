"""Export and import. Both work on the data folder, with or without a running server.

The keys of an export are written out here and read in `schemas/import_file.py`. They are a
released format, so renaming a field of a record must not change them.
"""

import json
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, Literal

from sqlite_utils import Database

from sessions.conversation.records import Conversation, Message, Window
from sessions.conversation.schemas.import_file import VERSION, Imported
from sessions.conversation.store import idempotency, rows
from sessions.conversation.store.database import DatabaseFile, require_database
from sessions.conversation.store.history import History, insert_copy
from sessions.errors import StartError

IfTaken = Literal["fail", "skip", "replace"]
"""What an import does with a conversation whose uuid already exists."""


def export(folder: Path, out: IO[bytes], owner: str | None = None) -> int:
    """Write a consistent snapshot as JSON Lines, and return the number of conversations."""
    require_database(folder)
    sql = "SELECT * FROM conversations WHERE coalesce(?, owner) = owner ORDER BY id"
    count = 0
    with closing(DatabaseFile(folder, serving=False)) as file, file.reading() as db:
        try:
            for row in db.query(sql, (owner,)):
                out.writelines(_line(row["owner"], History(db, rows.to_conversation(row))))
                count += 1
            out.flush()
        except BrokenPipeError:  # A reader such as `head` has closed the pipe: click exits quietly.
            raise
        except OSError as error:
            raise StartError(f"Cannot write the export: {error.strerror}.") from None
    return count


def _line(owner: str, history: History) -> Iterator[bytes]:
    """One conversation's line, in pieces, so that only one message is in memory at a time."""
    head = _encode(_conversation_json(owner, history.conversation))
    yield head.removesuffix(b"}") + b', "messages": ['
    separator = b""
    for message in history.read():
        yield separator + _encode(_message_json(message))
        separator = b", "
    yield b"]}\n"


def _conversation_json(owner: str, conversation: Conversation) -> dict[str, object]:
    return {
        "version": VERSION,
        "owner": owner,
        "uuid": conversation.uuid,
        "format": {
            "template": conversation.format.template,
            "affixes": rows.affixes_json(conversation.format.affixes),
        },
        "settings": conversation.settings,
        "overflow": conversation.overflow,
        "tools": conversation.tools,
        "created": conversation.created,
        "updated": conversation.updated,
        "window": _window_json(conversation.window),
    }


def _window_json(window: Window | None) -> dict[str, object] | None:
    if window is None:
        return None
    return {"start": window.start, "date": window.date, "key": window.key}


def _message_json(message: Message) -> dict[str, object]:
    exported = {
        "role": message.role,
        "content": message.content,
        "name": message.name,
        "position": message.position,
        "tool_calls": message.tool_calls,
        "tool_call_id": message.tool_call_id,
        "id": message.id,
        "created": message.created,
        "metadata": message.metadata,
        "query_id": message.query_id,
        "stats": message.stats,
        "reasoning": message.reasoning,
        "response": message.response,
    }
    return {key: value for key, value in exported.items() if value is not None}


def _encode(value: object) -> bytes:
    # ASCII, so that no text can break a line or send an escape code to a terminal.
    return json.dumps(value).encode()


def import_all(folder: Path, records: Iterable[Imported], if_taken: IfTaken) -> tuple[int, int]:
    """Import in one transaction. Returns how many conversations were stored, and skipped."""
    file = DatabaseFile(folder, serving=False)
    with closing(file), tempfile.TemporaryFile(dir=folder) as validated:
        # Validate the whole input first, to keep short the transaction that blocks a server.
        count = 0
        for record in records:
            pickle.dump(record, validated)
            count += 1
        validated.seek(0)
        with file.writing() as db:
            stored = _store(db, (pickle.load(validated) for _ in range(count)), if_taken)
    return stored, count - stored


def _store(db: Database, records: Iterable[Imported], if_taken: IfTaken) -> int:
    """Insert `records`, and return how many were not skipped."""
    highest_conversation_id = rows.highest_id(db, "conversations")
    highest_message_id = rows.highest_id(db, "messages")
    stored = 0
    for location, conversation_id, conversation, messages in records:
        if old := rows.find_conversation(db, conversation_id):
            if old.id > highest_conversation_id:  # This import has inserted it.
                raise StartError(f"{location} repeats the uuid {old.uuid!r}. Give each its own.")
            if if_taken == "fail":
                raise StartError(
                    f"{location} has the uuid {old.uuid!r}, which is taken. "
                    "Add --if-taken skip or --if-taken replace."
                )
            if if_taken == "skip":
                continue
            rows.delete_conversation(db, old.id)
            idempotency.drop_for(db, conversation_id)
        keep_ids = _ids_are_unused(db, [message.id for message in messages], highest_message_id)
        insert_copy(db, conversation_id.owner, conversation, messages, keep_ids=keep_ids)
        stored += 1
    return stored


def _ids_are_unused(db: Database, ids: list[int], highest_before_import: int) -> bool:
    """Whether message `ids` are distinct, and this database can never have assigned any."""
    if min(ids, default=0) <= highest_before_import or len(set(ids)) < len(ids):
        return False
    sql = "SELECT 1 FROM messages WHERE id IN (SELECT value FROM json_each(?))"
    return not db.execute(sql, (json.dumps(ids),)).fetchone()
