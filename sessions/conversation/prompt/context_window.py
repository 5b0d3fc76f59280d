"""Choosing the newest messages that fit the context.

The window's start moves rarely and far, so that the prompts in between share their prefix. Where it
goes does not depend on the query that pushes it, so the next window can be read ahead.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sessions.conversation.records import Message
from sessions.errors import ContextExceeded
from sessions.tokenizer import ESCAPE_MARK

_CHARACTERS_PER_TOKEN = 8  # Generous, so that one reading is nearly always enough.
_SHORT_QUERY_TOKENS = 64


@dataclass(frozen=True)
class Prompt:
    escaped_text: str
    """The text, with users' parts still defused."""
    tokens: Sequence[int]
    at_least: int = 0
    """For a prompt too long to be worth tokenising whole, which then has no `tokens`."""

    @property
    def text(self) -> str:
        return self.escaped_text.replace(ESCAPE_MARK, "")

    @property
    def size(self) -> int:
        return self.at_least or len(self.tokens)

    def too_long(self, context: int, advice: str) -> ContextExceeded:
        return ContextExceeded(self.size, context, advice, exact=not self.at_least)


Build = Callable[[list[Message]], Prompt]
"""Makes the whole prompt around some messages."""


class ContextBudget:
    """The room in one context, for replies of one length."""

    def __init__(self, context: int, max_length: int) -> None:
        quarter = max(context // 4, 1)
        self.context = context
        self.reserve = min(max_length, quarter) if max_length > 0 else quarter
        self.limit = context - self.reserve
        """The longest prompt that does not move the window."""

    def current(
        self, read: Callable[[int], tuple[list[Message], bool]], build: Build
    ) -> tuple[list[Message], Prompt]:
        """The window as it stands, or enough of its newest part to show that it is over the limit.

        `read` is `History.newest`.
        """
        characters = _CHARACTERS_PER_TOKEN * self.limit
        while True:
            messages, whole = read(characters)
            prompt = build(messages)
            if whole:
                return messages, prompt
            if prompt.size > self.limit:
                return messages, Prompt("", (), at_least=prompt.size)
            characters = 2 * characters + 1

    def is_nearly_full(self, size: int) -> bool:
        return self.limit - size < max(2 * (self.reserve + _SHORT_QUERY_TOKENS), self.context // 8)

    def next_start(self, stored: list[Message], bare: Build) -> int | None:
        """Where the window will start next, as an index. `bare` adds an empty query.

        It drops as much as takes a full window to half, which later turns do not change. Only of a
        history that is far too long does it count from the end instead.
        """
        starts = [index for index, message in enumerate(stored) if message.role == "user"]
        fixed = bare([]).size
        target = self._target(fixed)
        if bare(stored).size > self.limit + (self.limit - target) // 2:
            found = bisect_left(starts, True, key=lambda at: bare(stored[at:]).size <= target)
        else:
            enough = fixed + self.limit - target
            found = bisect_left(starts, True, key=lambda at: bare(stored[:at]).size >= enough)
        return starts[found] if found < len(starts) else None

    def moved(
        self, stored: list[Message], pending: list[Message], build: Build, bare: Build
    ) -> tuple[list[Message], Prompt]:
        """The newest messages that fill about half of the space after the system messages."""
        messages = stored + pending
        starts = [index for index, message in enumerate(messages) if message.role == "user"] or [0]
        smallest = build(messages[starts[-1] :])
        if smallest.size >= self.context:
            advice = "Shorten the query or the system messages, or serve a longer --length."
            raise smallest.too_long(self.context, advice)
        start = self.next_start(stored, bare)
        if start is None or build(messages[start:]).size > self.limit:
            target = self._target(bare([]).size)
            fits = bisect_left(
                starts[:-1], True, key=lambda at: build(messages[at:]).size <= target
            )
            start = starts[fits]
        return messages[start:], build(messages[start:])

    def _target(self, fixed: int) -> int:
        # The second bound leaves some turns before the next move, even under a long persona.
        return fixed + min((self.context - fixed) // 2, (self.limit - fixed) * 2 // 3)
