"""Conversations in SQLite, one row per message."""

import json
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from sqlite_utils import Database

from sessions.conversation import receipts
from sessions.conversation.database import DatabaseFile
from sessions.conversation.receipts import Once
from sessions.conversation.records import (
    Address,
    Affixes,
    Conversation,
    Format,
    Message,
    Put,
    Reply,
    Window,
    timestamp,
)
from sessions.errors import UnknownConversation

_FIRST = -(2**63)
_MESSAGE_OVERHEAD = 8  # Characters that even an empty message is taken to cost.


class History:
    """One conversation's messages, inside one transaction."""

    def __init__(self, db: Database, conversation: Conversation) -> None:
        self._db = db
        self.conversation = conversation
        with closing(self._read(_FIRST, "ASC")) as messages:
            self.system = list(takewhile(lambda message: message.role == "system", messages))
            """The leading system messages."""
        self._after_system = self.system[-1].position + 1 if self.system else _FIRST

    def newest(self, start: int | None, characters: int) -> tuple[list[Message], bool]:
        """The newest messages from `start` on, oldest first, and whether they are all of them.

        Reading ends at a user message once `characters` are passed. It skips ids and metadata.
        """
        found: list[Message] = []
        since = self._after_system if start is None else start
        with closing(self._read(since, "DESC", whole=False)) as messages:
            for message in messages:
                if characters < 0 and found and found[-1].role == "user":
                    return found[::-1], False
                found.append(message)
                characters -= len(message.content) + _MESSAGE_OVERHEAD
        return found[::-1], True

    def last(self, count: int) -> list[Message]:
        """The newest messages after the leading system ones, oldest first."""
        return list(self._read(self._after_system, "DESC", count))[::-1]

    def page(self, start: int | None, count: int) -> list[Message]:
        return list(self._read(_FIRST if start is None else start, "ASC", count))

    def awaits_reply(self) -> bool:
        with closing(self._read(self._after_system, "DESC", whole=False)) as messages:
            return next((m.role for m in messages if m.role != "system"), None) == "user"

    def next_position(self) -> int:
        return _next_position(self._db, self.conversation.id)

    def _read(
        self, start: int, order: str, count: int = -1, *, whole: bool = True
    ) -> Generator[Message, None, None]:
        rest = "id, created, metadata" if whole else "0, '', NULL"
        rows = self._db.execute(
            f"SELECT role, content, name, position, {rest}"
            " FROM messages WHERE conversation_id = ? AND position >= ?"
            f" ORDER BY position {order} LIMIT ?",
            (self.conversation.id, start, count),
        )
        with closing(rows):
            for message in map(Message._make, rows):
                stored = message.metadata
                yield message._replace(metadata=json.loads(stored)) if stored else message


class Store:
    def __init__(self, folder: Path) -> None:
        self._file = DatabaseFile(folder)
        self.path = self._file.path

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def history(self, address: Address) -> Iterator[History]:
        with self._file.reading() as db:
            if not (conversation := _find(db, address)):
                raise UnknownConversation(address.uuid)
            yield History(db, conversation)

    def recent(self, owner: str, count: int, before: tuple[str, int] | None) -> list[Conversation]:
        """Last used first. `before` is the (updated, id) at which the previous page ended."""
        with self._file.reading() as db:
            rows = db.query(
                "SELECT * FROM conversations WHERE owner = ? AND (updated, id) < (?, ?)"
                " ORDER BY updated DESC, id DESC LIMIT ?",
                (owner, *(before or ("~", 0)), count),
            )
            return [_conversation(row) for row in rows]

    def unchanged_since(self, cutoff: str) -> list[Address]:
        with self._file.reading() as db:
            rows = db.execute("SELECT uuid, owner FROM conversations WHERE updated < ?", (cutoff,))
            return [Address(*row) for row in rows]

    def check_receipt(self, owner: str, once: Once | None) -> None:
        """As `receipts.check`, which each change repeats in its own transaction."""
        if once:
            with self._file.reading() as db:
                receipts.check(db, owner, once)

    def put(
        self,
        address: Address,
        describe: Callable[[Conversation | None], Conversation],
        messages: Sequence[Message],
        *,
        resume: bool,
        once: Once | None,
    ) -> Put:
        """Create, replace or resume a conversation.

        `describe` gets the conversation that is resumed, if one is, and gives the one to store.
        """
        with self._file.writing() as db:
            old = _find(db, address)
            result = Put(address.uuid, created=old is None)
            receipts.keep(db, address, once, result)
            if old and resume:
                _update(db, old.id, _description(describe(old)))
                system = list(takewhile(lambda message: message.role == "system", messages))
                _replace_system(db, History(db, old), system)
                return result
            if old:
                db.execute("DELETE FROM conversations WHERE id = ?", (old.id,))
            now = timestamp()
            row = _description(describe(None)) | {"created": now, "updated": now}
            new_id = _insert(db, "conversations", row | {"owner": address.owner})
            _insert_messages(db, new_id, 0, messages or [Message("system", "")])
            return result

    def add_turn(
        self,
        address: Address,
        conversation_id: int,
        query: Message | None,
        reply: Reply,
        *,
        window: Window,
        once: Once | None,
    ) -> Reply:
        """Store a query and its reply together, and return the reply with their ids."""
        columns = {f"window_{name}": value for name, value in vars(window).items()}
        with self._file.writing() as db:
            if not _update(db, conversation_id, columns):
                raise UnknownConversation(address.uuid)
            position = _next_position(db, conversation_id)
            query_id = None
            if query:
                query_id = _insert(db, "messages", _message_row(conversation_id, position, query))
                position += 1
            row = _message_row(conversation_id, position, Message("assistant", reply.finished.text))
            row |= {"query_id": query_id, "stats": _json(reply.stats())}
            reply = replace(reply, query_id=query_id, reply_id=_insert(db, "messages", row))
            receipts.keep(db, address, once, reply.as_json())
            return reply

    def delete(self, address: Address, once: Once | None = None, *, before: str = "~") -> None:
        """`before` spares a conversation that was changed since then."""
        with self._file.writing() as db:
            receipts.check(db, address.owner, once)
            sql = "DELETE FROM conversations WHERE owner = ? AND uuid = ? AND updated < ?"
            if not db.execute(sql, (*address.key, before)).rowcount:
                raise UnknownConversation(address.uuid)
            receipts.drop_for(db, address)
            receipts.keep(db, address, once, None)


def _json(value: object) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False)


def _find(db: Database, address: Address) -> Conversation | None:
    rows = list(db.query("SELECT * FROM conversations WHERE owner = ? AND uuid = ?", address.key))
    return _conversation(rows[0]) if rows else None


def _conversation(row: dict[str, Any]) -> Conversation:
    affixes = None
    if row["affixes"]:
        strings = json.loads(row["affixes"])
        affixes = Affixes(**strings | {"stop": tuple(strings["stop"])})
    window = Window(row["window_start"], row["window_date"], row["window_key"])
    return Conversation(
        format=Format(row["template"], affixes),
        settings=json.loads(row["settings"]),
        window=window if window.key else None,
        **{k: row[k] for k in ("id", "uuid", "overflow", "created", "updated", "message_count")},
    )


def _description(conversation: Conversation) -> dict[str, object]:
    affixes = conversation.format.affixes
    return {
        "uuid": conversation.uuid,
        "template": conversation.format.template,
        "affixes": _json(affixes and asdict(affixes)),
        "settings": _json(conversation.settings),
        "overflow": conversation.overflow,
    }


def _message_row(conversation_id: int, position: int, message: Message) -> dict[str, object]:
    return {
        "conversation_id": conversation_id,
        "position": position,
        "role": message.role,
        "content": message.content,
        "name": message.name,
        "metadata": _json(message.metadata),
        "created": timestamp(),
    }


def _insert(db: Database, table: str, row: Mapping[str, object]) -> int:
    """Plain SQL: the table methods look the schema up on every call."""
    sql = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
    return int(db.execute(sql, tuple(row.values())).lastrowid or 0)


def _insert_messages(
    db: Database, conversation_id: int, start: int, messages: Sequence[Message]
) -> None:
    for position, message in enumerate(messages, start):
        _insert(db, "messages", _message_row(conversation_id, position, message))


def _update(db: Database, conversation_id: int, columns: Mapping[str, object]) -> bool:
    """Change a conversation and mark it as used. False if it is gone."""
    sql = f"UPDATE conversations SET {' = ?, '.join(columns)} = ?, updated = ? WHERE id = ?"
    return bool(db.execute(sql, (*columns.values(), timestamp(), conversation_id)).rowcount)


def _next_position(db: Database, conversation_id: int) -> int:
    sql = "SELECT coalesce(max(position), -1) + 1 FROM messages WHERE conversation_id = ?"
    return int(db.execute(sql, (conversation_id,)).fetchone()[0])


def _replace_system(db: Database, history: History, system: Sequence[Message]) -> None:
    """The same persona again changes nothing, so a bot that PUTs at each start keeps its window."""

    def essence(messages: Sequence[Message]) -> list[object]:
        return [(message.content, message.name, _json(message.metadata)) for message in messages]

    if not system or essence(system) == essence(history.system):
        return
    conversation_id = history.conversation.id
    db.conn.executemany("DELETE FROM messages WHERE id = ?", [(m.id,) for m in history.system])
    rest = history.page(None, 1)
    _insert_messages(db, conversation_id, rest[0].position - len(system) if rest else 0, system)
    _update(db, conversation_id, {"window_key": None})
