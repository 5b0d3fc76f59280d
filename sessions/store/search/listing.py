"""Listing conversations by last use, and searching their messages."""

import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from sqlite_utils import Database

from sessions.errors import InvalidRequest
from sessions.hashing import digest
from sessions.records import Conversation
from sessions.store.rows import to_conversation, to_json
from sessions.store.search import excerpts
from sessions.store.search.words import words_of

Cursor = tuple[str, int]
"""The `updated` and `id` at which the previous page ended."""

_SECONDS_PER_PAGE: float = 2
_MAX_STEP = 1024  # The most conversations that one statement scans.
_START_OF_TIME = ("", 0)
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
    sql = f"SELECT * FROM conversations c WHERE {_IN_PAGE} {_ORDER}"
    found = db.query(sql, (owner, *before, count))
    return [
        Listed(to_conversation(db, row), excerpts.of_last_message(db, row["id"])) for row in found
    ]


def list_version(db: Database, owner: str, count: int) -> str:
    """Changes when the first page of `count` conversations does. It reads only their index."""
    newest = f"SELECT id, updated FROM conversations c WHERE owner = ? {_ORDER}"
    sql = f"SELECT group_concat(id || ' ' || updated) FROM ({newest})"
    # One more row, which decides whether there is a next page.
    return digest(db.execute(sql, (owner, count + 1)).fetchone()[0])


def words_in(q: str) -> list[str]:
    return list(dict.fromkeys(q.replace("\0", " ").split()))


def search(
    db: Database,
    owner: str,
    count: int,
    before: Cursor,
    words: Sequence[str],
    everywhere: bool = False,
) -> Page:
    """A page of the conversations in which one message has all `words`, with the last match.

    With `everywhere`, a message's speaker and tool calls count too, and so does the uuid alone.
    It scans the owner's conversations in page order, until the page is full or the time is up.
    """
    found: list[Listed] = []
    reached = before
    with _time_limit(db) as deadline:
        for reached, listed in _scan(db, owner, count, before, words, everywhere):
            if listed:
                found.append(listed)
            if len(found) == count or reached == _START_OF_TIME:
                return Page(found)
            if time.monotonic() > deadline:
                break
    if reached == before:
        raise _too_slow()
    return Page(found, reached)


def matches(db: Database, row_id: int, words: Sequence[str], count: int) -> list[int]:
    """The ids of the last `count` matches that a search `everywhere` has in one conversation."""
    sql, needles = _matches(words, everywhere=True, conversation="?")
    with _time_limit(db):
        return [id for (id,) in db.execute(f"{sql} LIMIT ?", (row_id, *needles, count))][::-1]
    raise _too_slow()


def _too_slow() -> InvalidRequest:
    return InvalidRequest(
        f"Searching a single conversation took over {_SECONDS_PER_PAGE} s. "
        "Search for fewer words, or put the rarest first.",
        field="q",
    )


def _scan(
    db: Database, owner: str, count: int, before: Cursor, words: Sequence[str], everywhere: bool
) -> Iterator[tuple[Cursor, Listed | None]]:
    """Yield each match with its cursor, and after each step the cursor that the scan reached."""
    last_first, needles = _matches(words, everywhere, conversation="c.id")
    in_name = _name_test(words)
    step = 1  # Small at first, so that even a slow scan gets somewhere.
    while before != _START_OF_TIME:
        sql = f"SELECT updated, c.id FROM conversations c WHERE {_IN_PAGE} {_ORDER} OFFSET ?"
        end = db.execute(sql, (owner, *before, 1, step - 1)).fetchone() or _START_OF_TIME
        in_step, bounds = f"{_IN_PAGE} AND (updated, c.id) >= (?, ?)", (owner, *before, *end)
        named = []
        if everywhere:
            uuids = db.execute(f"SELECT id, uuid FROM conversations c WHERE {in_step}", bounds)
            named = [row_id for row_id, uuid in uuids.fetchall() if in_name(uuid)]
        found = db.execute(
            f"SELECT *, ({last_first} LIMIT 1) AS message_id FROM conversations c WHERE {in_step}"
            f" AND (message_id OR +c.id IN (SELECT value FROM json_each(?))) {_ORDER}",
            (*needles, *bounds, to_json(named), count),
        )
        names = [column[0] for column in found.description]
        for values in found.fetchall():
            row = dict(zip(names, values, strict=True))
            if message_id := row["message_id"]:
                excerpt = excerpts.around(db, message_id, words[0], everywhere=everywhere)
            else:
                excerpt = excerpts.of_last_message(db, row["id"])
            yield (row["updated"], row["id"]), Listed(to_conversation(db, row), excerpt, message_id)
        yield end, None
        before = end
        step = min(2 * step, _MAX_STEP)


def _needle(word: str) -> str:
    """What to find in `words_of` a text. Empty for emoji and punctuation, which match as typed."""
    folded = words_of(word)
    return folded.strip() if folded.isspace() or _UNSPACED_SCRIPT.search(folded) else folded


def _matches(words: Sequence[str], everywhere: bool, conversation: str) -> tuple[str, list[str]]:
    """The SQL for the ids of the messages with all `words`, last first, and its values."""
    tests = [_tests(word, everywhere) for word in sorted(words, key=lambda w: not _needle(w))]
    conditions = " AND ".join(f"({' OR '.join(each)})" for each in tests)
    tables = "messages m"
    if everywhere or any(map(_needle, words)):
        tables += " CROSS JOIN words w ON w.message_id = m.id"
    sql = (
        f"SELECT m.id FROM {tables} WHERE conversation_id = {conversation} AND {conditions}"
        " ORDER BY position DESC"
    )
    return sql, [needle for each in tests for needle in each.values()]


def _tests(word: str, everywhere: bool) -> dict[str, str]:
    """The SQL conditions, each with its value, of which a message with `word` meets one."""
    if needle := _needle(word):
        in_text, elsewhere = {"instr(words, ?)": needle}, {"instr(others, ?)": needle}
    else:
        in_text, elsewhere = {"instr(content, ?)": word}, {"instr(name, ?)": word}
    return in_text | elsewhere if everywhere else in_text


def _name_test(words: Sequence[str]) -> Callable[[str], bool]:
    """Whether each of `words` starts a word of a uuid, which people type only in part."""
    starts = [needle.rstrip() for word in words if (needle := _needle(word))]
    symbols = [word for word in words if not _needle(word)]

    def in_name(uuid: str) -> bool:
        folded = words_of(uuid)
        return all(each in folded for each in starts) and all(each in uuid for each in symbols)

    return in_name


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
