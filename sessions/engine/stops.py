"""Turning sampled tokens into the text that may leave."""

import codecs
from bisect import bisect_left
from collections.abc import Iterable

from sessions.backends.vocabulary import Vocabulary


class StopGate:
    """Lets text through up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(set(filter(None, stops)))
        self.held = ""
        self.stopped_at: str | None = None

    def feed(self, piece: str) -> str:
        if not self._stops:
            return piece
        text, self.held = self.held + piece, ""
        hits = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits:
            end, start = min(hits)
            self.stopped_at = text[start:end]
            return text[:start]
        start = next((at for at in range(len(text)) if self._starts_a_stop(text[at:])), len(text))
        self.held = text[start:]
        return text[:start]

    def _starts_a_stop(self, tail: str) -> bool:
        index = bisect_left(self._stops, tail)
        return index < len(self._stops) and self._stops[index].startswith(tail)


class Detokenizer:
    """Gives whole characters only. A control token has no text, unless a stop string holds it."""

    def __init__(self, vocabulary: Vocabulary, stops: Iterable[str]) -> None:
        self._vocabulary = vocabulary
        self._stops = list(stops)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")

    def feed(self, token: int) -> str:
        if token in self._vocabulary.control:
            text = self._vocabulary.text_of(token)
            if not any(text in stop for stop in self._stops):
                return ""
        return self._decoder.decode(self._vocabulary.pieces[token])
