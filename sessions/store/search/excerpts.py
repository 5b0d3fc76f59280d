"""The piece of a message that a list or a search result shows."""

import json
import re
import string

from sqlite_utils import Database

from sessions.prompt.thought import with_reasoning_apart
from sessions.records import Message
from sessions.store.search.folding import fold
from sessions.store.search.words import calls_text

LENGTH = 160
_CHARACTERS_BEFORE_MATCH = 40
_LONGEST_THOUGHT = 100_000
_PUNCTUATION = str.maketrans(dict.fromkeys(string.punctuation, " "))


def of_last_message(db: Database, conversation_row_id: int) -> str:
    """The start of its text after any thought, or of its tool calls if it has no text."""
    row = db.execute(
        f"SELECT role, substr(content, 1, {_LONGEST_THOUGHT}), tool_calls FROM messages"
        " WHERE conversation_id = ? ORDER BY position DESC LIMIT 1",
        (conversation_row_id,),
    ).fetchone()
    if not row:
        return ""
    role, content, calls = row
    text = with_reasoning_apart(Message(role, content)).content
    return (text if text.strip() or not calls else calls_text(json.loads(calls)))[:LENGTH]


def around(db: Database, message_id: int, word: str, *, everywhere: bool) -> str:
    """Where `word` is in the message's text, or with `everywhere` in its calls or speaker."""
    sql = "SELECT content, name, tool_calls FROM messages WHERE id = ?"
    content, name, stored_calls = db.execute(sql, (message_id,)).fetchone()
    texts: list[str] = [content]
    if everywhere:
        calls = calls_text(json.loads(stored_calls or "[]"))
        texts += [calls, f"{name}: {content.strip() or calls}" if name else ""]
    longest = max(
        _aligned(word).replace("\0", "").translate(_PUNCTUATION).split() or [word], key=len
    )
    core = "\0*".join(map(re.escape, longest))
    folded = [_aligned(text) for text in texts]
    for pattern in (rf"\b{core}\b", core):
        for text, searched in zip(texts, folded, strict=True):
            if found := re.search(pattern, searched):
                start = max(found.start() - _CHARACTERS_BEFORE_MATCH, 0)
                return ("…" if start else "") + text[start : start + LENGTH]
    return next(filter(None, texts), "")[:LENGTH]


def _aligned(text: str) -> str:
    """`fold`, with each character at its index. Symbols stay, and a dropped mark becomes NUL."""
    firsts = {c: fold(c)[:1] or "\0" for c in set(text)}
    return text.translate({ord(c): first for c, first in firsts.items() if first != " "})
