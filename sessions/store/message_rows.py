"""Converting messages to and from SQL rows. As in `rows`, the names are the database format."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

from sqlite_utils import Database

from sessions.pictures.picture import Picture
from sessions.records import (
    Message,
)
from sessions.store import pictures
from sessions.store.rows import from_json, highest_id, insert, to_json
from sessions.store.search.words import other_words_of, words_of
from sessions.stored_response import StoredResponse

PROMPT_COLUMNS = (
    "role, content, name, position, tool_calls, tool_call_id, reasoning, speaker, id, images"
)
"""The columns that rendering a prompt needs, in the order that `to_prompt_message` reads."""

MESSAGE_COLUMNS = (
    f"{PROMPT_COLUMNS}, created, metadata, query_id, stats, response, pinned, provenance"
)
"""All columns of a message, in the order that `to_message` reads."""

MIN_POSITION = -(2**63)
MAX_POSITION = 2**63 - 1

_ROWS_PER_INSERT = 200


def to_prompt_message(row: Sequence[Any]) -> Message:
    role, content, name, position, tool_calls, tool_call_id, reasoning, speaker, id, images = row
    # By position, which is faster: a prompt reads hundreds of rows on every turn.
    calls = from_json(tool_calls)
    return Message(
        role,
        content,
        name,
        position,
        calls,
        tool_call_id,
        id,
        reasoning=reasoning,
        speaker=speaker,
        images=_to_pictures(images) if images else (),
    )


def to_message(row: Sequence[Any]) -> Message:
    role, content, name, position, tool_calls, tool_call_id, reasoning, speaker, *rest = row
    message_id, images, created, metadata, query_id, stats, response, pinned, provenance = rest
    return Message(
        role=role,
        content=content,
        name=name,
        position=position,
        tool_calls=from_json(tool_calls),
        tool_call_id=tool_call_id,
        id=message_id,
        created=created,
        metadata=from_json(metadata),
        query_id=query_id,
        stats=from_json(stats),
        reasoning=reasoning,
        response=_to_response(from_json(response)),
        pinned=bool(pinned),
        provenance=from_json(provenance),
        speaker=speaker,
        images=_to_pictures(images) if images else (),
    )


def _to_pictures(stored: str) -> list[Picture]:
    return [Picture(p["id"], p["type"], p["width"], p["height"]) for p in from_json(stored)]


def read_messages(
    db: Database,
    conversation_row_id: int,
    start: int,
    end: int,
    order: str = "ASC",
    count: int = -1,
    *,
    whole: bool = True,
) -> Generator[Message, None, None]:
    """Yield up to `count` messages (-1: all) from position `start` to before `end`.

    With `whole=False`, only the fields that a prompt needs are read.
    """
    found = db.execute(
        f"SELECT {MESSAGE_COLUMNS if whole else PROMPT_COLUMNS} FROM messages"
        " WHERE conversation_id = ? AND position >= ? AND position < ?"
        f" ORDER BY position {order} LIMIT ?",
        (conversation_row_id, start, end, count),
    )
    with closing(found):
        yield from map(to_message if whole else to_prompt_message, found)


def response_column(response: StoredResponse | None) -> str | None:
    return to_json(response and response._asdict())


def _to_response(stored: Any) -> StoredResponse | None:
    return StoredResponse(stored["id"], stored["window_start"], stored["body"]) if stored else None


def key_condition(key: str | int) -> str:
    """The SQL that finds a message by an index, given its id or that of its stored response."""
    if isinstance(key, int):
        return "messages.id = ?"
    return "response IS NOT NULL AND json_extract(response, '$.id') = ?"


def find_message(db: Database, owner: str, key: str | int) -> tuple[str, Message] | None:
    """The uuid of the owner's conversation that has this message, and the message."""
    columns = ", ".join(f"messages.{name}" for name in MESSAGE_COLUMNS.split(", "))
    row = db.execute(
        f"SELECT uuid, {columns} FROM messages CROSS JOIN conversations"
        f" WHERE {key_condition(key)} AND conversations.id = conversation_id AND owner = ?",
        (key, owner),
    ).fetchone()
    return (row[0], to_message(row[1:])) if row else None


def _message_row(conversation_row_id: int, message: Message) -> dict[str, Any]:
    return {
        "id": message.id,
        "conversation_id": conversation_row_id,
        "position": message.position,
        "role": message.role,
        "content": message.content,
        "name": message.name,
        "metadata": to_json(message.metadata),
        "tool_calls": to_json(message.tool_calls),
        "tool_call_id": message.tool_call_id,
        "reasoning": message.reasoning,
        "query_id": message.query_id,
        "stats": to_json(message.stats),
        "response": response_column(message.response),
        "created": message.created,
        "pinned": message.pinned,
        "provenance": to_json(message.provenance),
        "speaker": message.speaker,
        "images": to_json([picture.as_json() for picture in message.images] or None),
    }


def _words_row(message: Message) -> dict[str, Any]:
    others = other_words_of(message.name, message.tool_calls)
    return {"message_id": message.id, "words": words_of(message.content), "others": others}


def reserve_message_ids(db: Database, highest: int) -> None:
    """Make sure that no id up to `highest` is assigned to a new message."""
    _set_highest_message_id(db, max(highest, highest_id(db, "messages")))


def release_message_ids(db: Database, reserved: range) -> None:
    """Undo a reservation, unless one of its ids is in use or a later id has been assigned."""
    is_used = db.execute("SELECT 1 FROM messages WHERE id >= ?", (reserved.start,)).fetchone()
    if reserved and not is_used and highest_id(db, "messages") == reserved[-1]:
        _set_highest_message_id(db, reserved.start - 1)


def _set_highest_message_id(db: Database, highest: int) -> None:
    db.execute("DELETE FROM sqlite_sequence WHERE name = 'messages'")
    db.execute("INSERT INTO sqlite_sequence (name, seq) VALUES ('messages', ?)", (highest,))


def insert_messages(db: Database, conversation_row_id: int, messages: Iterable[Message]) -> None:
    """Insert messages that have their `id` and `created`, and their words for the search."""
    remaining = iter(messages)
    while batch := list(islice(remaining, _ROWS_PER_INSERT)):
        insert(db, "messages", [_message_row(conversation_row_id, each) for each in batch])
        insert(db, "words", [_words_row(each) for each in batch])
        for message in batch:
            if message.images:
                pictures.keep(db, conversation_row_id, message)


def update_message(db: Database, message_id: int, **columns: Any) -> None:
    """Set `columns`. New text also replaces the message's words for the search."""
    assignments = ", ".join(f"{name} = ?" for name in columns)
    db.execute(f"UPDATE messages SET {assignments} WHERE id = ?", (*columns.values(), message_id))
    if columns.keys() & {"content", "tool_calls"}:
        row = db.execute(f"SELECT {PROMPT_COLUMNS} FROM messages WHERE id = ?", (message_id,))
        sql = "UPDATE words SET words = :words, others = :others WHERE message_id = :message_id"
        db.execute(sql, _words_row(to_prompt_message(row.fetchone())))
