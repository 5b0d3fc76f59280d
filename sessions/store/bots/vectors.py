"""The embeddings of a bot's passages. They are only a cache, which is filled in the background."""

import threading
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from sqlite_utils import Database

from sessions.backends.embedding.base import Vectors
from sessions.records import Bot
from sessions.store import rows
from sessions.store.search.ranking import Numbers, Scores

_STORED = np.dtype("<f2")


class Meaning(NamedTuple):
    """A query's embedding, of length 1."""

    model: str
    """Identifies the embedding model, as only its own vectors compare."""
    vector: Vectors


class _Matrix(NamedTuple):
    version: object
    positions: Numbers
    vectors: Vectors


_matrices = LRUCache[tuple[int, str], _Matrix](2**29, lambda matrix: matrix.vectors.nbytes)
_lock = threading.Lock()


def count(db: Database, bot: Bot, model: str) -> int:
    sql = "SELECT count(*) FROM vectors WHERE library = ? AND model = ?"
    return int(db.execute(sql, (bot.library, model)).fetchone()[0])


def missing(
    db: Database, bot: Bot, model: str, limit: int, before: int
) -> list[tuple[int, str, str]]:
    """The position, id and text of passages before a position that lack a vector, newest first."""
    found = db.execute(
        "SELECT position, name, content FROM messages"
        " WHERE conversation_id = :library AND position < :before AND NOT EXISTS ("
        "  SELECT 1 FROM vectors WHERE library = :library AND model = :model AND passage = name"
        ") ORDER BY position DESC LIMIT :limit",
        {"library": bot.library, "model": model, "limit": limit, "before": before},
    )
    return list(found)


def insert(db: Database, bot: Bot, model: str, ids: Sequence[str], vectors: Vectors) -> None:
    """A passage that was deleted meanwhile gets none. Those of another model go."""
    values = {"library": bot.library, "model": model}
    for other in ("<", ">"):
        db.execute(f"DELETE FROM vectors WHERE library = :library AND model {other} :model", values)
    db.conn.executemany(
        "INSERT OR REPLACE INTO vectors SELECT :library, :model, :passage, :vector FROM messages"
        " WHERE conversation_id = :library AND name = :passage",
        [
            values | {"passage": id, "vector": vector.astype(_STORED).tobytes()}
            for id, vector in zip(ids, vectors, strict=True)
        ],
    )


def delete(db: Database, bot: Bot, ids: Collection[str]) -> None:
    if ids:
        db.execute(
            "DELETE FROM vectors WHERE library = ? AND passage IN (SELECT value FROM json_each(?))",
            (bot.library, rows.to_json(list(ids))),
        )


def similarities(db: Database, bot: Bot, meaning: Meaning) -> tuple[Numbers, Scores] | None:
    """The position of each passage that has a vector, and its cosine with the query."""
    if not (stored := count(db, bot, meaning.model)):
        return None
    key, version = (bot.library, meaning.model), (bot.revision, bot.updated, stored)
    with _lock:
        matrix = _matrices.get(key)
    if not matrix or matrix.version != version:
        found = db.execute(
            "SELECT position, vector FROM vectors CROSS JOIN messages"
            " WHERE library = :library AND model = :model"
            " AND conversation_id = :library AND name = passage",
            {"library": bot.library, "model": meaning.model},
        )
        positions, blobs = zip(*found, strict=True)
        vectors = np.frombuffer(b"".join(blobs), _STORED).reshape(len(blobs), -1)
        matrix = _Matrix(version, np.array(positions), vectors.astype(np.float32))
        if matrix.vectors.nbytes <= _matrices.maxsize:
            with _lock:
                _matrices[key] = matrix
    # Unlike a matrix product, this wakes no BLAS threads to compete with the model's.
    return matrix.positions, np.einsum("pd,d->p", matrix.vectors, meaning.vector)
