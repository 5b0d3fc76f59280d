"""Choosing the newest messages that fit the context.

The window's start moves rarely and far, so that the prompts in between share their prefix.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sessions.conversation.records import Message
from sessions.errors import ContextExceeded

_CHARACTERS_PER_TOKEN = 8  # Generous, so that one reading is nearly always enough.


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: Sequence[int]
    at_least: int = 0
    """For a prompt too long to be worth tokenising whole, which then has no `tokens`."""

    @property
    def size(self) -> int:
        return self.at_least or len(self.tokens)

    def too_long(self, context: int, advice: str) -> ContextExceeded:
        return ContextExceeded(self.size, context, advice, exact=not self.at_least)


def reply_reserve(max_length: int, context: int) -> int:
    quarter = max(context // 4, 1)
    return min(max_length, quarter) if max_length > 0 else quarter


def current_window(
    read: Callable[[int], tuple[list[Message], bool]],
    build: Callable[[list[Message]], Prompt],
    limit: int,
) -> tuple[list[Message], Prompt]:
    """The window as it stands, or enough of its newest part to show that it is over `limit`.

    `read` is `History.newest`, and `build` makes the whole prompt around some messages.
    """
    characters = _CHARACTERS_PER_TOKEN * limit
    while True:
        messages, whole = read(characters)
        prompt = build(messages)
        if whole:
            return messages, prompt
        if prompt.size > limit:
            return messages, Prompt("", (), at_least=prompt.size)
        characters = 2 * characters + 1


def moved_window(
    messages: list[Message], build: Callable[[list[Message]], Prompt], context: int, reserve: int
) -> tuple[list[Message], Prompt]:
    """The newest of `messages` that fill about half of the space after the system messages."""
    starts = [index for index, message in enumerate(messages) if message.role == "user"]
    smallest = build(messages[starts[-1] :])
    if smallest.size >= context:
        raise smallest.too_long(
            context, "Shorten the query or the system messages, or serve a longer --length."
        )
    fixed = build([Message("user", "")]).size
    # The second bound leaves some turns before the next move, even under a long persona.
    target = fixed + min((context - fixed) // 2, (context - reserve - fixed) * 2 // 3)
    if smallest.size >= target:
        return messages[starts[-1] :], smallest
    first = bisect_left(starts[:-1], True, key=lambda at: build(messages[at:]).size <= target)
    return messages[starts[first] :], build(messages[starts[first] :])
