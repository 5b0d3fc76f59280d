"""Finding and removing the messages of one speaker, with the replies that drew on them."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing

from sqlite_utils import Database

from sessions.records import ConversationId, Message
from sessions.store import rows
from sessions.store.editor import Editor
from sessions.store.sqlite import bulk

_BY_NAME = "FROM messages INDEXED BY messages_by_speaker WHERE name = :name"


def conversations_with(db: Database, owner: str, name: str) -> dict[int, ConversationId]:
    """By their row ids."""
    found = db.execute(
        "SELECT id, uuid FROM conversations c WHERE owner = :owner"
        f" AND EXISTS (SELECT 1 {_BY_NAME} AND conversation_id = c.id)",
        {"owner": owner, "name": name},
    )
    return {row_id: ConversationId(uuid, owner) for row_id, uuid in found}


class Removal:
    """What is to go from some conversations, which no turn changes until it has gone."""

    def __init__(self, db: Database, conversation_ids: Sequence[ConversationId], name: str) -> None:
        self._name = name
        found = ((each, list(_to_remove(db, each, name))) for each in conversation_ids)
        self.remaining = deque((each, message_ids) for each, message_ids in found if message_ids)
        self.counts = [len(message_ids) for _, message_ids in self.remaining]

    def remove_batch(self, db: Database) -> None:
        """Newest first: after a crash, the speaker's lines still lead to the remaining replies."""
        size = 0
        while self.remaining and size < bulk.BATCH_BYTES:
            conversation_id, message_ids = self.remaining[0]
            if conversation := rows.find_conversation(db, conversation_id):
                editor = Editor(db, conversation)
                batch: list[Message] = []
                while message_ids and size < bulk.BATCH_BYTES:
                    if message := editor.by_key(message_ids.pop()):
                        batch.append(message)
                        size += bulk.size_of(message)
                editor.change_summaries(lambda summary: summary.without_mentions(self._name))
                editor.remove(batch)
            if not (conversation and message_ids):
                self.remaining.popleft()


def _to_remove(db: Database, conversation_id: ConversationId, name: str) -> Iterator[int]:
    """The ids of the speaker's messages and of the replies that drew on them, oldest first.

    A reply drew on the lines since the answer before it, and on those that were recalled for it.
    Tool calls are no answer yet, and their results go with them.
    """
    if not (conversation := rows.find_conversation(db, conversation_id)):
        return
    later = db.execute(
        "SELECT id, role, name, tool_calls NOT NULL, json_extract(provenance, '$.recalled')"
        " FROM messages WHERE conversation_id = :id"
        f" AND position >= (SELECT min(position) {_BY_NAME} AND conversation_id = :id)"
        " ORDER BY position",
        {"id": conversation.id, "name": name},
    )
    removed: set[int] = set()
    is_drawn_on = is_answered = are_calls_removed = False
    with closing(later):
        for id, role, speaker, has_calls, recalled in later:
            goes = speaker == name
            if role == "user":
                is_drawn_on = goes or (is_drawn_on and not is_answered)
                is_answered = False
            elif role == "assistant":
                is_drawn_on |= not removed.isdisjoint(json.loads(recalled or "[]"))
                goes |= is_drawn_on
                is_answered, are_calls_removed = not has_calls, goes and has_calls
            elif role == "tool":
                goes |= are_calls_removed
            if goes:
                removed.add(id)
                yield id
