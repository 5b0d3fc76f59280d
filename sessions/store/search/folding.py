"""The one way to fold text for a search, in any script.

The table `words` stores folded text, so a change here needs a migration.
"""

import re
import unicodedata
from functools import lru_cache

# Accents, the optional vowels of Hebrew and Arabic, and invisible marks within words. Other marks,
# such as the vowels of Devanagari and Thai or the voicing of kana, tell words apart.
_IGNORED = re.compile(
    "[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u065f\u0640\u0670\xad\u200d\ufe00-\ufe0f]"
)
_ASCII_FOLDED = "".join(c.lower() if c.isalnum() else " " for c in map(chr, range(128)))


def fold(text: str) -> str:
    """`text` without case, accents or full-width forms, and with spaces for all but its words."""
    if text.isascii():
        return text.translate(_ASCII_FOLDED)
    # One character can expand to 18, so the result is cut.
    text = unicodedata.normalize("NFKC", text)[: 2 * len(text) + 16]
    # Most code points are unassigned, and `isprintable` rules those out quickly.
    return text.translate(
        {ord(c): _fold(c) if c.isprintable() or _IGNORED.match(c) else " " for c in set(text)}
    )


@lru_cache(maxsize=8192)
def _fold(character: str) -> str:
    if character in "йЙ":  # A letter of its own, which the Russian stemmer needs.
        return "й"
    bare = _IGNORED.sub("", unicodedata.normalize("NFD", character.casefold()))
    letters = unicodedata.normalize("NFC", bare)
    return "".join(each if unicodedata.category(each)[0] in "LMN" else " " for each in letters)
