"""Conversations in SQLite, one row per message. Each method is one transaction."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from sqlite_utils import Database

from sessions.conversation.records import Conversation, ConversationId, Format, Message, PutResult
from sessions.conversation.store import idempotency, rows, search
from sessions.conversation.store.database import DatabaseFile
from sessions.conversation.store.history import Editor, History, insert_copy, leading_system
from sessions.conversation.store.idempotency import IdempotencyKey
from sessions.errors import NotFound, UnknownConversation

T = TypeVar("T")


class Store:
    def __init__(self, folder: Path) -> None:
        self._file = DatabaseFile(folder)
        self.path = self._file.path

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def history(self, conversation_id: ConversationId) -> Iterator[History]:
        with self._file.reading() as db:
            yield History(db, _existing(db, conversation_id))

    def recent(
        self, owner: str, count: int, before: search.Cursor | None = None, words: str = ""
    ) -> list[search.Listed]:
        """Last used first. With `words`, only those that have a message with them all."""
        page = owner, count, before or ("~", 0)
        with self._file.reading() as db:
            if wanted := list(dict.fromkeys(words.replace("\0", " ").split())):
                return search.search(db, *page, wanted)
            return search.recent(db, *page)

    def unchanged_since(self, cutoff: str) -> list[ConversationId]:
        with self._file.reading() as db:
            found = db.execute("SELECT uuid, owner FROM conversations WHERE updated < ?", (cutoff,))
            return [ConversationId(*row) for row in found]

    def check_idempotency_key(self, owner: str, idempotency_key: IdempotencyKey | None) -> None:
        """As `idempotency.check`, which each change repeats in its own transaction."""
        if idempotency_key:
            with self._file.reading() as db:
                idempotency.check(db, owner, idempotency_key)

    def put(
        self,
        conversation_id: ConversationId,
        describe: Callable[[Conversation | None], Conversation],
        messages: Sequence[Message],
        *,
        resume: bool,
        idempotency_key: IdempotencyKey | None,
    ) -> PutResult:
        """Create, replace or resume a conversation.

        `describe` gets the conversation that is resumed, if one is, and gives the one to store.
        """
        with self._file.writing() as db:
            old = rows.find_conversation(db, conversation_id)
            result = PutResult(conversation_id.uuid, created=old is None)
            idempotency.keep(db, conversation_id, idempotency_key, result)
            if old and resume:
                Editor(db, old).describe(describe(old), leading_system(messages))
                return result
            if old:
                rows.delete_conversation(db, old.id)
            numbered = enumerate(messages or [Message("system", "")])
            insert_copy(
                db,
                conversation_id.owner,
                describe(None),
                (m._replace(position=n) for n, m in numbered),
            )
            return result

    def change(
        self,
        conversation_id: ConversationId,
        apply: Callable[[Editor], T],
        idempotency_key: IdempotencyKey | None,
    ) -> T:
        """What `apply` returns is kept as JSON, for a retry."""
        with self._file.writing() as db:
            idempotency.check(db, conversation_id.owner, idempotency_key)
            result = apply(Editor(db, _existing(db, conversation_id)))
            idempotency.keep(db, conversation_id, idempotency_key, result)
            return result

    def delete(
        self,
        conversation_id: ConversationId,
        idempotency_key: IdempotencyKey | None = None,
        *,
        before: str = "~",
    ) -> None:
        """`before` spares a conversation that was changed since then."""
        with self._file.writing() as db:
            idempotency.check(db, conversation_id.owner, idempotency_key)
            sql = "DELETE FROM conversations WHERE owner = ? AND uuid = ? AND updated < ?"
            if not db.execute(sql, (*conversation_id.key, before)).rowcount:
                raise UnknownConversation(conversation_id.uuid)
            idempotency.drop_for(db, conversation_id)
            idempotency.keep(db, conversation_id, idempotency_key, None)

    @contextmanager
    def up_to_response(self, owner: str, id: str) -> Iterator[tuple[History, Message]]:
        """The history that ends with a stored response, and that last message."""
        with self._file.reading() as db:
            editor, last = _response(db, owner, id)
            yield editor.before(last.position + 1), last

    def add_response(
        self, own: ConversationId, previous: str | None, format: Format, messages: Sequence[Message]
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

    def delete_response(self, owner: str, id: str) -> ConversationId | None:
        """Returns its conversation, if that is gone with it."""
        with self._file.writing() as db:
            editor, last = _response(db, owner, id)
            if not editor.drop_response(last):
                return None
            rows.delete_conversation(db, editor.conversation.id)
            return ConversationId(editor.conversation.uuid, owner)


def _response(db: Database, owner: str, id: str) -> tuple[Editor, Message]:
    found = db.execute(
        "SELECT uuid, messages.id FROM messages CROSS JOIN conversations"
        " WHERE response IS NOT NULL AND json_extract(response, '$.id') = ?"
        " AND conversations.id = conversation_id AND owner = ?",
        (id, owner),
    ).fetchone()
    if not found:
        raise NotFound("There is no stored response with that id.")
    editor = Editor(db, _existing(db, ConversationId(found[0], owner)))
    return editor, editor.message(found[1])


def _existing(db: Database, conversation_id: ConversationId) -> Conversation:
    if not (conversation := rows.find_conversation(db, conversation_id)):
        raise UnknownConversation(conversation_id.uuid)
    return conversation
