"""Packing recalled messages into a token budget, as the text that goes before a query."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from sessions.plumbing import clock
from sessions.prompt.speakers import one_line, transcript_label
from sessions.records import Json, Message
from sessions.store.search.named_days import MONTHS
from sessions.store.search.recall_blocks import MAX_MESSAGE_BYTES
from sessions.store.search.terms import clipped_query, terms_of

_HEADING = "Earlier in this conversation:"
_HEADING_ACROSS_ROOMS = "From earlier chats:"

_MAX_MESSAGES = 500
_MAX_MISSES = 12  # Messages that do not fit, before the search for one that does ends.
_MAX_EXCERPTS = 4
_EXCERPT_TOKENS = 96  # With less room left, whole short messages are of more use.
_MIN_LINE_TOKENS = 6
_MAX_TOKEN_CHARACTERS = 12  # On average. A longer text is taken not to fit, without counting.
_PIECE = re.compile(r"\S{1,24} ?")  # A word, or a part of a text that has no spaces.
_time = attrgetter("created", "id")


class Recalled(NamedTuple):
    """The text to show before a query, and the ids of its messages in the same order."""

    text: str = ""
    ids: Sequence[int] = ()
    elsewhere: Sequence[Json] = ()
    """The `uuid` and `id` of those from other rooms, which are not among `ids`."""


class _Line(NamedTuple):
    message: Message
    day: str
    text: str


def recall(
    ranked: Iterable[Message],
    query: str,
    budget: int,
    count_tokens: Callable[[str], int],
    timezone: str = "",
) -> Recalled:
    """As many of the best messages as fit in `budget` tokens. Of equal lines, the newest."""
    room = budget - count_tokens(_HEADING)
    lines: dict[str, _Line] = {}
    days: set[str] = set()
    misses = excerpts = 0

    def tokens(line: str) -> int:
        if len(line) > _MAX_TOKEN_CHARACTERS * budget:
            return budget + 1
        return count_tokens(f"\n{line}")

    for message in islice(ranked, _MAX_MESSAGES):
        content = one_line(message.content[:MAX_MESSAGE_BYTES])
        if not content:
            continue
        day = _date_line(message.created, timezone)
        day_tokens = 0 if day in days else tokens(day)
        label = f"{transcript_label(message)} "
        text = label + content
        if same := lines.get(text):
            if _time(message) > _time(same.message):
                lines[text] = _Line(message, day, text)
                days.add(day)
                room -= day_tokens
            continue
        cost = day_tokens + tokens(text)
        fits = cost <= room and len(message.content) <= MAX_MESSAGE_BYTES
        if not fits and excerpts < _MAX_EXCERPTS and (room >= _EXCERPT_TOKENS or not lines):
            excerpts += 1
            share = min(room, max(budget // 3, _EXCERPT_TOKENS))  # Leaves room for other messages.
            text = _excerpt(label, content, query, share - day_tokens, tokens)
            cost = day_tokens + tokens(text)
            fits = bool(text)
        if not fits:
            misses += 1
        else:
            lines[text] = _Line(message, day, text)
            days.add(day)
            room -= cost
        if misses == _MAX_MISSES or room < _MIN_LINE_TOKENS:
            break
    # Tokens can merge across lines, so the sum was an estimate.
    while lines:
        # By time, so that a correction follows what it corrects.
        if any(line.message.room for line in lines.values()):
            heading, order = _HEADING_ACROSS_ROOMS, _time
        else:
            heading, order = _HEADING, attrgetter("position", "id")
        in_order = sorted(lines.values(), key=lambda line: order(line.message))
        text = "\n".join([heading, *_with_dates(in_order)])
        if count_tokens(text) <= budget:
            messages = [line.message for line in in_order]
            elsewhere = [{"uuid": each.room, "id": each.id} for each in messages if each.room]
            return Recalled(text, [each.id for each in messages if not each.room], elsewhere)
        lines.popitem()
    return Recalled()


def _with_dates(lines: Iterable[_Line]) -> Iterator[str]:
    day = None
    for line in lines:
        if line.day != day:
            day = line.day
            yield day
        yield line.text


def _date_line(created: str, timezone: str) -> str:
    day = datetime.fromisoformat(created)
    with suppress(OverflowError):  # An imported time may be at the edge of the calendar.
        day = day.astimezone(clock.zone(timezone)) if timezone else day
    return f"{day.day} {MONTHS[day.month - 1][:3]} {day.year}"


def _excerpt(label: str, content: str, query: str, room: int, tokens: Callable[[str], int]) -> str:
    """A line of up to `room` tokens with the part of `content` that best matches, or ""."""
    if room < _MIN_LINE_TOKENS:
        return ""
    pieces = _PIECE.findall(content)
    wanted = set(terms_of(clipped_query(query)))
    terms = {piece: wanted.intersection(terms_of(piece)) for piece in set(pieces)}
    hits = [(at, terms[piece]) for at, piece in enumerate(pieces) if terms[piece]]
    width = min(room, len(pieces))
    while width:
        first = max(0, min(_best_centre(hits, width) - width // 2, len(pieces) - width))
        before = "… " if first else ""
        after = " …" if first + width < len(pieces) else ""
        line = label + before + "".join(pieces[first : first + width]).strip() + after
        if (cost := tokens(line)) <= room:
            return line
        width = min(width * room // cost, width * 9 // 10)
    return ""


def _best_centre(hits: Sequence[tuple[int, set[str]]], width: int) -> int:
    """The middle of the hits that fit in `width` pieces and have the most, and rarest, terms."""
    places: dict[str, list[int]] = {}
    for at, terms in hits:
        for term in terms:
            places.setdefault(term, []).append(at)
    # Windows overlap by half, so any hits within half a window of each other share one.
    step = max(width // 2, 1)
    windows: dict[int, dict[str, int]] = {}
    for term, found in places.items():
        for at in found:
            for window in (at // step - 1, at // step):
                windows.setdefault(window, {}).setdefault(term, at)

    def weight(term: str) -> float:
        return 1 / len(places[term])

    if not windows:
        return 0
    best = max(windows.values(), key=lambda window: sum(map(weight, sorted(window))))
    return (min(best.values()) + max(best.values())) // 2
