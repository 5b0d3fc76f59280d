"""Listing conversations by last use, and searching their messages."""

import re
import sqlite3
import threading
import time
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from sqlite_utils import Database

from sessions.conversation.records import Conversation
from sessions.conversation.store.rows import to_conversation
from sessions.conversation.store.words import words_of
from sessions.errors import InvalidRequest

Cursor = tuple[str, int]
"""The `updated` and `id` at which the previous page ended."""

_SECONDS_PER_PAGE: float = 2
_MAX_STEP = 1024  # The most conversations that one statement scans.
_START_OF_TIME = ("", 0)
_EXCERPT_LENGTH = 160
_CHARACTERS_BEFORE_MATCH = 40
# Thai, Lao, Myanmar, Khmer, kana and Han have no spaces, so a whole sentence counts as one word.
_UNSPACED_SCRIPT = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]"
)
_IN_PAGE = "owner = ? AND (updated, c.id) < (?, ?)"
_ORDER = "ORDER BY updated DESC, c.id DESC LIMIT ?"


class Listed(NamedTuple):
    """A conversation in a listing. In a search, `excerpt` and `message_id` show the match."""

    conversation: Conversation
    excerpt: str
    message_id: int | None = None


class Page(NamedTuple):
    """Part of a listing. `resume` is set if the time limit cut it short."""

    found: list[Listed]
    resume: Cursor | None = None


def recent(db: Database, owner: str, count: int, before: Cursor) -> list[Listed]:
    """A page of conversations, last used first, each with the start of its last message."""
    last = (
        f"SELECT substr(content, 1, {_EXCERPT_LENGTH}) FROM messages"
        " WHERE conversation_id = c.id ORDER BY position DESC LIMIT 1"
    )
    sql = f"SELECT *, ({last}) AS excerpt FROM conversations c WHERE {_IN_PAGE} {_ORDER}"
    found = db.query(sql, (owner, *before, count))
    return [Listed(to_conversation(row), row["excerpt"] or "") for row in found]


def search(db: Database, owner: str, count: int, before: Cursor, words: Sequence[str]) -> Page:
    """A page of the conversations in which one message has all `words`, with the last match.

    It scans the owner's conversations in page order, until the page is full or the time is up.
    """
    found: list[Listed] = []
    reached = before
    with _time_limit(db) as deadline:
        for reached, listed in _scan(db, owner, count, before, words):
            if listed:
                found.append(listed)
            if len(found) == count or reached == _START_OF_TIME:
                return Page(found)
            if time.monotonic() > deadline:
                break
    if reached == before:
        raise InvalidRequest(
            f"Searching a single conversation took over {_SECONDS_PER_PAGE} s. "
            "Search for fewer words, or put the rarest first.",
            field="q",
        )
    return Page(found, reached)


def _scan(
    db: Database, owner: str, count: int, before: Cursor, words: Sequence[str]
) -> Iterator[tuple[Cursor, Listed | None]]:
    """Yield each match with its cursor, and after each step the cursor that the scan reached."""
    last_match, needles = _last_match(words)
    step = 1  # Small at first, so that even a slow scan gets somewhere.
    while before != _START_OF_TIME:
        sql = f"SELECT updated, c.id FROM conversations c WHERE {_IN_PAGE} {_ORDER} OFFSET ?"
        end = db.execute(sql, (owner, *before, 1, step - 1)).fetchone() or _START_OF_TIME
        matches = db.execute(
            f"SELECT *, ({last_match}) AS message_id FROM conversations c"
            f" WHERE {_IN_PAGE} AND (updated, c.id) >= (?, ?) AND message_id {_ORDER}",
            (*needles, owner, *before, *end, count),
        )
        names = [column[0] for column in matches.description]
        for values in matches.fetchall():
            row = dict(zip(names, values, strict=True))
            excerpt = _excerpt_around(db, row["message_id"], words[0])
            listed = Listed(to_conversation(row), excerpt, row["message_id"])
            yield (row["updated"], row["id"]), listed
        yield end, None
        before = end
        step = min(2 * step, _MAX_STEP)


def _last_match(words: Sequence[str]) -> tuple[str, list[str]]:
    """The SQL for the id of the last message of conversation `c` with all `words`, and its values.

    Emoji, punctuation and unspaced scripts form no whole words, so they match anywhere in the text.
    """
    whole = [w for w in words if words_of(w).strip() and not _UNSPACED_SCRIPT.search(w)]
    partial = [word for word in words if word not in whole]
    conditions = ["instr(words, ?)"] * len(whole)
    conditions += ["instr(lower(content), lower(?))"] * len(partial)
    tables = "messages m CROSS JOIN words w ON w.message_id = m.id" if whole else "messages m"
    sql = (
        f"SELECT m.id FROM {tables} WHERE conversation_id = c.id AND {' AND '.join(conditions)}"
        " ORDER BY position DESC LIMIT 1"
    )
    return sql, [*map(words_of, whole), *partial]


@contextmanager
def _time_limit(db: Database) -> Iterator[float]:
    """Yield the deadline. A statement that runs past it is interrupted, which ends the block."""
    ended = threading.Event()

    def interrupt() -> None:
        while not ended.is_set():  # An interrupt between two statements has no effect.
            db.conn.interrupt()
            ended.wait(0.01)

    timer = threading.Timer(_SECONDS_PER_PAGE, interrupt)
    timer.start()
    try:
        yield time.monotonic() + _SECONDS_PER_PAGE
    except sqlite3.OperationalError as error:
        if getattr(error, "sqlite_errorcode", None) != sqlite3.SQLITE_INTERRUPT:
            raise
    finally:
        ended.set()
        timer.cancel()
        timer.join()


def _excerpt_around(db: Database, message_id: int, word: str) -> str:
    text: str = db.execute("SELECT content FROM messages WHERE id = ?", (message_id,)).fetchone()[0]
    core = re.escape(_fold(max(re.findall(r"\w+", word) or [word], key=len)))
    folded = _fold(text)
    found = re.search(rf"\b{core}\b", folded) or re.search(core, folded)
    start = max(found.start() - _CHARACTERS_BEFORE_MATCH, 0) if found else 0
    excerpt = text[start : start + _EXCERPT_LENGTH]
    return f"…{excerpt}" if start else excerpt


def _fold(text: str) -> str:
    """Remove case and accents, keeping each character at its index."""
    return text.translate({ord(c): unicodedata.normalize("NFD", c)[0].lower() for c in set(text)})
