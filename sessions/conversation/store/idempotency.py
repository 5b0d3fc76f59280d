"""Idempotency records: the result of a change, stored in the transaction that made the change."""

import json
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sqlite_utils import Database

from sessions.conversation.records import ConversationId, Reply, timestamp
from sessions.conversation.store.stored_reply import reply_to_json
from sessions.errors import KeyReused

KEPT_FOR = timedelta(days=1)


@dataclass(frozen=True)
class IdempotencyKey:
    """Identifies a request that must take effect at most once."""

    key: str
    request: str
    """A digest of the request's method, route and body."""


class AlreadyDone(Exception):
    """The request is a retry. `answer` is the first try's result, as JSON."""

    def __init__(self, answer: Any) -> None:
        self.answer = answer


def check(db: Database, owner: str, idempotency_key: IdempotencyKey | None) -> None:
    """Raises `AlreadyDone` for a retry, and `KeyReused` for another request."""
    sql = "SELECT request, answer FROM receipts WHERE owner = ? AND key = ? AND created > ?"
    if idempotency_key and (
        row := db.execute(sql, (owner, idempotency_key.key, timestamp(-KEPT_FOR))).fetchone()
    ):
        if row[0] != idempotency_key.request:
            raise KeyReused("This Idempotency-Key was used for another request. Use a new one.")
        raise AlreadyDone(json.loads(row[1]))


def keep(
    db: Database,
    conversation_id: ConversationId,
    idempotency_key: IdempotencyKey | None,
    answer: object,
) -> None:
    if idempotency_key:
        check(db, conversation_id.owner, idempotency_key)
        drop_old(db)
        text = json.dumps(reply_to_json(answer) if isinstance(answer, Reply) else answer)
        db.execute(
            "INSERT INTO receipts (owner, uuid, key, request, answer, created)"
            " VALUES (?, ?, ?, ?, ?, ?)",
            (*conversation_id.key, idempotency_key.key, idempotency_key.request, text, timestamp()),
        )


def drop_old(db: Database) -> None:
    db.execute("DELETE FROM receipts WHERE created <= ?", (timestamp(-KEPT_FOR),))


def drop_for(db: Database, conversation_id: ConversationId) -> None:
    db.execute("DELETE FROM receipts WHERE owner = ? AND uuid = ?", conversation_id.key)
