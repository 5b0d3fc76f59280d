"""Conversations in SQLite, one row per message. Each method is one transaction."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from sqlite_utils import Database

from sessions.conversation.records import Address, Conversation, Format, Message, Put
from sessions.conversation.store import idempotency, rows, search
from sessions.conversation.store.database import DatabaseFile
from sessions.conversation.store.history import Editor, History, insert_copy, leading_system
from sessions.conversation.store.idempotency import Once
from sessions.errors import NotFound, UnknownConversation

T = TypeVar("T")


class Store:
    def __init__(self, folder: Path) -> None:
        self._file = DatabaseFile(folder)
        self.path = self._file.path

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def history(self, address: Address) -> Iterator[History]:
        with self._file.reading() as db:
            yield History(db, _existing(db, address))

    def recent(
        self, owner: str, count: int, before: search.Cursor | None = None, words: str = ""
    ) -> list[search.Listed]:
        """Last used first. With `words`, only those that have a message with them all."""
        page = owner, count, before or ("~", 0)
        with self._file.reading() as db:
            if wanted := list(dict.fromkeys(words.replace("\0", " ").split())):
                return search.search(db, *page, wanted)
            return search.recent(db, *page)

    def unchanged_since(self, cutoff: str) -> list[Address]:
        with self._file.reading() as db:
            found = db.execute("SELECT uuid, owner FROM conversations WHERE updated < ?", (cutoff,))
            return [Address(*row) for row in found]

    def check_receipt(self, owner: str, once: Once | None) -> None:
        """As `idempotency.check`, which each change repeats in its own transaction."""
        if once:
            with self._file.reading() as db:
                idempotency.check(db, owner, once)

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
            old = rows.find_conversation(db, address)
            result = Put(address.uuid, created=old is None)
            idempotency.keep(db, address, once, result)
            if old and resume:
                Editor(db, old).describe(describe(old), leading_system(messages))
                return result
            if old:
                db.execute("DELETE FROM conversations WHERE id = ?", (old.id,))
            numbered = enumerate(messages or [Message("system", "")])
            insert_copy(
                db, address.owner, describe(None), (m._replace(position=n) for n, m in numbered)
            )
            return result

    def change(self, address: Address, apply: Callable[[Editor], T], once: Once | None) -> T:
        """What `apply` returns is kept as JSON, for a retry."""
        with self._file.writing() as db:
            idempotency.check(db, address.owner, once)
            result = apply(Editor(db, _existing(db, address)))
            idempotency.keep(db, address, once, result)
            return result

    def delete(self, address: Address, once: Once | None = None, *, before: str = "~") -> None:
        """`before` spares a conversation that was changed since then."""
        with self._file.writing() as db:
            idempotency.check(db, address.owner, once)
            sql = "DELETE FROM conversations WHERE owner = ? AND uuid = ? AND updated < ?"
            if not db.execute(sql, (*address.key, before)).rowcount:
                raise UnknownConversation(address.uuid)
            idempotency.drop_for(db, address)
            idempotency.keep(db, address, once, None)

    @contextmanager
    def up_to_response(self, owner: str, id: str) -> Iterator[tuple[History, Message]]:
        """The history that ends with a stored response, and that last message."""
        with self._file.reading() as db:
            editor, last = _response(db, owner, id)
            yield editor.before(last.position + 1), last

    def add_response(
        self, own: Address, previous: str | None, format: Format, messages: Sequence[Message]
    ) -> None:
        """Goes on from `previous`: in its conversation if that ends there, or else in `own`."""
        with self._file.writing() as db:
            if previous is None:
                new = Conversation(uuid=str(own.uuid), format=format, settings={})
                insert_copy(db, own.owner, new, messages)
                return
            editor, last = _response(db, own.owner, previous)
            if last.position + 1 < editor.next_position():
                editor.fork(own, last.id)
                editor = Editor(db, _existing(db, own))
            editor.append(messages)

    def delete_response(self, owner: str, id: str) -> Address | None:
        """Returns its conversation, if that is gone with it."""
        with self._file.writing() as db:
            editor, last = _response(db, owner, id)
            if not editor.drop_response(last):
                return None
            db.execute("DELETE FROM conversations WHERE id = ?", (editor.conversation.id,))
            return Address(editor.conversation.uuid, owner)


def _response(db: Database, owner: str, id: str) -> tuple[Editor, Message]:
    found = db.execute(
        "SELECT uuid, messages.id FROM messages CROSS JOIN conversations"
        " WHERE response IS NOT NULL AND json_extract(response, '$.id') = ?"
        " AND conversations.id = conversation_id AND owner = ?",
        (id, owner),
    ).fetchone()
    if not found:
        raise NotFound("There is no stored response with that id.")
    editor = Editor(db, _existing(db, Address(found[0], owner)))
    return editor, editor.message(found[1])


def _existing(db: Database, address: Address) -> Conversation:
    if not (conversation := rows.find_conversation(db, address)):
        raise UnknownConversation(address.uuid)
    return conversation
