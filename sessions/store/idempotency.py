"""Idempotency records: the result of a change, stored in the transaction that made the change.

A result can quote messages, whose ids are then from `first_id` to `last_id`. When one of them is
removed, the result is erased. The key outlives even its conversation, so a retry repeats nothing.
"""

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from sqlite_utils import Database

from sessions.caller import IdempotencyKey
from sessions.errors import Conflict, KeyReused
from sessions.records import ConversationId, Json, Reply, timestamp
from sessions.store import rows
from sessions.store.stored_reply import reply_to_json

KEPT_FOR = timedelta(days=1)

_ERASE = "UPDATE receipts SET answer = '', first_id = NULL, last_id = NULL"
_ANY_MESSAGE = (1, 2**63 - 1)
_EXPIRED = "SELECT rowid FROM receipts WHERE created <= ? LIMIT 500"


class AlreadyDone(Exception):
    """The request is a retry. `answer` is the first try's result, as JSON."""

    def __init__(self, answer: Any) -> None:
        self.answer = answer


def check(db: Database, owner: str, idempotency_key: IdempotencyKey | None) -> None:
    """Raises unless the key is new. A retry gets `AlreadyDone`, or an error if that is erased."""
    if idempotency_key is None:
        return
    sql = "SELECT request, answer, uuid FROM receipts WHERE owner = ? AND key = ? AND created > ?"
    if not (row := db.execute(sql, (owner, idempotency_key.key, timestamp(-KEPT_FOR))).fetchone()):
        return
    request, answer, uuid = row
    if request not in (idempotency_key.request, idempotency_key.whole_request):
        raise KeyReused("This Idempotency-Key was used for another request. Use a new one.")
    if answer:
        raise AlreadyDone(json.loads(answer))
    rows.require_conversation(db, ConversationId(uuid, owner))
    raise Conflict(
        "This request was already carried out. Its response has been erased, because a "
        "message in it was changed or deleted. To do it again, use a new Idempotency-Key."
    )


def keep(
    db: Database,
    conversation_id: ConversationId,
    idempotency_key: IdempotencyKey | None,
    answer: object,
) -> None:
    if idempotency_key is None:
        return
    check(db, conversation_id.owner, idempotency_key)
    stored = reply_to_json(answer) if isinstance(answer, Reply) else answer
    db.execute(
        "INSERT OR REPLACE INTO receipts"
        " (owner, uuid, key, request, answer, created, first_id, last_id)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        (
            *conversation_id.key,
            idempotency_key.key,
            idempotency_key.request,
            json.dumps(stored),
            timestamp(),
            *_id_range(stored),
        ),
    )


def erase_quotes(db: Database, conversation_row_id: int, message_ids: Sequence[int]) -> None:
    """Erase the results that quote one of these messages."""
    db.execute(
        f"{_ERASE} WHERE rowid IN (SELECT r.rowid FROM conversations c"
        " CROSS JOIN json_each(?) removed CROSS JOIN receipts r"
        " WHERE c.id = ? AND r.owner = c.owner AND r.uuid = c.uuid"
        " AND last_id >= removed.value AND first_id <= removed.value)",
        (json.dumps(message_ids), conversation_row_id),
    )


def erase_all_quotes(db: Database, conversation_id: ConversationId) -> None:
    sql = f"{_ERASE} WHERE owner = ? AND uuid = ? AND last_id IS NOT NULL"
    db.execute(sql, conversation_id.key)


def has_expired(db: Database) -> bool:
    return bool(db.execute(_EXPIRED, (timestamp(-KEPT_FOR),)).fetchone())


def drop_expired(db: Database) -> None:
    """Delete one batch of the records that are past their time."""
    db.execute(f"DELETE FROM receipts WHERE rowid IN ({_EXPIRED})", (timestamp(-KEPT_FOR),))


def _quoted(answer: Any) -> Sequence[Json]:
    """The messages in the stored result of a turn, an append or an edit."""
    if not isinstance(answer, dict):
        return []
    if "finished" in answer:
        content = answer.get("content") or answer["finished"]["text"]
        return [{"id": answer["reply_id"], "content": content}]
    if "content" in answer:
        return [answer]
    return list(answer.get("messages", []))


def _id_range(answer: Any) -> tuple[int, int] | tuple[None, None]:
    ids = [message["id"] for message in _quoted(answer)]
    if None in ids:  # The text of a cancelled regenerate is in no message.
        return _ANY_MESSAGE
    return (min(ids), max(ids)) if ids else (None, None)
