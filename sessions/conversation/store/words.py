"""The form in which the table `words` keeps a message's text for searching.

It is stored, so a change to it needs a migration.
"""

import unicodedata
from functools import lru_cache


def words_of(text: str) -> str:
    """The words of `text` without case or accents, with one space around each: ` don t panic `."""
    # Most code points are unassigned, and `isprintable` rules those out quickly.
    words = f" {text} ".translate({ord(c): _fold(c) if c.isprintable() else " " for c in set(text)})
    while "  " in words:  # Splitting a long text would take many times its memory.
        words = words.replace("  ", " ")
    return words


@lru_cache(maxsize=8192)
def _fold(character: str) -> str:
    parts = unicodedata.normalize("NFD", character).casefold()
    unaccented = (part for part in parts if not "\u0300" <= part <= "\u036f")
    return "".join(part if part.isalnum() else " " for part in unaccented)
