"""Idempotency keys: what a change answered, kept in the transaction that made it."""

import json
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sqlite_utils import Database

from sessions.conversation.records import Address, timestamp
from sessions.errors import KeyReused

KEPT_FOR = timedelta(days=1)


@dataclass(frozen=True)
class Once:
    """A request that must change things at most once."""

    key: str
    request: str
    """A digest of what it asks."""


class AlreadyDone(Exception):
    def __init__(self, answer: Any) -> None:
        self.answer = answer


def check(db: Database, owner: str, once: Once | None) -> None:
    """Raises `AlreadyDone` for a retry, and `KeyReused` for another request."""
    sql = "SELECT request, answer FROM receipts WHERE owner = ? AND key = ? AND created > ?"
    if once and (row := db.execute(sql, (owner, once.key, timestamp(-KEPT_FOR))).fetchone()):
        if row[0] != once.request:
            raise KeyReused("This Idempotency-Key was used for another request. Use a new one.")
        raise AlreadyDone(json.loads(row[1]))


def keep(db: Database, address: Address, once: Once | None, answer: object) -> None:
    if once:
        check(db, address.owner, once)
        drop_old(db)
        text = json.dumps(answer, default=vars)
        db.execute(
            "INSERT INTO receipts (owner, uuid, key, request, answer, created)"
            " VALUES (?, ?, ?, ?, ?, ?)",
            (*address.key, once.key, once.request, text, timestamp()),
        )


def drop_old(db: Database) -> None:
    db.execute("DELETE FROM receipts WHERE created <= ?", (timestamp(-KEPT_FOR),))


def drop_for(db: Database, address: Address) -> None:
    db.execute("DELETE FROM receipts WHERE owner = ? AND uuid = ?", address.key)
