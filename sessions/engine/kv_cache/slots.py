"""Prefix caching: which slot a prompt gets, and when an idle slot's KV cache is saved.

Reuse only saves time. A correct result never depends on it.
"""

import math
import time
from collections.abc import Collection, Iterator, Sequence

from sessions.backends.base import BASE_MODEL, Backend, Chunk, Logits
from sessions.engine.base import CacheOwner, Prefix
from sessions.engine.held import NOTHING
from sessions.engine.kv_cache.copier import Copier
from sessions.engine.kv_cache.disk import Reading
from sessions.engine.kv_cache.key import CacheKey
from sessions.engine.kv_cache.prefix_index import CacheEntry, with_revision
from sessions.engine.kv_cache.slot import Rewinder, Slot
from sessions.engine.kv_cache.tiers import MIN_TOKENS_TO_WRITE, CacheTiers
from sessions.engine.tile_encoder import TileEncoder
from sessions.hashing import digest

IDLE_SECONDS = 1.0
"""How long a slot must be idle before its KV cache is saved."""

_STALLING_BYTES = 128 * 2**20  # Saving more pauses other replies, so it waits until none runs.
_PREFETCHED_AGE_SECONDS = 600  # Backdates a prefetched KV cache, so that it is evicted first.


class Slots:
    """Allocates the back end's slots, and fills each with the longest cached prefix."""

    def __init__(
        self,
        backend: Backend,
        tiers: CacheTiers,
        checkpoint_bytes: int = 0,
        encoder: TileEncoder | None = None,
    ) -> None:
        """`checkpoint_bytes` is 0 for a model that needs no checkpoints."""
        self._backend = backend
        self._tiers = tiers
        self._encoder = encoder
        self._all = [Slot(index) for index in range(backend.slots)]
        self._rewinder = Rewinder(backend, self._all, checkpoint_bytes)
        self._copier = Copier(backend, self._all, tiers, self._rewinder, self._make_room)
        self.count = backend.slots
        self.takes_checkpoints = self._rewinder.takes_checkpoints
        self.capacity = backend.capacity
        self.free = list(self._all)
        """The slots with no running sequence: empty ones first, then least recently used first."""

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._all)

    def start_reading(
        self, tokens: Sequence[int], adapter: str, cache_owner: CacheOwner
    ) -> Reading | None:
        """If the best prefix of `tokens` is in a file, read it, so that filling a slot need not."""
        if not (self.free and self._tiers.has_disk):
            return None
        key = self._key(tokens, adapter, cache_owner)
        if all(entry.data for entry in self._tiers.nearest(key)):
            return None
        reusable = self._reusable(key)
        slot = self._slot_to_extend(reusable, cache_owner.conversation, True) or self.free[0]
        return self._copier.start_reading(slot, key, reusable)

    def claim(
        self,
        prompt: Prefix,
        max_reused: int,
        cache_owner: CacheOwner,
        paused_kv_cache: CacheEntry | None,
        *,
        may_truncate: bool = True,
    ) -> Slot:
        """Take a free slot, and fill it with the prompt's cached prefix, up to `max_reused`.

        `paused_kv_cache` is the result of `release_and_keep`, for a sequence that resumes. Without
        `may_truncate`, the prompt is not continued in a slot that would lose tokens by it.
        """
        conversation = cache_owner.conversation
        key = self._key(prompt.tokens[:max_reused], prompt.adapter, cache_owner)
        revision = prompt.revision if prompt.held.end else None
        self._tiers.mark_used(key, conversation, revision, by_request=True)
        reusable = self._reusable(key)
        slot = self._slot_to_extend(reusable, conversation, may_truncate) or self.free[0]
        # Another conversation needs a copy of its own, which outlives the deletion of this one.
        is_takeover = conversation and slot.conversations.keys() - {conversation, ""}
        if is_takeover and not slot.prefetched:
            self._offload_if_worthwhile(slot, 0)
        if paused_kv_cache and reusable[slot] < paused_kv_cache.key.length:
            self._offload_if_worthwhile(slot, reusable[slot])
            self._copier.load(slot, paused_kv_cache)
            slot.held = NOTHING
            reusable = self._reusable(key)
        self._fill_and_plan(slot, key, reusable, prompt, is_request=True)
        slot.conversations, slot.held = {conversation: prompt.revision}, prompt.held
        slot.owner, slot.prefetched = cache_owner.owner, False
        self.free.remove(slot)
        return slot

    def release(self, slot: Slot) -> None:
        if slot.tokens:
            self.free.append(slot)
        else:
            self.free.insert(0, slot)
        slot.last_used = time.time()
        self.schedule_save(slot)

    def release_and_keep(self, slot: Slot) -> CacheEntry:
        """Free a paused sequence's slot, and return its KV cache. That is empty after a failure."""
        slot.last_used = time.time()
        slot.held = NOTHING  # Its turn is far from being stored.
        entry = self._copier.offload(slot) or CacheEntry(CacheKey.of(slot.namespace, ()), 0)
        self.release(slot)
        return entry

    def slot_for_prefetch(self, prefix: Prefix, cache_owner: CacheOwner) -> Slot | None:
        """Choose and fill a slot in which to prefill `prefix`. A request may still claim it.

        Returns None if a slot or RAM already has the prefix, or if no slot can be spared.
        """
        conversation = cache_owner.conversation
        keep_current = prefix.later  # The conversation's next turn needs its current KV cache.
        key = self._key(prefix.tokens, prefix.adapter, cache_owner)
        self._tiers.mark_used(key, conversation, prefix.revision, by_request=False)
        reusable = self._reusable(key)

        def is_current(cache: Slot | CacheEntry) -> bool:
            """One with removed or unstored text is never saved, so its prefix is taken from it."""
            revision = cache.conversations.get(conversation, prefix.revision)
            is_held = revision == prefix.revision and cache.held.stored.is_set()
            return is_held or cache.key.length == key.length

        holders = (slot for slot in self._all if reusable[slot] == key.length)
        if holder := next(filter(is_current, holders), None):
            if len(holder.tokens) == key.length:
                holder.conversations = with_revision(
                    holder.conversations, conversation, prefix.revision
                )
                holder.held = prefix.held
            return None
        in_ram = filter(self._tiers.in_ram, self._tiers.nearest(key))
        if any(
            self._tiers.reusable(each, key) == key.length for each in filter(is_current, in_ram)
        ):
            return None
        extendable = self._slot_to_extend(reusable, conversation, may_truncate=not keep_current)
        slot: Slot | None
        if extendable and (extendable.prefetched or conversation in extendable.conversations):
            slot = extendable
        else:
            slot = self._spare_slot(keep_current)
        if slot is None or self._tokens_beside(slot) + key.length > self.capacity.total:
            return None
        self._fill_and_plan(slot, key, reusable, prefix, is_request=False)
        if slot is not extendable:
            slot.prefetched = True
            slot.last_used = time.time() - _PREFETCHED_AGE_SECONDS
            self.free.remove(slot)
            self.free.append(slot)
        slot.conversations, slot.held = {conversation: prefix.revision}, prefix.held
        slot.owner = cache_owner.owner
        self.schedule_save(slot)
        return slot

    def append(self, chunks: Sequence[Chunk], adapter: str = BASE_MODEL) -> list[Logits]:
        """One forward pass, which adds each chunk to its slot. A failure empties those slots."""
        growing = [self._all[chunk.slot] for chunk in chunks]
        if self._encoder and chunks[0].tile:
            chunks = [self._encoder.encoded(chunks[0], growing[0].owner)]
        added = sum(len(chunk.tokens) for chunk in chunks)
        if (excess := added - self.free_tokens) > 0:
            self._evict(excess, keep=growing)
        # Without logits to wait for, a card may still be computing when the call returns.
        timed_tokens = added if any(chunk.outputs for chunk in chunks) else 0
        try:
            with self._tiers.costs.timing("prefill", timed_tokens):
                logits = self._backend.forward(chunks, adapter)
        except Exception:
            for chunk in chunks:
                self.truncate(self._all[chunk.slot], 0)
            raise
        for chunk in chunks:
            self._all[chunk.slot].tokens += chunk.tokens
        return logits

    def truncate(self, slot: Slot, length: int) -> None:
        """Keep at most `length` tokens. A model that cannot rewind goes back to a checkpoint."""
        self._rewinder.truncate(slot, length)

    def clear(self, slot: Slot) -> None:
        """Empty a free slot, which is then the first to be taken."""
        self.truncate(slot, 0)
        slot.conversations = {}
        self.free.remove(slot)
        self.release(slot)

    @property
    def free_tokens(self) -> int:
        """How many more tokens the KV cache holds before an eviction."""
        return self.capacity.total - sum(len(slot.tokens) for slot in self._all)

    def rollback(self, slot: Slot) -> float:
        """How many tokens of its next chunk the slot can take back without a checkpoint."""
        backend = self._backend
        can_rewind = backend.rewind_limit(slot.index) < len(slot.tokens) - backend.rollback
        return math.inf if can_rewind else backend.rollback

    def checkpoint(self, slot: Slot) -> None:
        self._rewinder.checkpoint(slot)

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

    def save_next(self, is_idle: bool) -> None:
        """Retry the postponed disk writes if they are due, or else save one idle slot."""
        now = time.monotonic()
        if self._tiers.retry_at <= now:
            self._tiers.retry_postponed_writes()
            for slot in self.free:
                self.schedule_save(slot)
        elif due := next((slot for slot in self.free if slot.save_at <= now), None):
            due.save_at = math.inf
            costs, length = self._tiers.costs, len(due.tokens)
            restore_pays_off = costs.of(length, "read", "load") < due.key.work(length)
            if not is_idle and costs.shape.size(length) > _STALLING_BYTES:
                due.save_at = now + IDLE_SECONDS
            elif restore_pays_off and self._tiers.unsaved_tokens(due) >= MIN_TOKENS_TO_WRITE:
                whole = self._copier.copy_out(due) if due.has_own_text else None
                self._copier.offload(self._copier.cut(due))
                if whole:  # The next round of a tool loop needs all of it.
                    self._copier.load(due, whole)

    def close(self, seconds: float) -> None:
        """Save the slots and then the RAM tier to disk, most recently used first, for `seconds`."""
        deadline = time.monotonic() + seconds
        if self._tiers.has_disk:
            for slot in reversed(self.free):
                if time.monotonic() >= deadline:
                    break
                if not self._tiers.unsaved_tokens(slot):
                    continue
                if entry := self._copier.copy_out(self._copier.cut(slot)):
                    self._tiers.write_at_shutdown(entry)
        self._tiers.close(deadline)

    def _tokens_beside(self, slot: Slot) -> int:
        return sum(len(other.tokens) for other in self._all if other is not slot)

    def _make_room(self, slot: Slot, tokens: int) -> bool:
        """Let `slot` hold `tokens`. Only free slots give way, so this may fail."""
        excess = self._tokens_beside(slot) + tokens - self.capacity.total
        spare = sum(len(other.tokens) for other in self.free if other is not slot)
        if tokens > self.capacity.context or excess > spare:
            return False
        self._evict(excess, keep=[slot])
        return True

    def _evict(self, tokens: int, keep: Collection[Slot]) -> None:
        """Move free slots' KV caches to the tiers, oldest first, until `tokens` have left."""
        for slot in sorted(self.free, key=lambda slot: slot.last_used):
            if tokens <= 0:
                return
            if slot.tokens and slot not in keep:
                tokens -= len(slot.tokens)
                self._offload_if_worthwhile(slot, 0)
                self.clear(slot)

    def _offload_if_worthwhile(self, slot: Slot, kept: int) -> None:
        if self._copier.is_worth_offloading(slot, kept):
            self._copier.offload(self._copier.cut(slot))

    def _key(self, tokens: Sequence[int], adapter: str, cache_owner: CacheOwner) -> CacheKey:
        return CacheKey.of(digest(cache_owner.owner, self._backend.fingerprint(adapter)), tokens)

    def _reusable(self, key: CacheKey) -> dict[Slot, int]:
        """How many of the key's tokens each slot can supply."""
        reachable = self._rewinder.reachable
        return {slot: reachable(slot, slot.key.common_prefix(key)) for slot in self._all}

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
            if slot.prefetched or self._copier.back_up(slot):
                return slot
        return None

    def _fill_and_plan(
        self,
        slot: Slot,
        key: CacheKey,
        reusable: dict[Slot, int],
        prompt: Prefix,
        *,
        is_request: bool,
    ) -> None:
        """Fill the slot, and decide where the rest of its prefill takes checkpoints."""
        if not self._rewinder.takes_checkpoints:
            self._copier.fill(slot, key, reusable)
            return
        shared = self._longest_shared(key)
        self._copier.fill(slot, key, reusable)
        start = len(slot.tokens)
        slot.checkpoints.plan(prompt, start, is_request=is_request)
        slot.checkpoints.plan_divergence(shared, start)
        self.checkpoint_if_due(slot)
