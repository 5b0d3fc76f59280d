"""The blocks of the recall index. Each is an inverted index of a few hundred adjacent messages.

A block is only a cache. Triggers delete it when one of its messages changes, which also erases it,
and messages that no stored block covers are analysed when they are searched.
"""

import secrets
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from datetime import datetime
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray
from sqlite_utils import Database

from sessions.store.search.named_days import quarter_hours
from sessions.store.search.terms import VERSION, terms_of

MAX_MESSAGE_BYTES = 2**16
"""Only this much of a message's start is indexed."""

_BLOCK_MESSAGES = 256  # So that one byte numbers them.
_BLOCK_BYTES = 2**15
_MAX_NAME_CHARACTERS = 100

HASH = np.dtype("<u4")
MESSAGE = np.dtype([("position", "<i8"), ("length", "<u4"), ("time", "<u4")])
"""`length` counts the terms of the content, and `time` is from `quarter_hours`."""

Row = tuple[int, bytes | None, str | None, str]
"""A message's position, the start of its content, its name and its time."""


class Block(NamedTuple):
    messages: bytes
    """A `MESSAGE` for each message, in order."""
    hashes: bytes
    """A `HASH` for each distinct term, sorted."""
    offsets: bytes
    """For each hash, where its postings start, and then where the last end."""
    postings: bytes
    """A byte for each occurrence of a term: the number of its message within the block."""

    def offset_array(self) -> NDArray[np.unsignedinteger]:
        return np.frombuffer(self.offsets, _offset_type(len(self.postings)))


class Span(NamedTuple):
    """The positions from `start` to before `end`, and the id of their block if it is stored."""

    start: int
    end: int
    block_id: int | None = None


_cache = LRUCache[int, Block](32 * 2**20, lambda block: sum(map(len, block)))
"""About 200,000 short messages. Reading the blocks would take most of a query's time."""
_cache_lock = threading.Lock()


def name_term(term: str) -> str:
    """The term under which messages are indexed whose speaker's name has `term`."""
    return f"@{term}"


def speaker_term(name: str) -> str:
    """The term under which the messages of exactly this speaker are indexed."""
    return f"={name[:_MAX_NAME_CHARACTERS]}"


def hashes_of(terms: Iterable[str]) -> NDArray[np.uint32]:
    """31 bits each, so that adding 1 cannot overflow."""
    return np.fromiter(map(zlib.crc32, map(str.encode, terms)), HASH) & np.uint32(0x7FFF_FFFF)


def spans(db: Database, conversation_row_id: int, start: int, end: int) -> list[Span]:
    """The stored blocks that overlap a range, and the gaps between them, in order."""
    stored = db.execute(
        "SELECT start_position, end_position, id FROM recall_blocks WHERE conversation_id = ?"
        " AND end_position > ? AND start_position < ? AND analyser = ? ORDER BY end_position",
        (conversation_row_id, start, end, VERSION),
    )
    found = []
    for block in map(Span._make, stored):
        if start < block.start:
            found.append(Span(start, block.start))
        found.append(block)
        start = block.end
    if start < end:
        found.append(Span(start, end))
    return found


def read(db: Database, conversation_row_id: int, start: int, end: int) -> Iterator[Block]:
    """Blocks with exactly the messages of a range, in order."""
    for span in spans(db, conversation_row_id, start, end):
        if span.block_id is not None:
            block = _stored_block(db, span.block_id)
            yield block if start <= span.start and span.end <= end else _cut(block, start, end)
            continue
        while rows := next_rows(db, conversation_row_id, span)[0]:
            yield built(rows)
            span = Span(rows[-1][0] + 1, span.end)


def of_rows(rows: Iterable[Row]) -> Iterator[Block]:
    """Blocks for messages from anywhere. Most stay the same while messages come and go."""
    batch: list[Row] = []
    for row in rows:
        batch.append(row)
        if (
            len(batch) == _BLOCK_MESSAGES
            or zlib.crc32(b"%d" % row[0]) % (_BLOCK_MESSAGES // 2) == 0
        ):
            yield built(batch)
            batch = []
    if batch:
        yield built(batch)


def next_rows(db: Database, conversation_row_id: int, span: Span) -> tuple[list[Row], bool]:
    """The first messages of `span`, as many as a block takes, and whether they fill it."""
    found = db.execute(
        # As text, `substr` would stop at a NUL.
        f"SELECT position, substr(CAST(content AS BLOB), 1, {MAX_MESSAGE_BYTES}), name, created"
        " FROM messages WHERE conversation_id = ? AND position >= ? AND position < ?"
        " ORDER BY position",
        (conversation_row_id, span.start, span.end),
    )
    rows: list[Row] = []
    size = 0
    with closing(found):
        for row in found:
            rows.append(row)
            size += len(row[1] or b"")
            if len(rows) == _BLOCK_MESSAGES or size >= _BLOCK_BYTES:
                return rows, True
    return rows, False


def build(rows: Sequence[Row]) -> Block:
    names = {name: _speaker_terms(name) for name in {row[2] for row in rows}}
    messages = []
    terms: list[str] = []
    counts = []
    for position, content, name, created in rows:
        own = terms_of((content or b"").decode(errors="ignore"))
        messages.append((position, len(own), quarter_hours(datetime.fromisoformat(created))))
        terms += own + names[name]
        counts.append(len(own) + len(names[name]))
    hashes = hashes_of(terms)
    postings = np.repeat(np.arange(len(rows)).astype(np.uint8), counts)
    order = np.argsort(hashes, kind="stable")
    distinct, offsets = np.unique(hashes[order], return_index=True)
    return Block(
        np.array(messages, MESSAGE).tobytes(),
        distinct.astype(HASH).tobytes(),
        np.append(offsets, len(terms)).astype(_offset_type(len(terms))).tobytes(),
        postings[order].tobytes(),
    )


@cached(_cache, key=lambda rows: hash(tuple(rows)), lock=_cache_lock)
def built(rows: Sequence[Row]) -> Block:
    """For messages that have no stored block, and that the next search will probably have too."""
    return build(rows)


def store(db: Database, conversation_row_id: int, span: Span, block: Block) -> None:
    """Store a block in place of all that it overlaps. The triggers rely on there being none."""
    place = (conversation_row_id, span.start, span.end)
    db.execute(
        "DELETE FROM recall_blocks"
        " WHERE conversation_id = ? AND end_position > ? AND start_position < ?",
        place,
    )
    # A random id names this content in every database and snapshot, so the cache is never stale.
    db.execute(
        "INSERT INTO recall_blocks (id, conversation_id, start_position, end_position, analyser,"
        " messages, hashes, offsets, postings) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (secrets.randbits(63), *place, VERSION, *block),
    )


@cached(_cache, key=lambda db, block_id: block_id, lock=_cache_lock)
def _stored_block(db: Database, block_id: int) -> Block:
    sql = "SELECT messages, hashes, offsets, postings FROM recall_blocks WHERE id = ?"
    return Block(*db.conn.execute(sql, (block_id,)).fetchone())


def _offset_type(postings: int) -> str:
    """Reading the blocks takes most of a query's time, so they are kept small."""
    return "<u2" if postings < 2**16 else "<u4"


def _cut(block: Block, start: int, end: int) -> Block:
    """The part of `block` from position `start` to before `end`."""
    messages = np.frombuffer(block.messages, MESSAGE)
    first, stop = messages["position"].searchsorted([start, end])
    postings = np.frombuffer(block.postings, np.uint8)
    is_kept = (first <= postings) & (postings < stop)
    kept_before = np.append(0, is_kept.cumsum())
    return Block(
        messages[first:stop].tobytes(),
        block.hashes,
        kept_before[block.offset_array()].astype(_offset_type(kept_before[-1])).tobytes(),
        (postings[is_kept] - first).astype(np.uint8).tobytes(),
    )


def _speaker_terms(name: str | None) -> list[str]:
    if not name:
        return []
    terms = terms_of(name[:_MAX_NAME_CHARACTERS])
    # One character of a Chinese or Japanese name occurs in too many other words.
    longer = [term for term in terms if len(term) > 1]
    return [speaker_term(name), *map(name_term, longer or terms)]
