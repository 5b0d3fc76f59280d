"""The context window: the newest messages of a conversation that fit in the model's context.

The window's start moves rarely and by a large step, so the prompts between two moves share a prefix
and reuse the KV cache. The new start does not depend on the query that causes the move, so the next
window can be prefetched.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise

from sessions.errors import ContextExceeded
from sessions.pictures.picture import PLACEHOLDER, Picture
from sessions.pictures.tiles import Tiles
from sessions.prompt.pictures import MARKS
from sessions.prompt.reply_start import ReplyStart
from sessions.records import Message
from sessions.tokenizer import ESCAPE_MARK

_CHARACTERS_PER_TOKEN = 8  # An overestimate, so one database read is nearly always enough.
_SHORT_QUERY_TOKENS = 64
_GUESSES = 6
_MARKUP_CHARACTERS = 16


@dataclass(frozen=True)
class Prompt:
    """A rendered prompt and its tokens."""

    escaped_text: str
    """The text, with the marks that escape special tokens in messages still in it."""
    tokens: Sequence[int]
    at_least: int = 0
    """A lower bound on the size of a prompt too long to tokenize. `tokens` is then empty."""
    reply_start: ReplyStart | None = None
    """Of a chat prompt: the part of the reply that it ends with."""
    pictures: Sequence[Picture] = ()
    """What the marks in `escaped_text` stand for."""
    tiles: Tiles = field(default_factory=dict)

    @property
    def text(self) -> str:
        return self.with_placeholders.replace(ESCAPE_MARK, "")

    @property
    def with_placeholders(self) -> str:
        return MARKS.sub(PLACEHOLDER, self.escaped_text) if self.pictures else self.escaped_text

    @property
    def size(self) -> int:
        return self.at_least or len(self.tokens)

    @property
    def at_most(self) -> float:
        return math.inf if self.at_least else self.size

    def too_long(self, context: int, advice: str) -> ContextExceeded:
        return ContextExceeded(self.size, context, advice, exact=not self.at_least)


Build = Callable[[list[Message]], Prompt]
"""Renders a window's messages as a whole prompt, with the system messages."""


class ContextBudget:
    """Divides the context between the prompt and the reply, and picks the messages that fit."""

    def __init__(self, context: int, max_length: int, set_aside: int = 0) -> None:
        """`set_aside` is for text that is added to the prompt once the window has been chosen."""
        quarter = max(context // 4, 1)
        self.context = context
        self.reserve = min(max_length, quarter) if max_length > 0 else quarter
        """The tokens kept free for the reply."""
        self._set_aside = set_aside
        self.limit = context - self.reserve - set_aside
        """The longest prompt that does not move the window."""

    def read_window(
        self, read: Callable[[int], tuple[list[Message], bool]], build: Build, exempt: int = 0
    ) -> tuple[list[Message], Prompt]:
        """The current window's messages and prompt. Reading stops once they exceed the limit.

        `read` is `History.newest`: given a number of characters, it returns about that much of the
        newest messages, and whether they are the whole window. `exempt` tokens do not count.
        """
        characters = _CHARACTERS_PER_TOKEN * self.limit
        while True:
            messages, is_whole_window = read(characters)
            prompt = build(messages)
            if is_whole_window:
                return messages, prompt
            if prompt.size - exempt > self.limit:
                return messages, Prompt("", (), at_least=prompt.size)
            characters = 2 * characters + 1

    def is_nearly_full(self, size: int) -> bool:
        """Whether a prompt is within two short turns, or an eighth of the context, of the limit."""
        two_turns = 2 * (self.reserve + _SHORT_QUERY_TOKENS)
        return self.limit - size < max(two_turns, self.context // 8)

    def is_full_after_short_query(self, size: int) -> bool:
        return size + _SHORT_QUERY_TOKENS > self.limit

    def next_start(
        self, stored: list[Message], build_with_empty_query: Build, at_most: float = math.inf
    ) -> int | None:
        """The index of the user message at which the next window starts, if there is one.

        Drop about half a window from the front. Measuring from the front keeps the cut stable as
        turns are added. A history far over the limit is measured from its end instead.
        `at_most` is a bound on the size of the whole prompt, which can spare a rendering.
        """

        def size(messages: list[Message]) -> int:
            return build_with_empty_query(messages).size

        starts = _user_indices(stored)
        fixed_size = size([])
        target = self._target_size(fixed_size)
        tokens_to_drop = self.limit - target
        far_over = self.limit + tokens_to_drop // 2
        whole = at_most if at_most <= far_over else size(stored)
        first_where = partial(_first, starts, whole - fixed_size)
        if whole <= far_over:
            return first_where(lambda start: size(stored[:start]) - fixed_size - tokens_to_drop)
        if (first := first_where(lambda start: target - size(stored[start:]))) is None:
            return None
        smallest = target - (target - fixed_size) // 3
        last = first_where(lambda start: smallest - 1 - size(stored[start:])) or len(stored)
        return _anchor(stored, starts, range(first, max(last, first + 1)))

    def move_window(
        self,
        stored: list[Message],
        pending: list[Message],
        build: Build,
        build_with_empty_query: Build,
        at_most: float = math.inf,
    ) -> tuple[list[Message], Prompt]:
        """Move the window, and return its new messages and their prompt.

        They fill about half of the space after the system messages. `pending` holds this turn's
        query, which is not stored yet. `next_start` explains `at_most`.
        """
        messages = stored + pending
        starts = _user_indices(messages) or [0]
        smallest = build(messages[starts[-1] :])
        if smallest.size >= self.context:
            advice = (
                "Shorten the query or the system messages, or raise `context_length` or --length."
            )
            raise smallest.too_long(self.context, advice)

        start = self.next_start(stored, build_with_empty_query, at_most)
        if start is not None and (prompt := build(messages[start:])).size <= self.limit:
            return messages[start:], prompt
        # The query does not fit after the usual cut, so measure from the end.
        target = self._target_size(build_with_empty_query([]).size)
        start = _first(starts[:-1], self.limit, lambda at: target - build(messages[at:]).size)
        start = starts[-1] if start is None else start
        return messages[start:], build(messages[start:])

    def cut_in_steps(
        self, messages: list[Message], size: int, build: Build, build_with_empty_query: Build
    ) -> tuple[list[Message], Prompt]:
        """`move_window`, for a history that each request brings whole. Its prompt has `size`.

        No start is stored, so the places to cut follow from the oldest messages alone: the first is
        that of a window's first move, and the others are as many characters apart.
        """
        starts, fixed_size = _user_indices(messages), build_with_empty_query([]).size
        goal = fixed_size + self.limit - self._target_size(fixed_size)
        if first := _first(
            starts, size, lambda n: build_with_empty_query(messages[:n]).size - goal
        ):
            lengths = (len(message.content) + _MARKUP_CHARACTERS for message in messages)
            offsets = list(accumulate(lengths, initial=0))
            steps = [offset // offsets[first] for offset in offsets]
            cuts = [start for before, start in pairwise(starts) if steps[start] > steps[before]]
            if start := _first(cuts, size, lambda n: self.limit - build(messages[n:]).size):
                return messages[start:], build(messages[start:])
        return self.move_window(messages, [], build, build_with_empty_query)

    def _target_size(self, fixed_size: int) -> int:
        """The prompt size to aim for after a move. `fixed_size` is that of an empty window."""
        half_of_free_context = (self.context - self._set_aside - fixed_size) // 2
        # Under a long system prompt, this bound leaves room for some turns before the next move.
        two_thirds_of_free_limit = (self.limit - fixed_size) * 2 // 3
        return fixed_size + min(half_of_free_context, two_thirds_of_free_limit)


def _user_indices(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message.role == "user"]


def _anchor(stored: list[Message], starts: list[int], among: range) -> int:
    """The start at which the highest bit of the position changes, as at 64 between 50 and 70.

    That choice holds while appended lines shift the range. So a busy room's next window can be
    prefetched line by line, instead of whole after each line.
    """

    def changed_bits(pair: tuple[int, int]) -> int:
        before, start = pair
        return (stored[before].position ^ stored[start].position).bit_length()

    pairs = [pair for pair in pairwise([starts[0], *starts]) if pair[1] in among]
    return max(pairs, key=changed_bits)[1]


def _first(indices: list[int], tokens: float, excess: Callable[[int], int]) -> int | None:
    """The first index whose `excess` is at least 0. Over all indices, that grows by about `tokens`.

    Each probe renders a prompt. So the first few follow that slope, and only the rest bisect.
    """
    low, high = 0, len(indices)
    slope = max(tokens, 1) / max(high, 1)
    guess, guesses_left = high // 2, _GUESSES
    while low < high:
        probe = min(max(guess, low), high - 1) if guesses_left > 0 else (low + high) // 2
        found = excess(indices[probe])
        low, high = (low, probe) if found >= 0 else (probe + 1, high)
        guess, guesses_left = probe + math.ceil(-found / slope), guesses_left - 1
    return indices[low] if low < len(indices) else None
