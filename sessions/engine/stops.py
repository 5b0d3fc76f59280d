"""Turning sampled tokens into the text that may leave."""

import codecs
from bisect import bisect_left
from collections.abc import Iterable

from sessions.engine.constraints import grammar
from sessions.tokenizer import THINK_TAGS, Tokenizer

_MOST_HELD = 1024  # Characters, for a pattern. The start of a longer match has left already.


class StopPattern:
    """Finds a regular expression with automata, so in time linear in the text."""

    def __init__(self, match: str, ending: str) -> None:
        byte_tokenizer = grammar.byte_tokenizer()
        self._end_token = byte_tokenizer.eos_token
        self._match = grammar.matcher(byte_tokenizer, match, "stop_regex")
        self._ending = grammar.matcher(byte_tokenizer, ending, "stop_regex")
        self.guard = grammar.Guard("stop_regex", self._match, self._ending)

    def first_end(self, piece: str) -> int | None:
        """Reads on, and says where in `piece` the first match is complete."""
        for at, character in enumerate(piece, 1):
            self._ending.consume_tokens(list(character.encode()))
            if self._ending.is_accepting():
                return at
        return None

    def first_start(self, text: str, *, whole: bool) -> int:
        """Of a match that ends with `text`, or unless `whole` may go on beyond it."""
        for at in range(0 if whole else max(len(text) - _MOST_HELD, 0), len(text)):
            tokens = [*text[at:].encode(), *[self._end_token] * whole]
            if self._match.validate_tokens(tokens) == len(tokens):
                return at
        return 0 if whole else len(text)


class StopGate:
    """Lets text through up to the first stop, holding back what may be the start of one."""

    def __init__(self, stops: Iterable[str], pattern: StopPattern | None = None) -> None:
        self._stops = sorted(set(filter(None, stops)))
        self._pattern = pattern
        self.held = ""
        self.stopped_at: str | None = None

    def feed(self, piece: str) -> str:
        if self._pattern:
            with self._pattern.guard:
                return self._feed(piece)
        return self._feed(piece) if self._stops else piece

    def _feed(self, piece: str) -> str:
        text, self.held = self.held + piece, ""
        hits = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if self._pattern and (end := self._pattern.first_end(piece)):
            end += len(text) - len(piece)
            hits.append((end, self._pattern.first_start(text[:end], whole=True)))
        if hits:
            end, start = min(hits)
            self.stopped_at = text[start:end]
            return text[:start]
        start = self._pattern.first_start(text, whole=False) if self._pattern else len(text)
        start = next((at for at in range(start) if self._starts_a_stop(text[at:])), start)
        self.held = text[start:]
        return text[:start]

    def _starts_a_stop(self, tail: str) -> bool:
        index = bisect_left(self._stops, tail)
        return index < len(self._stops) and self._stops[index].startswith(tail)


class Detokenizer:
    """Gives whole characters only. A control token has no text, unless a stop string holds it."""

    def __init__(self, tokenizer: Tokenizer, stops: Iterable[str], skip: int = 0) -> None:
        """The first `skip` bytes are the prompt's, which token healing took back."""
        self._tokenizer, self._skip = tokenizer, skip
        self._stops = [*stops, *THINK_TAGS]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")

    def feed(self, token: int) -> str:
        if token in self._tokenizer.control:
            text = self._tokenizer.text_of(token)
            if not any(text in stop for stop in self._stops):
                return ""
        piece, skip = self._tokenizer.pieces[token], self._skip
        self._skip = max(skip - len(piece), 0)
        return self._decoder.decode(piece[skip:])
