"""The form in which the table `words` keeps a message's text, speaker and tool calls for searching.

It is stored, so a change to it needs a migration.
"""

import json
import re
from collections.abc import Sequence

from sessions.params.validation import whole_characters
from sessions.records import Json
from sessions.store.search.folding import fold

_JSON_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


def words_of(text: str) -> str:
    """The words of `text` without case or accents, with one space around each: ` don t panic `."""
    words = f" {fold(text)} "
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
