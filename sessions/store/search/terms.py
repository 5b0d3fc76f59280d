"""The analyser of the recall index, which turns text in any language into terms.

Each word's script decides how it is treated, so no language is detected. Case, accents and
full-width forms are folded. A word gives its stem, and its first letters as a weaker term, which
matches the inflections that the stemmer does not know. Scripts without spaces give n-grams.
"""

import re
import unicodedata
import zlib
from functools import lru_cache

from Stemmer import Stemmer, version

from sessions import stop_words
from sessions.store.search.folding import fold

VERSION = zlib.crc32(f"5 {version()} {unicodedata.unidata_version}".encode())
"""Identifies the analyser. Raise the number whenever a text's terms or a block's layout change."""

PREFIX_MARK = "*"
"""Ends a term that holds only the first letters of a word."""

_PREFIX_LETTERS = 4
_MAX_WORD_LETTERS = 40
_MAX_QUERY_CHARACTERS = 2000

# By the first word of a character's Unicode name.
_STEMMERS = {
    "LATIN": "english",
    "CYRILLIC": "russian",
    "GREEK": "greek",
    "DEVANAGARI": "hindi",
    "TAMIL": "tamil",
}
# A light stemmer for articles and common suffixes. Snowball's keeps "cat" and "the cat" apart.
_ARABIC_WORD = re.compile("(?:[وبكف]?ال|لل)?(..+?)(?:ات|ان|ون|ين|تي|تك|ته|تها|ها|نا|ية|ة|ه|ي)?")
_HAN = "\u3005\u3400-\u9fff\U00020000-\U000323af"
_HIRAGANA = "\u3041-\u309f"
_KATAKANA = "\u30a0-\u30ff"
_HANGUL = "\uac00-\ud7a3"
_SOUTHEAST_ASIAN = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese and Khmer.
_UNSPACED_RUN = re.compile(
    f"([{_HAN}]+|[{_HIRAGANA}]+|[{_KATAKANA}]+|[{_HANGUL}]+|[{_SOUTHEAST_ASIAN}]+)"
)
_IDEOGRAPH = re.compile(f"[{_HAN}]")
_SYLLABLE = re.compile(f"[{_HANGUL}]")


def terms_of(text: str) -> list[str]:
    """The terms of `text`, with repeats."""
    terms: list[str] = []
    for word in fold(text).split():
        # The cache would keep a long word alive, and it seldom comes twice.
        terms += _cached_terms(word) if len(word) <= _MAX_WORD_LETTERS else _word_terms(word)
    return terms


def clipped_query(text: str) -> str:
    """The part of a query that is searched for. A long one asks at its start or its end."""
    if len(text) <= _MAX_QUERY_CHARACTERS:
        return text
    half = _MAX_QUERY_CHARACTERS // 2
    return f"{text[:half]} {text[-half:]}"


_STOP_WORDS = frozenset(fold(stop_words.SPACED).split())
_UNSPACED_STOP_WORD = re.compile("|".join(fold(stop_words.UNSPACED).split()))


def _word_terms(word: str) -> tuple[str, ...]:
    if word in _STOP_WORDS:
        return ()
    terms: list[str] = []
    for number, run in enumerate(_UNSPACED_RUN.split(word)):
        if number % 2:
            for part in filter(None, _UNSPACED_STOP_WORD.split(run)):
                terms += _ngrams(part)
        elif run and run not in _STOP_WORDS:
            terms += _stem_and_prefix(run[:_MAX_WORD_LETTERS])
    return tuple(terms)


_cached_terms = lru_cache(maxsize=2**15)(_word_terms)


def _ngrams(run: str) -> list[str]:
    bigrams = [run[at : at + 2] for at in range(len(run) - 1)]
    if _IDEOGRAPH.match(run):
        return [*run, *bigrams]
    if _SYLLABLE.match(run):  # A Korean noun may be one syllable, with a particle after it.
        return [run[0] + PREFIX_MARK, *bigrams]
    return bigrams


def _stem_and_prefix(word: str) -> list[str]:
    stem = _stem(word)
    if len(stem) < _PREFIX_LETTERS or word[0].isdigit():
        return [stem]
    return [stem, stem[:_PREFIX_LETTERS] + PREFIX_MARK]


def _stem(word: str) -> str:
    script = unicodedata.name(word[0], "").partition(" ")[0]
    if script == "ARABIC" and (match := _ARABIC_WORD.fullmatch(word)):
        return match[1]
    if script in _STEMMERS:
        # A stemmer is cheap to make, and must not be shared between threads.
        return str(Stemmer(_STEMMERS[script], 0).stemWord(word))
    return word
