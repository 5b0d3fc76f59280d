"""Finding conversations: by their last use, and by words in their messages."""

import re
import unicodedata
from typing import NamedTuple

from sqlite_utils import Database

from sessions.conversation.records import Conversation
from sessions.conversation.store.rows import to_conversation

Cursor = tuple[str, int]
"""The `updated` and `id` at which the previous page ended."""

_EXCERPT, _LEAD = 160, 40
# Thai, Lao, Myanmar, Khmer, kana and Han: a whole sentence of these is one word to the index.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]"
)
_PAGE = "owner = ? AND (updated, c.id) < (?, ?)"
_ORDER = "ORDER BY updated DESC, c.id DESC LIMIT ?"


class Listed(NamedTuple):
    conversation: Conversation
    excerpt: str
    message_id: int | None = None


def recent(db: Database, owner: str, count: int, before: Cursor) -> list[Listed]:
    last = (
        f"SELECT substr(content, 1, {_EXCERPT}) FROM messages"
        " WHERE conversation_id = c.id ORDER BY position DESC LIMIT 1"
    )
    sql = f"SELECT *, ({last}) AS excerpt FROM conversations c WHERE {_PAGE} {_ORDER}"
    found = db.query(sql, (owner, *before, count))
    return [Listed(to_conversation(row), row["excerpt"] or "") for row in found]


def search(db: Database, owner: str, count: int, before: Cursor, words: list[str]) -> list[Listed]:
    """The conversations with a message that holds all `words`, each with the newest such one."""
    indexed = [w for w in words if any(map(str.isalnum, w)) and not _UNSPACED.search(w)]
    scanned = [word for word in words if word not in indexed]
    conditions, values = ["instr(lower(m.content), lower(?))"] * len(scanned), scanned
    if indexed:
        tables = (
            "search CROSS JOIN messages m ON m.id = search.rowid"
            " CROSS JOIN conversations c ON c.id = conversation_id"
        )
        phrases = " ".join('"{}"'.format(word.replace('"', '""')) for word in indexed)
        conditions, values = ["search MATCH ?", *conditions], [phrases, *scanned]
    else:  # In the order of the page, so that the scan ends once it is full.
        tables = "conversations c CROSS JOIN messages m ON c.id = conversation_id"
    found = db.query(
        f"SELECT c.*, max(m.id) AS message_id FROM {tables}"
        f" WHERE {' AND '.join(conditions)} AND {_PAGE} GROUP BY updated, c.id {_ORDER}",
        (*values, owner, *before, count),
    )
    return [
        Listed(to_conversation(row), _around(db, row["message_id"], words[0]), row["message_id"])
        for row in list(found)
    ]


def _around(db: Database, message_id: int, word: str) -> str:
    text: str = db.execute("SELECT content FROM messages WHERE id = ?", (message_id,)).fetchone()[0]
    core = re.escape(_folded(max(re.findall(r"\w+", word) or [word], key=len)))
    folded = _folded(text)
    found = re.search(rf"\b{core}\b", folded) or re.search(core, folded)
    start = max(found.start() - _LEAD, 0) if found else 0
    return "…" * bool(start) + text[start : start + _EXCERPT]


def _folded(text: str) -> str:
    """Without case and accents, and as long as before."""
    return text.translate({ord(c): unicodedata.normalize("NFD", c)[0].lower() for c in set(text)})
