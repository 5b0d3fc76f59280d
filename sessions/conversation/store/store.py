"""The store, which is the rest of the service's entry point to the database."""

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

_END_OF_TIME = "~"  # Sorts after every timestamp.


class Store:
    """The conversations in one data folder. Each method is one transaction."""

    def __init__(self, folder: Path) -> None:
        self._file = DatabaseFile(folder)
        self.path = self._file.path

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def history(self, conversation_id: ConversationId) -> Iterator[History]:
        """A snapshot of one conversation, readable until the block ends."""
        with self._file.reading() as db:
            yield History(db, _require_conversation(db, conversation_id))

    def recent(
        self, owner: str, count: int, before: search.Cursor | None = None, words: str = ""
    ) -> list[search.Listed]:
        """A page of conversations, last used first. `words` must all be in one message."""
        cursor = before or (_END_OF_TIME, 0)
        distinct_words = list(dict.fromkeys(words.replace("\0", " ").split()))
        with self._file.reading() as db:
            if distinct_words:
                return search.search(db, owner, count, cursor, distinct_words)
            return search.recent(db, owner, count, cursor)

    def unchanged_since(self, cutoff: str) -> list[ConversationId]:
        """The conversations of all owners that were last updated before the time `cutoff`."""
        with self._file.reading() as db:
            found = db.execute("SELECT uuid, owner FROM conversations WHERE updated < ?", (cutoff,))
            return [ConversationId(*row) for row in found]

    def check_idempotency_key(self, owner: str, idempotency_key: IdempotencyKey | None) -> None:
        """Detect a retry before any work is done. Each write checks again in its transaction."""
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

        `describe` receives the resumed conversation, or None, and returns the record to store.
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
        """Run `apply` on a conversation. Under an idempotency key, its result is stored too."""
        with self._file.writing() as db:
            idempotency.check(db, conversation_id.owner, idempotency_key)
            result = apply(Editor(db, _require_conversation(db, conversation_id)))
            idempotency.keep(db, conversation_id, idempotency_key, result)
            return result

    def delete(
        self,
        conversation_id: ConversationId,
        idempotency_key: IdempotencyKey | None = None,
        *,
        before: str = _END_OF_TIME,
    ) -> None:
        """Delete a conversation, but only if it was last updated before the time `before`."""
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
            editor, last = _find_response(db, owner, id)
            yield editor.before(last.position + 1), last

    def add_response(
        self, own: ConversationId, previous: str | None, format: Format, messages: Sequence[Message]
    ) -> None:
        """Store the messages of an OpenAI response that continues the response `previous`.

        They are appended to the conversation of `previous` if that still ends there. Otherwise they
        go into a new conversation `own`, which starts as a fork if there is a `previous`.
        """
        with self._file.writing() as db:
            if previous is None:
                new = Conversation(uuid=str(own.uuid), format=format, settings={})
                insert_copy(db, own.owner, new, messages)
                return
            editor, last = _find_response(db, own.owner, previous)
            if last.position + 1 < editor.next_position():
                editor.fork(own, last.id)
                editor = Editor(db, _require_conversation(db, own))
            editor.append(messages)

    def delete_response(self, owner: str, id: str) -> ConversationId | None:
        """Delete a stored response. Returns its conversation's id if that was deleted too."""
        with self._file.writing() as db:
            editor, last = _find_response(db, owner, id)
            if not editor.drop_response(last):
                return None
            rows.delete_conversation(db, editor.conversation.id)
            return ConversationId(editor.conversation.uuid, owner)


def _find_response(db: Database, owner: str, id: str) -> tuple[Editor, Message]:
    """The conversation that holds a stored response, and the response's last message."""
    found = db.execute(
        "SELECT uuid, messages.id FROM messages CROSS JOIN conversations"
        " WHERE response IS NOT NULL AND json_extract(response, '$.id') = ?"
        " AND conversations.id = conversation_id AND owner = ?",
        (id, owner),
    ).fetchone()
    if not found:
        raise NotFound("There is no stored response with that id.")
    editor = Editor(db, _require_conversation(db, ConversationId(found[0], owner)))
    return editor, editor.message(found[1])


def _require_conversation(db: Database, conversation_id: ConversationId) -> Conversation:
    if not (conversation := rows.find_conversation(db, conversation_id)):
        raise UnknownConversation(conversation_id.uuid)
    return conversation
