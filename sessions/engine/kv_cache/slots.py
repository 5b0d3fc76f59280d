"""Prefix caching: choosing a slot for a prompt, and moving KV caches between slots and tiers.

Reuse only saves time. A correct result never depends on it.
"""

import logging
import math
import time
from collections.abc import Iterator, Sequence

from sessions.backends.base import Backend
from sessions.engine.base import CacheOwner, Prefix
from sessions.engine.kv_cache.key import CacheKey
from sessions.engine.kv_cache.prefix_index import CacheEntry, Snapshot, with_revision
from sessions.engine.kv_cache.slot import Rewinder, Slot
from sessions.engine.kv_cache.tiers import MIN_TOKENS_TO_WRITE, CacheTiers
from sessions.hashing import digest

log = logging.getLogger(__name__)

IDLE_SECONDS = 1.0
"""How long a slot must be idle before its KV cache is saved."""

# Rough speeds, relative to prefill: loading 512 tokens from RAM takes as long as prefilling one.
_SLOT_COPY_SPEED = 64
_DISK_LOAD_SPEED = 128
_RAM_LOAD_SPEED = 512

_MIN_TOKENS_TO_KEEP = 8  # Prefilling this many again is cheaper than any copy.
_PREFETCHED_AGE_SECONDS = 600  # Backdates a prefetched KV cache, so that it is evicted first.


class Slots:
    """Allocates the back end's slots, and fills each with the longest cached prefix."""

    def __init__(self, backend: Backend, tiers: CacheTiers, checkpoint_bytes: int = 0) -> None:
        """`checkpoint_bytes` is 0 for a model that needs no checkpoints."""
        self._backend = backend
        self._tiers = tiers
        self._all = [Slot(index) for index in range(backend.slots)]
        self._rewinder = Rewinder(backend, self._all, checkpoint_bytes)
        self.count = backend.slots
        self.free = list(self._all)
        """The slots with no running sequence: empty ones first, then least recently used first."""

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._all)

    def claim(
        self,
        prompt: Prefix,
        max_reused: int,
        cache_owner: CacheOwner,
        kept: CacheEntry | None,
        may_truncate: bool = True,
    ) -> Slot:
        """Take a free slot, and fill it with the prompt's cached prefix, up to `max_reused`.

        `kept` is the result of `release_and_keep`, for a sequence that resumes.
        """
        conversation = cache_owner.user
        key = self.key(prompt.tokens[:max_reused], prompt.adapter, cache_owner)
        self._tiers.mark_used(key, conversation, prompt.revision, by_request=True)
        reusable = self.reusable(key)
        slot = self._slot_to_extend(reusable, conversation, may_truncate) or self.free[0]
        # Another conversation needs a copy of its own, which outlives the deletion of this one.
        is_takeover = conversation and slot.conversations.keys() - {conversation, ""}
        if is_takeover and not slot.prefetched and self._is_worth_offloading(slot, 0):
            self._offload(slot)
        if kept and reusable[slot] < kept.key.length:
            if self._is_worth_offloading(slot, reusable[slot]):
                self._offload(slot)
            self._load(slot, kept)
            reusable = self.reusable(key)
        self._fill_and_plan(slot, key, reusable, prompt, is_whole_prompt=True)
        slot.conversations = {conversation: prompt.revision}
        slot.prefetched = False
        self.free.remove(slot)
        return slot

    def release(self, slot: Slot) -> None:
        if slot.tokens:
            self.free.append(slot)
        else:
            self.free.insert(0, slot)
        slot.last_used = time.time()
        self.schedule_save(slot)

    def release_and_keep(self, slot: Slot) -> CacheEntry | None:
        """Free a paused sequence's slot, and return its KV cache. If that fails, change nothing."""
        slot.last_used = time.time()
        entry = self._offload(slot) if slot.tokens else CacheEntry(slot.key, 0)
        if entry:
            self.release(slot)
        return entry

    def slot_for_prefetch(self, prefix: Prefix, cache_owner: CacheOwner) -> Slot | None:
        """Choose and fill a slot in which to prefill `prefix`. A request may still claim it.

        Returns None if a slot or RAM already has the prefix, or if no slot can be spared.
        """
        conversation = cache_owner.user
        keep_current = prefix.later  # The conversation's next turn needs its current KV cache.
        key = self.key(prefix.tokens, prefix.adapter, cache_owner)
        self._tiers.mark_used(key, conversation, prefix.revision, by_request=False)
        reusable = self.reusable(key)
        if holder := next((slot for slot in self._all if reusable[slot] == key.length), None):
            if len(holder.tokens) == key.length:
                holder.conversations = with_revision(
                    holder.conversations, conversation, prefix.revision
                )
            return None
        in_ram = filter(self._tiers.in_ram, self._tiers.nearest(key))
        if any(self._tiers.reusable(entry, key) == key.length for entry in in_ram):
            return None
        extendable = self._slot_to_extend(reusable, conversation, may_truncate=not keep_current)
        slot: Slot | None
        if extendable and (extendable.prefetched or conversation in extendable.conversations):
            slot = extendable
        else:
            slot = self._spare_slot(keep_current)
        if slot is None:
            return None
        self._fill_and_plan(slot, key, reusable, prefix, is_whole_prompt=False)
        if slot is not extendable:
            slot.prefetched = True
            slot.last_used = time.time() - _PREFETCHED_AGE_SECONDS
            self.free.remove(slot)
            self.free.append(slot)
        slot.conversations = {conversation: prefix.revision}
        self.schedule_save(slot)
        return slot

    def truncate(self, slot: Slot, length: int) -> None:
        """Keep at most `length` tokens. A model that cannot rewind goes back to a checkpoint."""
        self._rewinder.truncate(slot, length)

    def can_rewind(self, slot: Slot) -> bool:
        """Whether the slot can go back without a checkpoint, as it must after a rejected draft."""
        return self._backend.rewind_limit(slot.index) < len(slot.tokens)

    def checkpoint_if_due(self, slot: Slot) -> None:
        self._rewinder.checkpoint_if_due(slot)

    def schedule_save(self, slot: Slot) -> None:
        """Restart the slot's idle timer, after its tokens have changed."""
        if self._tiers.has_disk and len(slot.tokens) >= MIN_TOKENS_TO_WRITE:
            slot.save_at = time.monotonic() + IDLE_SECONDS
        else:
            slot.save_at = math.inf

    @property
    def next_save_at(self) -> float:
        return min([self._tiers.retry_at, *(slot.save_at for slot in self.free)])

    @property
    def has_pending_save(self) -> bool:
        """Whether an idle timer is running, or a postponed write has become due."""
        if self._tiers.retry_at <= time.monotonic():
            return True
        return any(slot.save_at < math.inf for slot in self.free)

    def save_next(self) -> None:
        """Retry the postponed disk writes if they are due, or else save one idle slot."""
        now = time.monotonic()
        if self._tiers.retry_at <= now:
            self._tiers.retry_postponed_writes()
            for slot in self.free:
                self.schedule_save(slot)
        elif due := next((slot for slot in self.free if slot.save_at <= now), None):
            self.save(due)

    def save(self, slot: Slot) -> None:
        """Copy the slot to the tiers, if enough of it should be on disk and is not."""
        slot.save_at = math.inf
        if self._tiers.unsaved_tokens(slot) >= MIN_TOKENS_TO_WRITE:
            self._offload(slot)

    def close(self, seconds: float) -> None:
        """Save the slots and then the RAM tier to disk, most recently used first, for `seconds`."""
        deadline = time.monotonic() + seconds
        if self._tiers.has_disk:
            for slot in reversed(self.free):
                if time.monotonic() >= deadline:
                    break
                if self._tiers.unsaved_tokens(slot) and (entry := self._copy_out(slot)):
                    self._tiers.write_at_shutdown(entry)
        self._tiers.close(deadline)

    def key(self, tokens: Sequence[int], adapter: str, cache_owner: CacheOwner) -> CacheKey:
        return CacheKey.of(digest(cache_owner.owner, self._backend.fingerprint(adapter)), tokens)

    def reusable(self, key: CacheKey) -> dict[Slot, int]:
        """How many of the key's tokens each slot can supply."""
        reachable = self._rewinder.reachable
        return {slot: reachable(slot, slot.key.common_prefix(key)) for slot in self._all}

    def _reusable_from_copy(self, slot: Slot, key: CacheKey) -> int:
        """How many of the key's tokens a copy of the slot can supply.

        That may be fewer than the slot can, because a copy drops the keys outside a sliding window.
        """
        copy = CacheEntry(slot.key, 0, checkpoints=list(slot.checkpoints.states))
        return self._tiers.reusable(copy, key)

    def _longest_shared(self, key: CacheKey) -> int:
        """The longest prefix that the key shares with any KV cache, even with no checkpoint."""
        holders: list[Slot | CacheEntry] = [*self._all, *self._tiers.nearest(key)]
        return max(holder.key.common_prefix(key) for holder in holders)

    def _slot_to_extend(
        self, reusable: dict[Slot, int], conversation: str, may_truncate: bool
    ) -> Slot | None:
        """The free slot that the prompt can continue in place, if any.

        All of the slot's tokens must be reused. With `may_truncate`, half are enough if the slot
        is this conversation's. So a shared system prompt does not evict another conversation.
        """

        def is_continued(slot: Slot) -> bool:
            kept = reusable[slot]
            lost = len(slot.tokens) - kept
            if kept == 0:
                return False
            if lost == 0:
                return True
            return may_truncate and slot.conversations.keys() == {conversation} and lost <= kept

        return max(filter(is_continued, self.free), key=reusable.__getitem__, default=None)

    def _spare_slot(self, keep_current: bool) -> Slot | None:
        """A slot that prefetch may overwrite: empty, only prefetched, or backed up in a tier."""
        if empty := next((slot for slot in self.free if not slot.tokens), None):
            return empty
        candidates = self.free
        if keep_current and len(candidates) > 1:
            candidates = candidates[:-1]  # The last holds this conversation's current KV cache.
        for slot in sorted(candidates, key=lambda slot: slot.last_used):
            if slot.prefetched or self._back_up(slot):
                return slot
        return None

    def _back_up(self, slot: Slot) -> bool:
        """Copy the slot to the tiers if they lack it. Returns whether it may be overwritten."""
        if not self._tiers.has_ram:
            return False
        if self._is_worth_offloading(slot, 0):
            self._offload(slot)
        return not self._is_worth_offloading(slot, 0)

    def _fill_and_plan(
        self,
        slot: Slot,
        key: CacheKey,
        reusable: dict[Slot, int],
        prompt: Prefix,
        *,
        is_whole_prompt: bool,
    ) -> None:
        """Fill the slot, and decide where the rest of its prefill takes checkpoints."""
        if not self._rewinder.takes_checkpoints:
            self._fill(slot, key, reusable)
            return
        shared = self._longest_shared(key)
        self._fill(slot, key, reusable)
        start = len(slot.tokens)
        slot.checkpoints.plan(prompt.checkpoints, start, len(prompt.tokens))
        if is_whole_prompt:
            slot.checkpoints.plan_prompt_end(start)
        slot.checkpoints.plan_divergence(shared, start)
        self.checkpoint_if_due(slot)

    def _fill(self, slot: Slot, key: CacheKey, reusable: dict[Slot, int]) -> None:
        """Put into `slot` the cached prefix of `key` that saves the most time."""
        # Each source's gain, in tokens of prefill: those that it supplies, minus the time to copy.
        gain: dict[Slot | CacheEntry, float] = {slot: reusable[slot]}
        for entry in self._tiers.nearest(key):
            speed = _RAM_LOAD_SPEED if self._tiers.in_ram(entry) else _DISK_LOAD_SPEED
            gain[entry] = self._tiers.reusable(entry, key) - entry.key.length / speed
        for other in self._all:
            if other is not slot:
                copied = self._reusable_from_copy(other, key) if reusable[other] else 0
                gain[other] = copied - len(other.tokens) / _SLOT_COPY_SPEED
        if self._is_worth_offloading(slot, reusable[slot]):
            self._offload(slot)
        slot.filled_from = "slot"
        # Best first. The next source is tried if a file turns out to be damaged.
        for source in sorted(gain, key=gain.__getitem__, reverse=True):
            if source is not slot and gain[source] > 0:
                self._load(slot, source)
            self.truncate(slot, slot.key.common_prefix(key))
            if slot.tokens:
                break
        slot.namespace = key.namespace
        self._rewinder.keep_to_limit()

    def _is_worth_offloading(self, slot: Slot, kept: int) -> bool:
        """Whether to copy the slot to the tiers before it is truncated to `kept` tokens.

        It is worth it if prefilling the lost tokens again would take longer than the copy.
        """
        if not (self._tiers.has_ram or self._tiers.has_disk):
            return False
        length = len(slot.tokens)
        cost = max(length / _SLOT_COPY_SPEED, _MIN_TOKENS_TO_KEEP)
        return length - kept > cost and self._tiers.uncached_tokens(slot) > cost

    def _load(self, slot: Slot, source: Slot | CacheEntry) -> None:
        entry = source if isinstance(source, CacheEntry) else self._offload(source)
        if entry is None or (data := self._tiers.read(entry)) is None:
            return
        self.truncate(slot, 0)
        try:
            self._backend.load(slot.index, data.state)
        except Exception as error:
            log.warning("A saved KV cache was refused (%s), and is computed again.", error)
            self._tiers.discard(entry)
            self.truncate(slot, 0)
            return
        slot.namespace = entry.key.namespace
        slot.tokens = entry.key.tokens()
        if isinstance(source, Slot):
            slot.checkpoints.states = dict(source.checkpoints.states)
        else:
            slot.checkpoints.states = dict(data.checkpoints)
            slot.filled_from = "disk" if entry.data is None else "ram"

    def _offload(self, slot: Slot) -> CacheEntry | None:
        """Copy the slot's KV cache to the tiers. The slot keeps it too."""
        if entry := self._copy_out(slot):
            self._tiers.add(entry)
        return entry

    def _copy_out(self, slot: Slot) -> CacheEntry | None:
        try:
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
        )
