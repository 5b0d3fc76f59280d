"""What a bot gives a prompt: its system prompt and examples, passages, and the time."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from sessions.plumbing import clock
from sessions.prompt.cast import persona_names
from sessions.prompt.renderer import FixedParts, Renderer
from sessions.records import Bot, Message, Passage
from sessions.store.search.named_days import MONTHS, WEEKDAYS

_HEADING = "From your documents:"
_MAX_MISSES = 4  # Passages that do not fit, before the search for one that does ends.
_MAX_PASSAGES = 200


class Excerpts(NamedTuple):
    """The text to show before a query, and its passages, the best first."""

    text: str = ""
    passages: Sequence[Passage] = ()


def system_of(bot: Bot) -> list[Message]:
    """The model learns the bot's name from here, unless the bot's own text gives it a name."""
    own = Message("system", bot.system)
    if bot.key in bot.system.casefold() or persona_names([own]):
        return [own]
    return [own._replace(content=f"Your name is {bot.name}. {bot.system}".rstrip())]


def as_bot(fixed: FixedParts, bot: Bot) -> FixedParts:
    return replace(fixed, bot_name=bot.name, examples=bot.messages)


def time_line(timezone: str) -> str:
    if not timezone:
        return ""
    now = clock.now().astimezone(clock.zone(timezone))
    day = f"{WEEKDAYS[now.weekday()]}, {now.day} {MONTHS[now.month - 1]} {now.year}"
    return f"It is now {now:%H:%M} on {day}."


def excerpts(ranked: Iterable[Passage], budget: int, renderer: Renderer) -> Excerpts:
    """As many of the best passages as fit in `budget` tokens. The very best is cut to fit."""
    room = budget - renderer.count(_HEADING)
    chosen: list[Passage] = []
    misses = 0
    for passage in islice(ranked, _MAX_PASSAGES if room > 0 else 0):
        cost = renderer.count(f"\n\n{passage.labelled}")
        if cost > room and not chosen:
            left = room - (cost - renderer.count(passage.text)) - 1
            passage = passage._replace(text=renderer.clip(passage.text, left) if left > 0 else "")
            cost = room
        if cost <= room and passage.text:
            chosen.append(passage)
            room -= cost
        elif (misses := misses + 1) == _MAX_MISSES:
            break
    text = "\n\n".join([_HEADING, *(passage.labelled for passage in chosen)])
    return Excerpts(text, chosen) if chosen else Excerpts()
