"""The form in which the table `words` keeps a message's text, speaker and tool calls for searching.

It is stored, so a change to it needs a migration.
"""

import json
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from sessions.params.validation import whole_characters
from sessions.records import Json

_JSON_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


def words_of(text: str) -> str:
    """The words of `text` without case or accents, with one space around each: ` don t panic `."""
    # Most code points are unassigned, and `isprintable` rules those out quickly.
    words = f" {text} ".translate({ord(c): _fold(c) if c.isprintable() else " " for c in set(text)})
    while "  " in words:  # Splitting a long text would take many times its memory.
        words = words.replace("  ", " ")
    return words


def other_words_of(name: str | None, tool_calls: Sequence[Json] | None) -> str:
    """The words of a message's speaker and tool calls. Empty if it has neither."""
    return words_of(f"{name or ''} {calls_text(tool_calls or ())}") if name or tool_calls else ""


def calls_text(tool_calls: Sequence[Json]) -> str:
    """Such as `weather({"city": "Tromsø"})`, with the arguments' JSON escapes decoded."""
    functions = (call["function"] for call in tool_calls)
    text = whole_characters(" ".join(f"{f['name']}({f['arguments']})" for f in functions))
    return _JSON_ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text)


@lru_cache(maxsize=8192)
def _fold(character: str) -> str:
    parts = unicodedata.normalize("NFD", character).casefold()
    unaccented = (part for part in parts if not "\u0300" <= part <= "\u036f")
    return "".join(part if part.isalnum() else " " for part in unaccented)
