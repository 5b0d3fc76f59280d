"""Between the records and their rows."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import chain, islice
from typing import Any

from sqlite_utils import Database

from sessions.conversation.records import (
    Affixes,
    Conversation,
    ConversationId,
    Format,
    Message,
    Window,
    timestamp,
)

MESSAGE_COLUMNS = ", ".join(Message._fields)

_JSON_COLUMNS = ("tool_calls", "metadata", "stats", "response")
_ROWS_AT_ONCE = 200


def to_json(value: object) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False)


def find_conversation(db: Database, conversation_id: ConversationId) -> Conversation | None:
    rows = list(
        db.query("SELECT * FROM conversations WHERE owner = ? AND uuid = ?", conversation_id.key)
    )
    return to_conversation(rows[0]) if rows else None


def to_conversation(row: Mapping[str, Any]) -> Conversation:
    affixes = None
    if row["affixes"]:
        strings = json.loads(row["affixes"])
        affixes = Affixes(**strings | {"stop": tuple(strings["stop"])})
    window = Window(row["window_start"], row["window_date"], row["window_key"])
    return Conversation(
        format=Format(row["template"], affixes),
        settings=json.loads(row["settings"]),
        tools=json.loads(row["tools"] or "[]"),
        window=window if window.key else None,
        **{k: row[k] for k in ("id", "uuid", "overflow", "created", "updated", "message_count")},
    )


def to_message(row: Sequence[Any]) -> Message:
    """From `MESSAGE_COLUMNS`, or the first of them."""
    message = Message(*row)
    decoded = {name: json.loads(text) for name in _JSON_COLUMNS if (text := getattr(message, name))}
    return message._replace(**decoded) if decoded else message


def description(conversation: Conversation) -> dict[str, object]:
    """The columns that a PUT sets."""
    affixes = conversation.format.affixes
    return {
        "uuid": conversation.uuid,
        "template": conversation.format.template,
        "affixes": to_json(affixes and asdict(affixes)),
        "settings": to_json(conversation.settings),
        "overflow": conversation.overflow,
        "tools": to_json(conversation.tools or None),
    }


def window_columns(window: Window | None) -> dict[str, object]:
    return {f"window_{name}": getattr(window, name, None) for name in ("start", "date", "key")}


def insert_conversation(db: Database, owner: str, conversation: Conversation) -> int:
    now = timestamp()
    times = {"created": conversation.created or now, "updated": conversation.updated or now}
    row = description(conversation) | window_columns(conversation.window) | times
    return _insert(db, "conversations", [row | {"owner": owner}])


def update_conversation(db: Database, conversation_id: int, **columns: object) -> None:
    """Also marks it as used."""
    columns["updated"] = timestamp()
    sql = f"UPDATE conversations SET {' = ?, '.join(columns)} = ? WHERE id = ?"
    db.execute(sql, (*columns.values(), conversation_id))


def last_message_id(db: Database) -> int:
    """The highest that was ever given out."""
    sql = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'messages'"
    return int(db.execute(sql).fetchone()[0])


def insert_message(db: Database, conversation_id: int, message: Message) -> Message:
    """It gets a new id and the present time, unless it has its own."""
    row = _message_row(conversation_id, message, timestamp())
    return message._replace(id=_insert(db, "messages", [row]), created=row["created"])


def insert_messages(db: Database, conversation_id: int, messages: Iterable[Message]) -> None:
    """Many in each statement, as the search index is written out at the end of every one."""
    now = timestamp()
    rows = (_message_row(conversation_id, message, now) for message in messages)
    while some := list(islice(rows, _ROWS_AT_ONCE)):
        _insert(db, "messages", some)


def _message_row(conversation_id: int, message: Message, now: str) -> dict[str, Any]:
    row = message._asdict() | {name: to_json(getattr(message, name)) for name in _JSON_COLUMNS}
    row.update(
        conversation_id=conversation_id, id=message.id or None, created=message.created or now
    )
    return row


def _insert(db: Database, table: str, rows: Sequence[Mapping[str, object]]) -> int:
    """Plain SQL: the table methods look the schema up on every call. Returns the last id."""
    places = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * len(rows))
    sql = f"INSERT INTO {table} ({', '.join(rows[0])}) VALUES {places}"
    return int(db.execute(sql, [*chain.from_iterable(row.values() for row in rows)]).lastrowid or 0)
