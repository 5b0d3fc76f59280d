"""How many tokens a model's KV cache holds: for a conversation, for a request, and in all."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from sessions.config.settings import ModelSettings
from sessions.errors import StartError

_LONGEST_DEFAULT_WINDOW = 8192
_SHORTEST_FITTED_WINDOW = 4096
_CELLS = 256  # llama.cpp pads a KV cache to a multiple of this.


class Capacity(NamedTuple):
    window: int
    """The tokens that a stored conversation uses by default."""
    context: int
    """The most tokens of one request."""
    total: int
    """The most tokens of all slots together."""
    is_shared: bool = False
    """Whether the slots share the memory. Otherwise each slot has its own part."""

    @staticmethod
    def separate(context: int, slots: int) -> "Capacity":
        return Capacity(context, context, _padded(context) * slots)

    def describe(self, slots: int) -> str:
        if not self.is_shared:
            return f"{slots} slots of {self.context:,} tokens"
        each = f"{self.context:,} for a request"
        if self.window < self.context:
            each += f", and {self.window:,} for a stored conversation"
        return f"{self.total:,} tokens in {slots} slots: up to {each}"


def context_length(settings: ModelSettings, trained: int, *, learned: bool = False) -> int:
    """A slot's share of the KV cache: `--length`, or else the trained context up to a limit.

    `trained` is 0 if the model does not state it. `learned` means learned position embeddings,
    which unlike RoPE cannot go beyond the trained context.
    """
    if learned and 0 < trained < settings.length:
        raise StartError(f"This model has only {trained} positions. Lower --length to that.")
    return settings.length or min(trained or _LONGEST_DEFAULT_WINDOW, _LONGEST_DEFAULT_WINDOW)


def capacities(
    settings: ModelSettings, share: int, trained: int, *, can_share: bool
) -> Iterator[Capacity]:
    """The default capacity, and then ever smaller ones. `share` is from `context_length`."""
    least = settings.length or min(share, _SHORTEST_FITTED_WINDOW)
    if not can_share:
        yield from (Capacity.separate(each, settings.slots) for each in _steps_down(share, least))
        return
    longest = settings.length or trained or share
    for total in _steps_down(_padded(share) * settings.slots, _padded(least)):
        yield Capacity(min(share, total), min(longest, total), total, is_shared=True)


def _steps_down(first: int, last: int) -> list[int]:
    """From `first` to `last` through round sizes, so that two starts seldom differ."""
    round_sizes = (factor << shift for shift in range(8, first.bit_length()) for factor in (2, 3))
    return sorted({first, last, *(n for n in round_sizes if last < n < first)}, reverse=True)


def _padded(tokens: int) -> int:
    return math.ceil(tokens / _CELLS) * _CELLS
