"""Large changes, made in many short transactions so that no other write waits long.

Meanwhile the conversations are hidden under an owner that no API key can have. A fork or an import
is staged, and then published in one transaction. A deleted conversation is hidden in one
transaction, and then purged. After a crash, whatever is still hidden is purged.
"""

import fcntl
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple
from uuid import uuid4

from sqlite_utils import Database

from sessions.records import BOT_REVISION_MARK, Conversation, ConversationId, Message
from sessions.store import message_rows, rows
from sessions.store.copy import Copy
from sessions.store.pictures import STAGED
from sessions.store.sqlite.database import DatabaseFile

_DELETED = "=deleted"
LIBRARY = "=library"
"""The owner of each conversation that holds a bot's passages. These stay hidden for good."""
VISIBLE = "(owner NOT GLOB '=*')"
"""The SQL condition that leaves out hidden conversations, for a query that names no owner."""

# A batch is measured in bytes of text. A row counts as some bytes too, for the time that it takes.
BATCH_BYTES = 2**20
_MESSAGE_BYTES = 1000
_CONVERSATION_BYTES = 4000
_PICTURE_BYTES = 2**18


class Taken(NamedTuple):
    """The id of a staged conversation, which a visible conversation has too."""

    conversation_id: ConversationId
    visible_row_id: int
    staged_row_id: int


class Staging:
    """New conversations, hidden until `publish`. Those that fit one batch are written only then."""

    def __init__(self, file: DatabaseFile) -> None:
        self._file = file
        self._prefix = f"{STAGED}{uuid4().hex} "
        self._pending: list[tuple[Copy, list[Message]]] = []
        self._pending_bytes = 0

    def add(
        self,
        owner: str,
        conversation: Conversation,
        messages: Iterable[Message],
        own_ids: Sequence[int] = (),
    ) -> None:
        """Call this outside any transaction. `Copy` explains `own_ids`."""
        copy = Copy(self._prefix + owner, conversation, own_ids)
        self._pending.append((copy, []))
        self._pending_bytes += _CONVERSATION_BYTES
        for message in messages:
            self._pending[-1][1].append(message)
            self._pending_bytes += size_of(message)
            if self._write_if_full():
                self._pending.append((copy, []))
        self._write_if_full()

    def finish(self, db: Database) -> None:
        """Write the pending messages. The transaction that publishes calls this first."""
        for copy, messages in self._pending:
            copy.write(db, messages)
        self._pending = []
        self._pending_bytes = 0

    def taken(self, db: Database) -> list[Taken]:
        found = db.execute(
            "SELECT old.uuid, old.owner, old.id, new.id FROM conversations new"
            " CROSS JOIN conversations old"
            " WHERE new.owner GLOB ? AND old.owner = substr(new.owner, ?) AND old.uuid = new.uuid",
            (f"{self._prefix}*", len(self._prefix) + 1),
        )
        return [Taken(ConversationId(uuid, owner), old, new) for uuid, owner, old, new in found]

    def publish(self, db: Database) -> int:
        """Make the conversations visible, and return their number."""
        sql = "UPDATE conversations SET owner = substr(owner, ?) WHERE owner GLOB ?"
        return db.execute(sql, (len(self._prefix) + 1, f"{self._prefix}*")).rowcount

    def _write_if_full(self) -> bool:
        if self._pending_bytes < BATCH_BYTES:
            return False
        with self._file.writing_batch() as db:
            self.finish(db)
        return True


@contextmanager
def staging(file: DatabaseFile) -> Iterator[Staging]:
    """What the block leaves unpublished is purged later."""
    with _folder_flock(file, fcntl.LOCK_SH):
        yield Staging(file)


def read_in_batches(file: DatabaseFile, row_id: int, end: int) -> Iterator[Message]:
    """The messages before position `end`. No snapshot is held, as it would block checkpoints."""
    start = message_rows.MIN_POSITION
    while start < end:
        with file.reading() as db:
            batch_end = min(_next_batch(db, row_id, start)[0], end)
            messages = list(message_rows.read_messages(db, row_id, start, batch_end))
        if not messages:
            return
        yield from messages
        start = batch_end


def current_revisions(db: Database, revisions: Collection[str]) -> set[str]:
    """Those of `revisions` that are the `cache_revision` of a visible conversation."""
    own = [revision.partition(BOT_REVISION_MARK)[0] for revision in revisions]
    found = db.execute(
        "SELECT revision || ifnull(:mark || ("
        "  SELECT revision FROM bots WHERE owner = c.owner AND key = c.bot"
        "), '') FROM conversations c"
        f" WHERE revision IN (SELECT value FROM json_each(:own)) AND {VISIBLE}",
        {"mark": BOT_REVISION_MARK, "own": rows.to_json(own)},
    )
    return {revision for (revision,) in found}.intersection(revisions)


def hide(db: Database, row_ids: Iterable[int]) -> None:
    """Delete conversations as far as any request can tell, and leave their rows to `purge`."""
    db.execute(
        f"UPDATE conversations SET owner = '{_DELETED}', uuid = id"
        " WHERE id IN (SELECT value FROM json_each(?))",
        (rows.to_json(list(row_ids)),),
    )


def delete(db: Database, row_id: int) -> None:
    """Delete a conversation. What does not fit one batch is left to `purge`."""
    hide(db, [row_id])
    _delete_batch(db, row_id)


def purge(file: DatabaseFile) -> bool:
    """Delete one batch of hidden rows. Returns False if there was none."""
    with file.reading() as db:
        if not _next_to_purge(file, db):
            return False
    with file.writing_batch() as db:
        size = 0
        while size < BATCH_BYTES and (row_id := _next_to_purge(file, db)):
            size += _CONVERSATION_BYTES + _delete_batch(db, row_id)
    return True


def _next_to_purge(file: DatabaseFile, db: Database) -> int | None:
    sql = "SELECT id FROM conversations WHERE owner GLOB ? LIMIT 1"
    if deleted := db.execute(sql, (_DELETED,)).fetchone():
        return int(deleted[0])
    staged = db.execute(sql, (f"{STAGED}*",)).fetchone()
    return int(staged[0]) if staged and not _is_staging(file) else None


def _is_staging(file: DatabaseFile) -> bool:
    """Whether any process is at work on staged conversations. If none is, they are abandoned."""
    try:
        with _folder_flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
    except BlockingIOError:
        return True


@contextmanager
def _folder_flock(file: DatabaseFile, operation: int) -> Iterator[None]:
    handle = os.open(file.path.parent, os.O_RDONLY)
    try:
        fcntl.flock(handle, operation)
        yield
    finally:
        os.close(handle)


def _delete_batch(db: Database, row_id: int) -> int:
    """Delete a batch of messages, and the conversation if none is left. Returns their size."""
    end, size = _next_batch(db, row_id, message_rows.MIN_POSITION)
    if size < BATCH_BYTES:
        db.execute("DELETE FROM conversations WHERE id = ?", (row_id,))
    else:
        db.execute("DELETE FROM messages WHERE conversation_id = ? AND position < ?", (row_id, end))
    return size


def _next_batch(db: Database, row_id: int, start: int) -> tuple[int, int]:
    """Where the batch of messages from position `start` on ends, and its size."""
    end, size = db.execute(
        f"""
        WITH RECURSIVE batch (next, size) AS (
            SELECT :start, 0
            UNION ALL
            SELECT position + 1, size + {_MESSAGE_BYTES} + length(CAST(
                content || ifnull(reasoning, '') || ifnull(tool_calls, '') || ifnull(metadata, '')
                || ifnull(response, '') || ifnull(provenance, '') AS BLOB
            )) + iif(images IS NULL, 0, {_PICTURE_BYTES})
            FROM batch CROSS JOIN messages WHERE size < {BATCH_BYTES} AND id = (
                SELECT id FROM messages WHERE conversation_id = :id AND position >= next
                ORDER BY position LIMIT 1
            )
        )
        SELECT max(next), max(size) FROM batch
        """,
        {"id": row_id, "start": start},
    ).fetchone()
    return end, size


def size_of(message: Message) -> int:
    others = (
        message.reasoning,
        message.tool_calls,
        message.metadata,
        message.response,
        message.provenance,
    )
    files = sum(len(picture.data or b"") for picture in message.images)
    text = len(message.content) + sum(len(str(each)) for each in others if each)
    return _MESSAGE_BYTES + text + files
