"""The penalty that keeps a bot from repeating the wording of its own replies.

Like DRY, it penalises the word that would extend a repeat. Unlike DRY, it looks only at the bot's
replies, and it spares whatever may be a fact: numbers, names, parts of words, and the words that
others have used. It acts only on a reply's first line, so code, lists and verse can be repeated.
"""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache

from sessions import stop_words
from sessions.backends.base import Logits
from sessions.engine.base import Transcript
from sessions.tokenizer import Tokenizer

_REPLIES = 128
_RECENT_REPLIES = 10
_LINE_BYTES = 400
_LONGEST_MATCH = 5  # Words. A longer repeat counts as this long.
_USUAL_OPENINGS = 4
"""How many of the recent replies may start with the same word."""

_LINE_START = "\n"  # Counts as a word, so that a repeated opening is a longer match.
_NEXT_WORD = re.compile(r' ([^\W\d_]+|(?<=\n )["(])')
_LABEL = re.compile(r"\A\s*(?:[^\s:]+ )?[^\s:\d]+:(?= |\Z)")
_COMMON = frozenset(stop_words.SPACED.split())
_DECISIVE = frozenset(stop_words.DECISIVE.split())


class SelfRepeat:
    """The penalty of one sequence.

    A word loses `strength` logits for each word of the repeat after the first, and again for each
    further time that the recent replies have it there. The second term ends a habit, which a small
    model would otherwise strengthen with each reply.
    """

    def __init__(self, strength: float, tokenizer: Tokenizer, transcript: Transcript) -> None:
        self._strength = strength
        self._tokenizer = tokenizer
        lines = [_first_line(reply) for reply in transcript.replies[-_REPLIES:]]
        self._earlier = "".join(lines)
        self._recent_start = sum(map(len, lines[:-_RECENT_REPLIES]))
        self._others = "".join(f"{_LINE_START} {text}" for text in transcript.others).casefold()
        self._reply = b""
        self._tokens = cache(self._find_tokens)

    def add(self, token: int) -> None:
        self._reply += self._tokenizer.pieces[token]

    def apply(self, logits: Logits) -> None:
        if len(self._reply) > _LINE_BYTES or b"\n" in self._reply.lstrip():
            return
        line = _first_line(_LABEL.sub("", self._reply.decode(errors="replace")))
        words = line.rstrip(" ").split(" ")
        lengths: dict[str, int] = {}
        habits: Counter[str] = Counter()
        for word, length, is_recent in self._repeats(line, words):
            lengths[word] = max(length, lengths.get(word, 0))
            habits[word] += is_recent
        usual = _USUAL_OPENINGS if len(words) == 1 else 1
        for word, length in lengths.items():
            if penalty := length - 1 + min(max(habits[word] - usual, 0), _RECENT_REPLIES):
                for token in self._tokens(words[-1], word):
                    logits[token] -= self._strength * penalty

    def _repeats(self, line: str, words: list[str]) -> Iterator[tuple[str, int, bool]]:
        """For each earlier place with the line's last two words: the next word, and the match."""
        text = self._earlier + line
        endings = [" ".join(words[-n:]) for n in range(1, min(len(words), _LONGEST_MATCH) + 1)]
        shortest = " ".join(words[-2:])
        at = text.find(shortest)
        while at >= 0:
            end = at + len(shortest)
            if following := _NEXT_WORD.match(text, end):
                length = sum(text.endswith(ending, 0, end) for ending in endings)
                yield following[1], length, at >= self._recent_start
            at = text.find(shortest, end)

    def _find_tokens(self, before: str, word: str) -> list[int]:
        """The tokens that start `word`, unless it is spared after the word `before`."""
        if self._is_spared(before, word):
            return []
        spellings = [f" {word}", word] if before == _LINE_START else [f" {word}"]
        firsts = {token for each in spellings for token in self._tokenizer.encode_plain(each)[:1]}
        return [token for token in firsts if self._tokenizer.pieces[token].strip()]

    def _is_spared(self, before: str, word: str) -> bool:
        folded = word.casefold()
        if folded in _DECISIVE:
            return True
        if folded in _COMMON or not word.isalpha():
            return f"{before.casefold()} {folded}" in self._others
        is_name = word[0].isupper() and before[-1:] not in f".!?{_LINE_START}"
        return is_name or folded in self._others


def _first_line(reply: str) -> str:
    line = reply.lstrip()[:_LINE_BYTES].partition("\n")[0]
    return f"{_LINE_START} {line}"
