"""Incremental detokenization, and matching stop strings and stop patterns in streamed text."""

import codecs
from bisect import bisect_left
from collections.abc import Iterable

from sessions.engine.constraints import grammar
from sessions.tokenizer import THINK_TAGS, Tokenizer

# The most characters held back for a pattern. The start of a longer match is already sent.
_MAX_HELD = 1024


class StopPattern:
    """Matches `stop_regex` with llguidance's automata, so in linear time with no backtracking."""

    def __init__(self, match: str, ending: str) -> None:
        """Takes the two grammars from `stop_grammars`."""
        byte_tokenizer = grammar.byte_tokenizer()
        self._end_token = byte_tokenizer.eos_token
        self._match = grammar.new_matcher(byte_tokenizer, match, "stop_regex")
        self._ending = grammar.new_matcher(byte_tokenizer, ending, "stop_regex")
        self.guard = grammar.MatcherGuard("stop_regex", self._match, self._ending)

    def first_end(self, piece: str) -> int | None:
        """Consume `piece`, and return the offset in it at which the first match ends."""
        for at, character in enumerate(piece, 1):
            self._ending.consume_tokens(list(character.encode()))
            if self._ending.is_accepting():
                return at
        return None

    def first_start(self, text: str, *, whole: bool) -> int:
        """The start of the earliest match that runs to the end of `text`.

        Unless `whole` is set, a partial match that more text could complete counts too.
        """
        earliest = 0 if whole else max(len(text) - _MAX_HELD, 0)
        for at in range(earliest, len(text)):
            tokens = list(text[at:].encode())
            if whole:
                tokens.append(self._end_token)
            if self._match.validate_tokens(tokens) == len(tokens):
                return at
        return 0 if whole else len(text)


class StopGate:
    """Passes text through up to the first stop, holding back any text that may begin a stop."""

    def __init__(self, stops: Iterable[str], pattern: StopPattern | None = None) -> None:
        self._stops = sorted(set(filter(None, stops)))
        self._pattern = pattern
        self.held = ""
        self.stopped_at: str | None = None
        """The text that matched, once a stop is found."""

    def feed(self, piece: str) -> str:
        """Take more text, and return the part that is now safe to send."""
        if self._pattern:
            with self._pattern.guard:
                return self._feed(piece)
        return self._feed(piece) if self._stops else piece

    def _feed(self, piece: str) -> str:
        text = self.held + piece
        self.held = ""
        hits = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if self._pattern and (end := self._pattern.first_end(piece)):
            end += len(text) - len(piece)
            hits.append((end, self._pattern.first_start(text[:end], whole=True)))
        if hits:
            end, start = min(hits)  # The stop that ends first wins.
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
    """Decodes tokens one by one into whole characters.

    Special tokens give no text, unless they are reasoning tags or part of a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Iterable[str], skip_bytes: int = 0) -> None:
        """The first `skip_bytes` are dropped: they repeat the prompt's end, for token healing."""
        self._tokenizer = tokenizer
        self._skip_bytes = skip_bytes
        self._stops = [*stops, *THINK_TAGS]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")

    def feed(self, token: int) -> str:
        if token in self._tokenizer.control:
            text = self._tokenizer.text_of(token)
            if not any(text in stop for stop in self._stops):
                return ""
        piece = self._tokenizer.pieces[token]
        skip = self._skip_bytes
        self._skip_bytes = max(skip - len(piece), 0)
        return self._decoder.decode(piece[skip:])
