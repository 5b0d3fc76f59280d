"""Sharing the slots fairly: which sequence gets a free slot, and which one gives its slot up.

Each sequence belongs to four nested groups: its API key, its lane within that key, the short or the
long replies of that lane, and its own reply. At each level, the group that holds fewer slots goes
first. So no key, batch job, long reply or request with a large `n` can shut the others out.

When a lane has a backlog of over a time slice, every other slot goes to its newest request, so a
chat does not wait for a whole batch job on the same route. Once the paused replies' KV caches
exceed the RAM tier, a lane must resume those before it starts new ones.
"""

import math
import time
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from weakref import WeakKeyDictionary

from sessions.engine.base import Lane
from sessions.engine.cancellation import Cancellation
from sessions.engine.sequence import Sequence

Group = tuple[Hashable, ...]

LONG_REPLY_SLICES = 5
"""A long reply keeps its slot for this many time slices, as each pause copies a KV cache."""


class FairShare:
    """Orders the sequences that compete for slots. The scheduler acts on that order."""

    def __init__(self, time_slice: float) -> None:
        """A reply is long once it has held slots for `time_slice` seconds. 0 means never."""
        self._time_slice = time_slice or math.inf
        # A reply is identified by the `Cancellation` that all its stages and completions share.
        self._slot_seconds: WeakKeyDictionary[Cancellation, float] = WeakKeyDictionary()
        self._held_since: WeakKeyDictionary[Sequence, float] = WeakKeyDictionary()
        self._slice_began: WeakKeyDictionary[Cancellation, float] = WeakKeyDictionary()
        self._just_overtaken: set[Lane] = set()
        self._last_served: dict[Group, float] = {}
        self._charged_at = time.monotonic()

    def charge(self, running: Iterable[Sequence]) -> None:
        """Add the time since the last call to the replies of the running sequences."""
        now = time.monotonic()
        for sequence in running:
            reply, was_long = sequence.request.cancellation, self._is_long(sequence)
            self._slot_seconds[reply] = self._slot_seconds.get(reply, 0) + now - self._charged_at
            if self._is_long(sequence) and not was_long:
                # The reply has just held a slot, so its new group must lose the next tie.
                self._last_served[self._length_group(sequence)] = now
        self._charged_at = now

    def record_slot_change(self, sequence: Sequence) -> None:
        """Note that the sequence gets or gives up a slot now. Its groups then lose the next tie."""
        now = time.monotonic()
        reply = sequence.request.cancellation
        if not sequence.has_reservation:  # Otherwise it continues the time slice of its last stage.
            self._slice_began[reply] = now
        self._held_since[sequence] = self._slice_began.get(reply, now)
        for group in self._groups(sequence)[:-1]:
            self._last_served[group] = now

    def choose(self, waiting: list[Sequence], running: Collection[Sequence]) -> Sequence:
        """The sequence that gets the next slot. `waiting` is in order of arrival."""
        held = self._slots_held(running)

        def rank(sequence: Sequence) -> tuple[object, ...]:
            groups = self._groups(sequence)
            shares = [(held[group], self._last_served.get(group, -math.inf)) for group in groups]
            # A reply's later stages and completions go first during its first time slice.
            goes_first = sequence.is_continuation and not self._is_long(sequence)
            return not sequence.has_reservation, not goes_first, shares

        first = min(waiting, key=rank)
        return first if first.is_continuation else self._oldest_or_latecomer(first, waiting)

    def to_pause(
        self, waiting: Iterable[Sequence], running: Collection[Sequence]
    ) -> Sequence | None:
        """The running sequence that owes its slot to a waiting one, if any."""
        now = time.monotonic()
        slices = {each: (now - self._held_since[each]) / self._time_slice for each in running}
        if max(slices.values(), default=0) < 1:
            return None
        held = self._slots_held(running)
        rivals = {self._groups(sequence): self._is_long(sequence) for sequence in waiting}

        def owes_slot(sequence: Sequence) -> bool:
            ours = self._groups(sequence)
            for theirs, is_long in rivals.items():
                lead = _lead(held, ours, theirs)
                # If our group has only one slot more, a pause just reverses the imbalance.
                # So for a long rival, wait several time slices.
                needed = LONG_REPLY_SLICES if lead == 1 and is_long else 1
                if lead > 0 and slices[sequence] >= needed:
                    return True
            return False

        def share(sequence: Sequence) -> tuple[list[int], float]:
            return [held[group] for group in self._groups(sequence)], slices[sequence]

        return max(filter(owes_slot, running), key=share, default=None)

    def _oldest_or_latecomer(self, oldest: Sequence, waiting: list[Sequence]) -> Sequence:
        """In a lane with a backlog, every other slot goes to the newest request.

        So a chat that shares its lane with a batch job does not wait for the whole job.
        """
        lane = oldest.request.cache_owner.lane
        newest = next(
            each
            for each in reversed(waiting)
            if each.request.cache_owner.lane == lane and not each.is_continuation
        )
        is_latecomer = newest.arrived - oldest.arrived >= self._time_slice
        if is_latecomer and lane not in self._just_overtaken:
            self._just_overtaken.add(lane)
            return newest
        self._just_overtaken.discard(lane)
        return oldest

    def _is_long(self, sequence: Sequence) -> bool:
        return self._slot_seconds.get(sequence.request.cancellation, 0) >= self._time_slice

    def _groups(self, sequence: Sequence) -> tuple[Group, ...]:
        """From the widest to the narrowest."""
        lane = sequence.request.cache_owner.lane
        return (lane.owner,), lane, self._length_group(sequence), (sequence.request.cancellation,)

    def _length_group(self, sequence: Sequence) -> Group:
        """The short or the long replies of the sequence's lane."""
        return (*sequence.request.cache_owner.lane, self._is_long(sequence))

    def _slots_held(self, running: Iterable[Sequence]) -> Counter[Group]:
        return Counter(group for sequence in running for group in self._groups(sequence))


def _lead(held: Counter[Group], ours: Iterable[Group], theirs: Iterable[Group]) -> int:
    """How many more slots our group holds than theirs, at the widest level where they differ."""
    for our_group, their_group in zip(ours, theirs, strict=True):
        if our_group != their_group:
            return held[our_group] - held[their_group]
    return 0
