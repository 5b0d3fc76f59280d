"""The store, which is the rest of the service's entry point to the database."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from sqlite_utils import Database

from sessions.caller import Caller, IdempotencyKey
from sessions.errors import NotFound, UnknownConversation
from sessions.pictures.picture import Picture
from sessions.records import (
    Conversation,
    ConversationId,
    Format,
    Json,
    Message,
    PutResult,
    Reply,
    new_revision,
)
from sessions.store import idempotency, message_rows, pictures, rows, speakers
from sessions.store.bots.store import BotStore
from sessions.store.copy import Copy, numbered
from sessions.store.editor import Editor
from sessions.store.forking import forking, require_free
from sessions.store.history import History
from sessions.store.precondition import NO_PRECONDITION, Precondition
from sessions.store.search import listing, recall_index
from sessions.store.sqlite import bulk
from sessions.store.sqlite.database import DatabaseFile, repeated_with_room
from sessions.store.sqlite.erasure import Eraser
from sessions.summary import Summary

T = TypeVar("T")

_END_OF_TIME = "~"  # Sorts after every timestamp.


class Store:
    """The conversations in one data folder. Most methods take effect in one transaction."""

    def __init__(self, folder: Path, make_room: Callable[[], bool] = lambda: False) -> None:
        self._file = DatabaseFile(folder, make_room=make_room)
        self._eraser = Eraser(self._file)
        self.bots = BotStore(self._file)
        self.path = self._file.path

    @property
    def damage(self) -> str | None:
        """Once corruption has been met: what to do about it."""
        return self._file.damage

    def close(self) -> None:
        self._eraser.close()
        self._file.close()

    @contextmanager
    def history(self, conversation_id: ConversationId) -> Iterator[History]:
        """A snapshot of one conversation, readable until the block ends."""
        with self._file.reading() as db:
            yield History(db, rows.require_conversation(db, conversation_id))

    def conversation(self, conversation_id: ConversationId) -> Conversation:
        with self._file.reading() as db:
            return rows.require_conversation(db, conversation_id)

    def picture(self, owner: str, id: str) -> Picture:
        with self._file.reading() as db:
            return pictures.read(db, owner, id)

    def recent(
        self, owner: str, count: int, before: listing.Cursor | None = None
    ) -> list[listing.Listed]:
        """A page of conversations, last used first."""
        with self._file.reading() as db:
            return listing.recent(db, owner, count, before or (_END_OF_TIME, 0))

    def matching(
        self,
        owner: str,
        count: int,
        before: listing.Cursor | None,
        q: str,
        everywhere: bool = False,
    ) -> listing.Page:
        """Like `recent`, but only the conversations in which one message has all words of `q`."""
        if not (words := listing.words_in(q)):
            return listing.Page(self.recent(owner, count, before))
        with self._file.scanning(owner) as db:
            return listing.search(db, owner, count, before or (_END_OF_TIME, 0), words, everywhere)

    def matches_in(self, conversation_id: ConversationId, q: str, count: int) -> list[int]:
        with self._file.scanning(conversation_id.owner) as db:
            row_id, words = rows.require_conversation(db, conversation_id).id, listing.words_in(q)
            return listing.matches(db, row_id, words, count) if words else []

    def versions(self, followed: ConversationId, count: int) -> tuple[str, Conversation | None]:
        """`listing.list_version` of the owner, and the conversation as of the same moment."""
        with self._file.reading() as db:
            version = listing.list_version(db, followed.owner, count)
            return version, rows.find_conversation(db, followed)

    def unchanged_since(self, cutoff: str) -> list[ConversationId]:
        """The conversations of all owners that were last updated before the time `cutoff`."""
        with self._file.reading() as db:
            sql = f"SELECT uuid, owner FROM conversations WHERE updated < ? AND {bulk.VISIBLE}"
            return [ConversationId(*row) for row in db.execute(sql, (cutoff,))]

    def current_revisions(self, revisions: Collection[str]) -> set[str]:
        """Those of `revisions` that a conversation still has."""
        with self._file.reading() as db:
            return bulk.current_revisions(db, revisions)

    def with_speaker(self, owner: str, who: speakers.Who) -> dict[int, ConversationId]:
        """The conversations that have a message from this speaker, by their row ids."""
        with self._file.reading() as db:
            return speakers.conversations_with(db, owner, who)

    def quoting(self, owner: str, who: speakers.Who) -> dict[ConversationId, set[int]]:
        """The ids of the replies for which the speaker's lines were recalled from another room."""
        with self._file.scanning(owner) as db:
            return speakers.quoting_replies(db, owner, who)

    def erase_now(self) -> None:
        """Erase removed rows from the files, if no other transaction prevents that just now."""
        self._file.empty_log()

    def index_for_recall(
        self, conversation_id: ConversationId, should_stop: Callable[[], bool] = lambda: False
    ) -> None:
        """Bring the recall index up to date. `History.ranked` is only slower without that."""
        recall_index.update(self._file, conversation_id, should_stop)

    def raise_if_retry(self, caller: Caller) -> None:
        """`idempotency.check`, before any work is done. Each write checks again."""
        if caller.idempotency_key:
            with self._file.reading() as db:
                idempotency.check(db, caller.owner, caller.idempotency_key)

    @repeated_with_room
    def set_summaries(
        self,
        conversation_id: ConversationId,
        read: Conversation,
        summary: Summary | None,
        next_summary: Summary | None,
    ) -> bool:
        """Returns False if the conversation has changed since it was `read`."""
        with self._file.writing_if_free(conversation_id.owner) as db:
            now = rows.require_conversation(db, conversation_id)
            is_unchanged = now == read and now.revision == read.revision
            if is_unchanged:
                Editor(db, now).set_summaries(summary, next_summary)
            return is_unchanged

    @repeated_with_room
    def keep_result(self, owner: str, idempotency_key: IdempotencyKey, result: Json) -> None:
        """Record the result of a request that spans several conversations."""
        with self._file.writing(owner) as db:
            idempotency.keep(db, ConversationId("", owner), idempotency_key, result)

    @repeated_with_room
    def remove_speaker(
        self, conversation_ids: Sequence[ConversationId], target: speakers.Target
    ) -> dict[ConversationId, int]:
        """Remove a speaker in batches. Returns how many messages each has lost, if any."""
        with self._file.reading() as db:
            removal = speakers.Removal(db, conversation_ids, target)
        while removal.remaining:
            with self._file.writing_batch() as db:
                removal.remove_batch(db)
        return removal.counts

    @repeated_with_room
    def put(
        self,
        conversation_id: ConversationId,
        describe: Callable[[Conversation | None], Conversation],
        messages: Sequence[Message],
        *,
        resume: bool,
        idempotency_key: IdempotencyKey | None,
        precondition: Precondition = NO_PRECONDITION,
        check: Callable[[History], None] = lambda history: None,
    ) -> PutResult:
        """Create, replace or resume a conversation.

        `describe` receives the resumed conversation, or None, and returns the record to store.
        `check` receives the outcome, and may raise to undo it.
        """
        with self._file.writing(conversation_id.owner) as db:
            old = rows.find_conversation(db, conversation_id)
            result = PutResult(conversation_id.uuid, created=old is None)
            idempotency.keep(db, conversation_id, idempotency_key, result)
            with precondition.guarding(db, conversation_id):
                if old and resume:
                    Editor(db, old).describe(describe(old), messages)
                else:
                    if old:
                        _delete(db, conversation_id, old)
                    Copy(conversation_id.owner, describe(None)).write(db, numbered(messages))
            stored = rows.require_conversation(db, conversation_id)
            stored.require_bot()  # It may have been deleted just now.
            check(History(db, stored))
            return result

    @repeated_with_room
    def change(
        self,
        conversation_id: ConversationId,
        apply: Callable[[Editor], T],
        idempotency_key: IdempotencyKey | None,
        precondition: Precondition = NO_PRECONDITION,
    ) -> T:
        """Run `apply` on a conversation. Under an idempotency key, its result is stored too."""
        with self._file.writing(conversation_id.owner) as db:
            idempotency.check(db, conversation_id.owner, idempotency_key)
            editor = Editor(db, rows.require_conversation(db, conversation_id))
            with precondition.guarding(db, conversation_id):
                result = apply(editor)
            idempotency.keep(db, conversation_id, idempotency_key, result)
            return result

    @repeated_with_room
    def fork(
        self,
        conversation_id: ConversationId,
        to: ConversationId,
        at: int | None,
        idempotency_key: IdempotencyKey | None,
    ) -> Json:
        """Copy a conversation, up to and including the message with the id `at` if given.

        The caller holds the conversation's lock.
        """
        with self._file.reading() as db:
            idempotency.check(db, conversation_id.owner, idempotency_key)
            source = History(db, rows.require_conversation(db, conversation_id))
            require_free(db, to)
            if at is not None:
                source = source.before(source.message(at).position + 1)
            original = source.conversation
            if source.end < source.next_position():
                original = replace(original, window=source.window_of_last_reply())
        result = {"uuid": to.uuid}
        with forking(self._file, original, source.end, to, new_revision()) as db:
            idempotency.keep(db, conversation_id, idempotency_key, result)
        return result

    @repeated_with_room
    def delete(
        self,
        conversation_id: ConversationId,
        idempotency_key: IdempotencyKey | None = None,
        precondition: Precondition = NO_PRECONDITION,
        *,
        before: str = _END_OF_TIME,
    ) -> None:
        """Delete a conversation, but only if it was last updated before the time `before`."""
        with self._file.writing(conversation_id.owner) as db:
            idempotency.check(db, conversation_id.owner, idempotency_key)
            conversation = rows.require_conversation(db, conversation_id)
            if conversation.updated >= before:
                raise UnknownConversation(conversation_id.uuid)
            with precondition.guarding(db, conversation_id):
                _delete(db, conversation_id, conversation)
            idempotency.keep(db, conversation_id, idempotency_key, None)

    def find_message(self, owner: str, key: str | int) -> Message | None:
        """`History.by_key`, in all of the owner's conversations."""
        with self._file.reading() as db:
            found = message_rows.find_message(db, owner, key)
        return found[1] if found else None

    @contextmanager
    def up_to_response(self, owner: str, id: str) -> Iterator[tuple[History, Message]]:
        """The history that ends with a stored response, and that last message."""
        with self._file.reading() as db:
            editor, last = _find_response(db, owner, id)
            yield editor.before(last.position + 1), last

    @repeated_with_room
    def add_response(
        self,
        own: ConversationId,
        previous: str | None,
        format: Format,
        messages: Sequence[Message],
        revision: str,
        receipt: tuple[IdempotencyKey, Reply] | None,
    ) -> None:
        """Store the messages of an OpenAI response that continues the response `previous`.

        They are appended to the conversation of `previous` if that still ends there. Otherwise they
        go into a new conversation `own` with this `revision`, a fork if there is a `previous`.
        """

        def keep_reply(db: Database, conversation_id: ConversationId) -> None:
            if receipt:
                key, reply = receipt
                stored = replace(reply, reply_id=rows.highest_id(db, "messages"))
                idempotency.keep(db, conversation_id, key, stored)

        with self._file.writing(own.owner) as db:
            if previous is None:
                new = Conversation(
                    uuid=str(own.uuid), format=format, settings={}, revision=revision
                )
                Copy(own.owner, new).write(db, messages)
                return keep_reply(db, own)
            editor, last = _find_response(db, own.owner, previous)
            if editor.is_end_of_chain(last):
                editor.append(messages)
                return keep_reply(db, replace(own, uuid=editor.conversation.uuid))
            source = editor.before(last.position + 1)
        with forking(self._file, source.conversation, source.end, own, revision) as db:
            Editor(db, rows.require_conversation(db, own)).append(messages)
            return keep_reply(db, own)

    @repeated_with_room
    def delete_response(self, owner: str, id: str) -> ConversationId | None:
        """Delete a stored response. Returns its conversation's id if that was deleted too."""
        with self._file.writing(owner) as db:
            editor, last = _find_response(db, owner, id)
            if editor.drop_response(last):
                return None
            conversation_id = ConversationId(editor.conversation.uuid, owner)
            _delete(db, conversation_id, editor.conversation)
            return conversation_id


def _delete(db: Database, conversation_id: ConversationId, conversation: Conversation) -> None:
    bulk.delete(db, conversation.id)
    idempotency.erase_all_quotes(db, conversation_id)


def _find_response(db: Database, owner: str, id: str) -> tuple[Editor, Message]:
    """The conversation that holds a stored response, and the response's last message."""
    uuid, last = message_rows.find_message(db, owner, id) or ("", None)
    if not (last and last.response) or last.response.is_deleted:
        raise NotFound("There is no stored response with that id.")
    return Editor(db, rows.require_conversation(db, ConversationId(uuid, owner))), last
