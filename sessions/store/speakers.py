"""Finding and removing the messages of one speaker, with the replies that drew on them."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from operator import methodcaller
from typing import Literal, NamedTuple

from sqlite_utils import Database

from sessions.records import ConversationId, Message
from sessions.store import rows
from sessions.store.editor import Editor
from sessions.store.sqlite import bulk

_INDEXES = {"name": "messages_by_speaker", "speaker": "messages_by_speaker_id"}
_QUOTES_A_ROOM = """instr(provenance, '"recalled_elsewhere"')"""


class Who(NamedTuple):
    """A speaker, by the `name` or by the `speaker` of their messages."""

    column: Literal["name", "speaker"]
    value: str

    @property
    def messages(self) -> str:
        """SQL that takes the parameter `who`."""
        return f"FROM messages INDEXED BY {_INDEXES[self.column]} WHERE {self.column} = :who"


Target = Who | Mapping[ConversationId, set[int]]
"""A speaker's own lines, or the result of `quoting_replies`."""


def conversations_with(db: Database, owner: str, who: Who) -> dict[int, ConversationId]:
    """By their row ids."""
    found = db.execute(
        "SELECT id, uuid FROM conversations c WHERE owner = :owner"
        f" AND EXISTS (SELECT 1 {who.messages} AND conversation_id = c.id)",
        {"owner": owner, "who": who.value},
    )
    return {row_id: ConversationId(uuid, owner) for row_id, uuid in found}


def quoting_replies(db: Database, owner: str, who: Who) -> dict[ConversationId, set[int]]:
    found = db.execute(
        f"""
        SELECT c.uuid, reply.id FROM conversations c
        CROSS JOIN messages reply INDEXED BY replies_that_quote_rooms
        CROSS JOIN json_each(reply.provenance, '$.recalled_elsewhere') quote
        WHERE owner = :owner AND reply.conversation_id = c.id AND {_QUOTES_A_ROOM} AND EXISTS (
            SELECT 1 FROM messages line
            WHERE line.id = json_extract(quote.value, '$.id') AND line.{who.column} = :who
        )
        """,
        {"owner": owner, "who": who.value},
    )
    replies = defaultdict(set)
    for uuid, reply_id in found:
        replies[ConversationId(uuid, owner)].add(reply_id)
    return replies


class Removal:
    """What is to go from some conversations, which no turn changes until it has gone."""

    def __init__(
        self, db: Database, conversation_ids: Sequence[ConversationId], target: Target
    ) -> None:
        self._who = target if isinstance(target, Who) else None
        found = ((each, list(_to_remove(db, each, target))) for each in conversation_ids)
        self.remaining = deque((each, message_ids) for each, message_ids in found if message_ids)
        self.counts = {each: len(message_ids) for each, message_ids in self.remaining}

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
                for name in self._names_in(batch):
                    editor.change_summaries(methodcaller("without_mentions", name))
                editor.remove(batch)
            if not (conversation and message_ids):
                self.remaining.popleft()

    def _names_in(self, messages: Sequence[Message]) -> set[str]:
        """The names under which the speaker wrote these."""
        who = self._who
        return {m.name for m in messages if who and m.name and getattr(m, who.column) == who.value}


def _to_remove(db: Database, conversation_id: ConversationId, target: Target) -> Iterator[int]:
    """The ids of the speaker's messages and of the replies that drew on them, oldest first.

    A reply drew on the lines since the answer before it, and on those that were recalled for it.
    Tool calls are no answer yet, and their results go with them.
    """
    if not (conversation := rows.find_conversation(db, conversation_id)):
        return
    if isinstance(target, Who):
        is_theirs, first, value = f"{target.column} = :who", target.messages, target.value
    else:
        is_theirs = "id IN (SELECT value FROM json_each(:who))"
        first = f"FROM messages WHERE {is_theirs}"
        value = json.dumps(list(target[conversation_id]))
    later = db.execute(
        f"SELECT id, role, {is_theirs}, tool_calls NOT NULL, json_extract(provenance, '$.recalled')"
        " FROM messages WHERE conversation_id = :id"
        f" AND position >= (SELECT min(position) {first} AND conversation_id = :id)"
        " ORDER BY position",
        {"id": conversation.id, "who": value},
    )
    removed: set[int] = set()
    is_drawn_on = is_answered = are_calls_removed = False
    with closing(later):
        for id, role, is_target, has_calls, recalled in later:
            goes = bool(is_target)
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
