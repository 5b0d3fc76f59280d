"""Copying a conversation under a new uuid, for a fork or a branch of an OpenAI response."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from sqlite_utils import Database

from sessions.errors import Busy, Conflict
from sessions.records import Conversation, ConversationId
from sessions.store import rows
from sessions.store.sqlite import bulk
from sessions.store.sqlite.database import DatabaseFile


@contextmanager
def forking(
    file: DatabaseFile, original: Conversation, end: int, to: ConversationId, revision: str
) -> Iterator[Database]:
    """Copy the messages before `end` in batches, and yield the transaction that publishes them.

    The copy keeps the context window, so its prompts reuse the original's KV cache.
    """
    copy = replace(original, uuid=str(to.uuid), created="", updated="", revision=revision)
    copy = replace(copy, shared=False)  # Its lines would be recalled twice.
    messages = bulk.read_in_batches(file, original.id, end)
    with bulk.staging(file) as staging:
        staging.add(to.owner, copy, (m._replace(response=None) for m in messages))
        with file.writing(to.owner) as db:
            require_free(db, to)
            staging.finish(db)
            staging.publish(db)
            # Deletions and imports do not wait for the conversation's lock.
            now = rows.require_conversation(db, ConversationId(original.uuid, to.owner))
            copied = rows.require_conversation(db, to).message_count
            if now.id != original.id or copied != original.message_count:
                raise Busy("The conversation changed while it was being copied. Try again.")
            yield db


def require_free(db: Database, conversation_id: ConversationId) -> None:
    if rows.find_conversation(db, conversation_id):
        raise Conflict("That uuid is taken. Choose another, or leave it out.", field="uuid")
