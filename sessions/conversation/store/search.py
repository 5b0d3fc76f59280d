"""Listing conversations by last use, and full-text search of their messages."""

import re
import unicodedata
from typing import NamedTuple

from sqlite_utils import Database

from sessions.conversation.records import Conversation
from sessions.conversation.store.rows import to_conversation

Cursor = tuple[str, int]
"""The `updated` and `id` at which the previous page ended."""

_EXCERPT_LENGTH = 160
_CHARACTERS_BEFORE_MATCH = 40
# Thai, Lao, Myanmar, Khmer, kana and Han have no spaces, so FTS5 indexes a sentence as one word.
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


def recent(db: Database, owner: str, count: int, before: Cursor) -> list[Listed]:
    """A page of conversations, last used first, each with the start of its last message."""
    last = (
        f"SELECT substr(content, 1, {_EXCERPT_LENGTH}) FROM messages"
        " WHERE conversation_id = c.id ORDER BY position DESC LIMIT 1"
    )
    sql = f"SELECT *, ({last}) AS excerpt FROM conversations c WHERE {_IN_PAGE} {_ORDER}"
    found = db.query(sql, (owner, *before, count))
    return [Listed(to_conversation(row), row["excerpt"] or "") for row in found]


def search(db: Database, owner: str, count: int, before: Cursor, words: list[str]) -> list[Listed]:
    """A page of the conversations in which one message has all `words`, with the newest match.

    Words that the FTS5 index cannot find, such as emoji or Chinese, are found by a substring scan.
    """
    indexed = [w for w in words if any(map(str.isalnum, w)) and not _UNSPACED_SCRIPT.search(w)]
    scanned = [word for word in words if word not in indexed]
    conditions = ["instr(lower(m.content), lower(?))"] * len(scanned)
    values = scanned
    if indexed:
        tables = (
            "search CROSS JOIN messages m ON m.id = search.rowid"
            " CROSS JOIN conversations c ON c.id = conversation_id"
        )
        phrases = " ".join('"{}"'.format(word.replace('"', '""')) for word in indexed)
        conditions = ["search MATCH ?", *conditions]
        values = [phrases, *scanned]
    else:  # Scan conversations in page order, so that the scan stops once the page is full.
        tables = "conversations c CROSS JOIN messages m ON c.id = conversation_id"
    found = db.query(
        f"SELECT c.*, max(m.id) AS message_id FROM {tables}"
        f" WHERE {' AND '.join(conditions)} AND {_IN_PAGE} GROUP BY updated, c.id {_ORDER}",
        (*values, owner, *before, count),
    )
    return [
        Listed(
            to_conversation(row),
            _excerpt_around(db, row["message_id"], words[0]),
            row["message_id"],
        )
        for row in list(found)
    ]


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
