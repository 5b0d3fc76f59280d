"""Copying KV caches into and out of the slots, where a copy takes less time than a prefill."""

import logging
from collections.abc import Callable, Sequence

from sessions.backends.base import Backend
from sessions.engine.kv_cache.disk import Reading
from sessions.engine.kv_cache.key import CacheKey
from sessions.engine.kv_cache.prefix_index import CacheEntry, Snapshot
from sessions.engine.kv_cache.slot import Rewinder, Slot
from sessions.engine.kv_cache.tiers import CacheTiers

log = logging.getLogger(__name__)

_MIN_TOKENS_TO_KEEP = 8  # Prefilling this many again is cheaper than any copy.


class Copier:
    """Fills a slot from another slot, RAM or the disk, and offloads slots to those tiers."""

    def __init__(
        self,
        backend: Backend,
        slots: Sequence[Slot],
        tiers: CacheTiers,
        rewinder: Rewinder,
        make_room: Callable[[Slot, int], bool],
    ) -> None:
        """`make_room` lets a slot have a number of tokens, and returns whether it can."""
        self._backend = backend
        self._slots = slots
        self._tiers = tiers
        self._costs = tiers.costs
        self._rewinder = rewinder
        self._make_room = make_room

    def start_reading(self, slot: Slot, key: CacheKey, reusable: dict[Slot, int]) -> Reading | None:
        """If `fill` would take a file, have another thread read it first."""
        gain = self._gains(slot, key, reusable)
        best = max(gain, key=gain.__getitem__)
        return self._tiers.start_reading(best) if isinstance(best, CacheEntry) else None

    def fill(self, slot: Slot, key: CacheKey, reusable: dict[Slot, int]) -> None:
        """Put into `slot` the cached prefix of `key` that saves the most time.

        `reusable` is how many of the key's tokens each slot can supply.
        """
        gain = self._gains(slot, key, reusable)
        if self.is_worth_offloading(slot, reusable[slot]):
            self.offload(self.cut(slot))
        slot.filled_from = "slot"
        # Best first. The next source is tried if a file turns out to be damaged.
        for source in sorted(gain, key=gain.__getitem__, reverse=True):
            if source is not slot and gain[source] > 0:
                self.load(slot, source)
            self._rewinder.truncate(slot, slot.key.common_prefix(key))
            if slot.tokens:
                break
        slot.namespace = key.namespace
        self._rewinder.keep_to_limit()

    def load(self, slot: Slot, source: Slot | CacheEntry) -> None:
        """Replace the slot's KV cache with the source's. A failure only leaves it less to reuse."""
        entry = source if isinstance(source, CacheEntry) else self.offload(source)
        if entry is None or (data := self._tiers.read(entry)) is None:
            return
        # Making room may empty the source.
        checkpoints = dict(
            source.checkpoints.states if isinstance(source, Slot) else data.checkpoints
        )
        if not self._make_room(slot, entry.key.length):
            return
        self._rewinder.truncate(slot, 0)
        try:
            with self._costs.timing("load", data.state.nbytes):
                self._backend.load(slot.index, data.state)
        except Exception as error:
            log.warning("A saved KV cache was refused (%s), and is computed again.", error)
            self._tiers.discard(entry)
            self._rewinder.truncate(slot, 0)
            return
        slot.namespace = entry.key.namespace
        slot.tokens = entry.key.tokens()
        slot.checkpoints.states = checkpoints
        if isinstance(source, CacheEntry):
            slot.filled_from = "disk" if entry.data is None else "ram"

    def cut(self, slot: Slot) -> Slot:
        """Drop a turn's own text from a free slot, so that the rest may reach the disk."""
        if slot.has_own_text:
            self._rewinder.truncate(slot, int(slot.held.end))
        return slot

    def offload(self, slot: Slot) -> CacheEntry | None:
        """Copy the slot's KV cache to the tiers. The slot keeps it too."""
        if entry := self.copy_out(slot):
            self._tiers.add(entry)
        return entry

    def copy_out(self, slot: Slot) -> CacheEntry | None:
        """A copy of the slot's KV cache that is in no tier yet. None if it is empty or fails."""
        if not slot.tokens:
            return None
        try:
            with self._costs.timing("save", self._costs.shape.size(len(slot.tokens))):
                state = self._backend.save(slot.index)
        except Exception as error:
            log.warning("A KV cache could not be saved: %r", error)
            return None
        checkpoints = slot.checkpoints.to_save(self._tiers.room_for_checkpoints(state.nbytes))
        data = Snapshot(state, checkpoints)
        return CacheEntry(
            key=slot.key,
            size=data.size,
            conversations=slot.conversations,
            last_used=slot.last_used,
            prefetched=slot.prefetched,
            data=data,
            checkpoints=list(checkpoints),
            held=slot.held,
        )

    def is_worth_offloading(self, slot: Slot, kept: int) -> bool:
        """Whether to copy the slot to the tiers before it is truncated to `kept` tokens.

        It is worth it if prefilling the lost tokens again would take longer than the copy.
        """
        if not (self._tiers.has_ram or self._tiers.has_disk):
            return False
        key = slot.lasting_key
        cost = max(self._costs.of(key.length, "save", "load"), _MIN_TOKENS_TO_KEEP)
        return (
            key.work(key.length) - key.work(kept) > cost
            and self._tiers.uncached_tokens(slot) > cost
        )

    def back_up(self, slot: Slot) -> bool:
        """Copy the slot to the tiers if they lack it. Returns whether it may be overwritten."""
        if not self._tiers.has_ram:
            return False
        if self.is_worth_offloading(slot, 0):
            self.offload(self.cut(slot))
        return not self.is_worth_offloading(slot, 0)

    def _gains(
        self, slot: Slot, key: CacheKey, reusable: dict[Slot, int]
    ) -> dict[Slot | CacheEntry, float]:
        """For each source: the tokens of prefill that it supplies, minus the cost of its copy."""
        gain: dict[Slot | CacheEntry, float] = {slot: key.work(reusable[slot])}
        for entry in self._tiers.nearest(key):
            cost = self._costs.of(entry.key.length, "load")
            if not self._tiers.is_at_hand(entry):
                cost += self._costs.of(entry.key.length, "read")
            gain[entry] = key.work(self._tiers.reusable(entry, key)) - cost
        for other in self._slots:
            if other is not slot:
                copied = self._reusable_from_copy(other, key) if reusable[other] else 0
                gain[other] = key.work(copied) - self._costs.of(len(other.tokens), "save", "load")
        return gain

    def _reusable_from_copy(self, slot: Slot, key: CacheKey) -> int:
        """How many of the key's tokens a copy of the slot can supply.

        That may be fewer than the slot can, because a copy drops the keys outside a sliding window.
        """
        copy = CacheEntry(slot.key, 0, checkpoints=list(slot.checkpoints.states))
        return self._tiers.reusable(copy, key)
