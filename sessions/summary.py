"""A rolling summary, as parts that each know which messages they were written from.

So a change to a message outdates only the part that drew on it, and never the user's own text.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

BEFORE_ALL = -(2**53)
"""Where the source of a summary starts, if it was stored without parts."""
# Not after an abbreviation such as "Dr." or "St."
SENTENCE_END = re.compile(r"(?:(?<!\b[A-Z])(?<!\b[A-Z][a-z])\.|[!?])\s+|[。！？\n]\s*")
_PRONOUN = re.compile(r"\W*(?:s?he|they|his|her|their)\b", re.I)


class Part(NamedTuple):
    """Whole lines of a summary."""

    text: str | None
    """None if a message has changed, so that the model has to write the part again."""
    source: range | None = None
    """The positions of the messages that the model wrote it from. None if the user wrote it."""


@dataclass(frozen=True)
class Summary:
    """A rolling summary of the messages before the position `end`."""

    parts: Sequence[Part]
    """Empty once the user has cleared it. Those messages are then not summarised again."""
    end: int

    @classmethod
    def of_unknown_origin(cls, text: str, end: int) -> "Summary":
        """A summary that was stored without parts counts as the model's."""
        return cls((Part(text, range(BEFORE_ALL, end)),) if text else (), end)

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.parts if part.text is not None)

    @property
    def outdated(self) -> range | None:
        """The source of the first part that has to be written again."""
        return next((part.source for part in self.parts if part.text is None), None)

    def if_before(self, position: int) -> "Summary | None":
        return self if self.end <= position else None

    def written_before(self, position: int) -> list[Part]:
        """The model's parts about the messages before `position`."""
        return [p for p in self.parts if p.text and p.source and p.source.stop <= position]

    def with_part(self, new: Part) -> "Summary":
        """The model's `new` part replaces those that were written from the same messages."""
        assert new.source
        parts = [new] if new.text else []
        before: list[Part] = []
        after: list[Part] = []
        has_replaced = False
        for part in self.parts:
            if not _overlap(part.source, new.source):
                (after if has_replaced else before).append(part)
                continue
            has_replaced = True
            if part.source and part.source.stop > new.source.stop:
                after.append(Part(None, range(new.source.stop, part.source.stop)))
        return Summary(_once(before + parts + after), max(self.end, new.source.stop))

    def is_outdated_in(self, source: range) -> bool:
        return any(part.text is None and _overlap(part.source, source) for part in self.parts)

    def after_change(self, positions: Sequence[int], end: int) -> "Summary":
        """The messages at `positions` were edited or removed. The history now stops at `end`."""
        parts = []
        for part in self.parts:
            if part.source is None or not any(each in part.source for each in positions):
                parts.append(part)
            elif remaining := range(part.source.start, min(part.source.stop, end)):
                parts.append(Part(None, remaining))
        return Summary(_once(parts), min(self.end, end))

    def without_mentions(self, name: str) -> "Summary":
        """Without the user's sentences that name this speaker, or go on about them."""
        parts = []
        for part in self.parts:
            kept = part.text if part.source else _without_mentions(part.text or "", name)
            if kept == part.text or kept:
                parts.append(part._replace(text=kept))
        return replace(self, parts=tuple(parts))

    def fitted(self, fits: Callable[[str], bool]) -> "Summary":
        """Drop the model's oldest sentences until the text fits. Recall can still find those."""
        count = sum(len(_sentences(part.text)) for part in self.parts if part.source and part.text)
        dropped = bisect_left(
            range(count - 1), True, key=lambda n: fits(self._without_first(n).text)
        )
        return self._without_first(dropped)

    def _without_first(self, count: int) -> "Summary":
        parts = []
        for part in self.parts:
            sentences = _sentences(part.text) if part.source and part.text else []
            if not sentences:
                parts.append(part)
            elif count < len(sentences):
                parts.append(part._replace(text="".join(sentences[count:])))
            count = max(count - len(sentences), 0)
        return replace(self, parts=tuple(parts))


def edited_summary(text: str, end: int, old: Iterable[Summary | None]) -> Summary:
    """The user's `text`. A line that is still as the model wrote it keeps its source."""
    sources = {
        line.strip(): part.source
        for summary in filter(None, old)
        for part in summary.parts
        for line in (part.text or "").split("\n")
        if part.source and line.strip()
    }
    runs = groupby(text.split("\n") if text else (), lambda line: sources.get(line.strip()))
    return Summary(tuple(Part("\n".join(lines), source) for source, lines in runs), end)


def _without_mentions(text: str, name: str) -> str:
    # Only a Latin letter continues a name, as many other scripts have no spaces between words.
    mention = re.compile(rf"(?<![a-z]){re.escape(name)}(?![a-z])", re.I)
    if not mention.search(text):
        return text
    kept = []
    is_about_them = False
    for sentence in _sentences(text):
        is_about_them = bool(
            mention.search(sentence) or (is_about_them and _PRONOUN.match(sentence))
        )
        if not is_about_them:
            kept.append(sentence)
    rest = "".join(kept).rstrip()
    return "" if mention.search(rest) else rest  # The name itself may look like two sentences.


def _overlap(one: range | None, other: range) -> bool:
    return one is not None and one.start < other.stop and other.start < one.stop


def _once(parts: Sequence[Part]) -> tuple[Part, ...]:
    """The user may have split a part. It is written again only once."""
    return tuple(p for at, p in enumerate(parts) if p.text is not None or p not in parts[:at])


def _sentences(text: str) -> list[str]:
    """Each with the white space after it."""
    starts = [0, *(found.end() for found in SENTENCE_END.finditer(text))]
    return [text[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True) if text[a:b]]
