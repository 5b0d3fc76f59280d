"""Checkpoints, which let a model that cannot rewind go back to an earlier position.

A recurrent layer keeps one state for the whole sequence, and a sliding-window layer drops old keys.
A checkpoint is a copy of those layers after some number of tokens, its position. The layers with
full attention are not copied, so a checkpoint is valid only together with a KV cache that starts
with the same tokens.
"""

from collections.abc import Iterable, Mapping, Sequence

from sessions.engine.base import PROMPT_TAIL, Prefix
from sessions.pictures.tiles import tile_boundary

States = Mapping[int, memoryview]
"""Checkpoints by position. The data is never changed, so slots and tiers share it."""

MAX_IN_SLOT = 10
MAX_SAVED = 6
"""How many of a slot's checkpoints go with its KV cache to RAM and disk."""

_MIN_POSITION = 12  # Prefilling fewer tokens is quicker than copying a checkpoint.
_SLACK = 4  # A checkpoint up to this many tokens before a wanted position is close enough.
# A checkpoint splits a forward pass and is copied, which takes as long as prefilling this many.
_SLACK_FOR_REQUESTS = 32
_MISS = 16  # If more shared tokens than this were computed again, a checkpoint was missing.

# The tokens between periodic checkpoints. Large ones are taken less often, as copying takes time.
_DECODE_INTERVAL = 16
_DECODE_BYTES_PER_TOKEN = 125_000
_PREFILL_INTERVAL = 512
_PREFILL_BYTES_PER_TOKEN = 25_000


def latest(positions: Iterable[int], at_most: int) -> int:
    """The last position up to `at_most`, or 0."""
    return max((position for position in positions if position <= at_most), default=0)


class Checkpoints:
    """One slot's checkpoints, with the rules for where to take them and which to keep.

    Planned checkpoints are where later prompts are expected to diverge, and a prefill chunk ends at
    each. Periodic ones cover unexpected places, and are taken where a chunk happens to end.
    """

    def __init__(self) -> None:
        self.states: dict[int, memoryview] = {}
        self._planned: list[int] = []
        """Most important first. Includes those that are already taken."""
        self._slack = _SLACK
        self._prompt: Sequence[int] = ()
        self._prompt_length = 0
        self._last_taken = 0
        self._last_size = 0

    @property
    def size(self) -> int:
        return sum(state.nbytes for state in self.states.values())

    def plan(self, prompt: Prefix, start: int, *, is_request: bool) -> None:
        """Replace the plan, for a new prompt of which the slot already holds `start` tokens.

        Nobody waits for a prefetch, so it takes the checkpoints that a request skipped.
        """
        self._planned = []
        self._slack = _SLACK_FOR_REQUESTS if is_request else _SLACK
        self._prompt, self._prompt_length = prompt.tokens, len(prompt.tokens)
        self._last_taken = latest(self.states, start)
        for position in prompt.checkpoints:
            self._want(position, start)
        if is_request:  # The same prompt may come again, or one that differs in its last tokens.
            last = self._prompt_length - 1
            self._want(max(self._prompt_length - PROMPT_TAIL, start), start, up_to=last)

    def plan_divergence(self, shared: int, start: int) -> None:
        """Plan a checkpoint where this prompt left a cached one, as the next may do the same.

        The two have `shared` tokens in common, of which `start` could be reused.
        """
        if shared - start > _MISS:
            self._want(shared - _SLACK, start)
        elif start in self.states:
            self._want(start, start)

    def chunk_end(self, start: int, end: int) -> int:
        """Where a prefill chunk from `start` to at most `end` has to stop."""
        for position in self._planned:
            if start < position < end:
                end = position
        return end

    def is_due(self, length: int) -> bool:
        """Whether to take a checkpoint, now that the slot holds `length` tokens."""
        if length in self.states:
            return False
        if length in self._planned:
            return True
        if length <= self._prompt_length:
            interval = max(_PREFILL_INTERVAL, self._last_size // _PREFILL_BYTES_PER_TOKEN)
        else:
            interval = max(_DECODE_INTERVAL, self._last_size // _DECODE_BYTES_PER_TOKEN)
        return length - self._last_taken >= interval

    def add(self, position: int, state: memoryview | None) -> None:
        """Record a checkpoint at the slot's end. None stands for a failed attempt."""
        self._last_taken = position
        if state is None:
            return
        self._last_size = state.nbytes
        self.states[position] = state
        # Only the end of a reply is needed again, as after a stop string. The newest checkpoint
        # may be inside that string, so keep two.
        in_reply = sorted(each for each in self.states if each > self._prompt_length)
        for old in in_reply[:-2]:
            del self.states[old]
        if len(self.states) > MAX_IN_SLOT:
            self.drop_least_important()

    def drop_after(self, length: int) -> None:
        self.states = {at: state for at, state in self.states.items() if at <= length}
        self._last_taken = min(self._last_taken, length)

    def drop_least_important(self) -> None:
        del self.states[self._ranked()[-1]]

    def to_save(self, max_bytes: int) -> States:
        """Those that fit in `max_bytes`, most important first, and always at least one."""
        chosen: dict[int, memoryview] = {}
        for position in self._ranked()[:MAX_SAVED]:
            max_bytes -= self.states[position].nbytes
            if chosen and max_bytes < 0:
                break
            chosen[position] = self.states[position]
        return chosen

    def _want(self, position: int, start: int, up_to: int = 0) -> None:
        """Plan a checkpoint at `position`, unless the slot, at `start`, is already past it.

        An existing one is used instead if it is just before `position`, or between it and `up_to`.
        Position 0, the empty slot, counts as one.
        """
        position = tile_boundary(self._prompt, position)
        near = latest([*self.states, *self._planned], max(position, up_to))
        # At the slot's present end, a checkpoint splits no forward pass.
        if near >= position - (self._slack if position > start else _SLACK):
            position = near
        elif position < max(start, _MIN_POSITION):
            return
        if position and position not in self._planned:
            self._planned.append(position)

    def _ranked(self) -> list[int]:
        """The positions, most important first. Planned ones lead.

        The rest are ordered so that dropping from the end leaves them dense near the last token
        and sparse near the first, as edits are mostly recent.
        """
        planned = [position for position in self._planned if position in self.states]
        kept = sorted(self.states)
        dropped: list[int] = []
        while spare := [position for position in kept if position not in planned]:
            dropped.append(min(spare, key=lambda position: _relative_gap(kept, position)))
            kept.remove(dropped[-1])
        return planned + dropped[::-1]


def _relative_gap(positions: list[int], position: int) -> float:
    """The gap that dropping `position` leaves, as a share of that gap's distance from the end."""
    edges = [0, *positions, positions[-1] + 1]
    index = positions.index(position) + 1
    before, after = edges[index - 1], edges[index + 1]
    return (after - before) / (edges[-1] - before)
