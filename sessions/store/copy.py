"""Inserting a whole conversation, for a PUT, a fork or an import."""

from collections.abc import Iterable, Iterator, Sequence

from sqlite_utils import Database

from sessions.provenance import with_new_ids
from sessions.records import Conversation, Message, timestamp
from sessions.store import message_rows, rows
from sessions.store.history import opening_of


class Copy:
    """Inserts a conversation with its messages, in one transaction or over several.

    The messages get new ids, and the ids that a reply refers to follow their messages. If `own_ids`
    lists the ids of all the messages, and none of them is in use, the messages keep them.
    """

    def __init__(self, owner: str, conversation: Conversation, own_ids: Sequence[int] = ()) -> None:
        self._owner = owner
        self._conversation = conversation
        self._own_ids = own_ids
        self._row_id: int | None = None
        self._new_ids: dict[int, int] = {}

    def write(self, db: Database, messages: Iterable[Message]) -> None:
        """Insert the next messages. The first call also inserts the conversation."""
        if self._row_id is None:
            self._row_id = rows.insert_conversation(db, self._owner, self._conversation)
            sql = "SELECT 1 FROM messages WHERE id IN (SELECT value FROM json_each(?))"
            if self._own_ids and db.execute(sql, (rows.to_json(self._own_ids),)).fetchone():
                self._own_ids = ()
        message_rows.insert_messages(db, self._row_id, self._renumbered(db, messages))

    def _renumbered(self, db: Database, messages: Iterable[Message]) -> Iterable[Message]:
        now = timestamp()
        for next_id, message in enumerate(messages, rows.highest_id(db, "messages") + 1):
            query_id = self._new_ids.get(message.query_id) if message.query_id else None
            provenance = message.provenance
            if provenance and not self._own_ids:
                provenance = with_new_ids(provenance, self._new_ids)
            new_id = self._new_ids[message.id] = message.id if self._own_ids else next_id
            yield message._replace(
                id=new_id, query_id=query_id, provenance=provenance, created=message.created or now
            )


def numbered(messages: Sequence[Message]) -> Iterator[Message]:
    """A new conversation's messages. An opening with pins gets negative positions."""
    system, pins = opening_of(messages)
    start = -len(system + pins) if pins else 0
    for position, message in enumerate(messages or [Message("system", "")], start):
        yield message._replace(position=position)
