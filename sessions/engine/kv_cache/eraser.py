"""Erasing removed text from the KV cache files, without losing the prefix before it.

A KV cache lists the conversations that hold all its text, each with the revision that did.
Invariant: one that no conversation holds is never written. It may stay in a slot or RAM, where the
next prompt can still reuse its start.
"""

import time

from sessions.backends.base import BASE_MODEL, Backend
from sessions.engine.base import Erasure, Prefix
from sessions.engine.kv_cache.key import CacheKey, pack_tokens
from sessions.engine.kv_cache.prefix_index import (
    CacheEntry,
    Revisions,
    may_be_on_disk,
    with_revision,
    without,
)
from sessions.engine.kv_cache.slot import Slot
from sessions.engine.kv_cache.slots import Slots
from sessions.engine.kv_cache.tiers import CacheTiers


class Eraser:
    """Applies deletions and other removals to the slots, RAM and the disk."""

    def __init__(self, backend: Backend, slots: Slots, tiers: CacheTiers) -> None:
        self._adapters = [BASE_MODEL, *backend.adapters]
        self._slots = slots
        self._tiers = tiers
        self._pending: dict[str, Erasure] = {}
        """By conversation, the erasures whose remaining prefix waits for a free slot."""

    def revisions(self) -> set[tuple[str, str]]:
        """See `Engine.cached_revisions`. Any thread may call this."""
        if not self._tiers.has_disk:
            return set()
        found = {(each.user, each.revision) for each in self._pending.copy().values()}
        caches: list[Slot | CacheEntry] = [*self._slots, *self._tiers.entries()]
        for cache in caches:
            pairs = cache.conversations.items()
            found |= {(user, revision) for user, revision in pairs if user and revision is not None}
        return found

    def forget(self, user: str) -> None:
        """Delete the KV caches that only this conversation used, and the files that it held."""
        self._pending.pop(user, None)
        for slot in [slot for slot in self._slots.free if user in slot.conversations]:
            slot.conversations = without(slot.conversations, user)
            if not slot.conversations:
                self._slots.truncate(slot, 0)
                self._slots.free.remove(slot)
                self._slots.release(slot)
        for entry in self._tiers.entries():
            if user not in entry.conversations:
                continue
            self._tiers.set_conversations(entry, without(entry.conversations, user))
            if self._must_leave_disk(entry):
                self._delete_file(entry, keep_in_ram=bool(entry.conversations))
            elif not entry.conversations:
                self._tiers.discard(entry)

    def erase(self, erasure: Erasure) -> None:
        """Replace the files that have removed text by one that ends before it."""
        self._pending.pop(erasure.user, None)
        files = self._update_revisions(erasure)
        if erasure.prompts:
            self._pending[erasure.user] = erasure
            self.truncate_pending()
        for entry in files:
            self._delete_file(entry, keep_in_ram=self._is_needed_in_ram(entry, erasure))
        # Save at once what only those files had on disk, even from a slot that is generating.
        for slot in self._slots:
            if files and erasure.user in slot.conversations:
                self._slots.save(slot)

    def erase_files(self, erasure: Erasure) -> None:
        """Only delete the files that have removed text. This needs no back end."""
        for entry in self._update_revisions(erasure):
            self._tiers.discard(entry)

    def truncate_pending(self) -> None:
        """If a slot is free, copy the remaining prefixes out of the KV caches that nobody holds."""
        while self._pending and self._slots.free:
            _, erasure = self._pending.popitem()
            for adapter in self._adapters:
                prompts = [prompt._replace(adapter=adapter) for prompt in erasure.prompts]
                self._truncate(prompts, erasure)

    def _must_leave_disk(self, entry: CacheEntry) -> bool:
        return not (may_be_on_disk(entry.conversations) or self._tiers.in_ram(entry))

    def _delete_file(self, entry: CacheEntry, *, keep_in_ram: bool) -> None:
        if keep_in_ram:
            self._tiers.copy_to_ram(entry)
        self._tiers.discard(entry)
        # Other KV caches may have gone unwritten because this file had their prefix.
        self._tiers.retry_at = time.monotonic()

    def _update_revisions(self, erasure: Erasure) -> list[CacheEntry]:
        """Returns the disk's entries that no conversation holds any longer."""
        user = erasure.user
        prompts = [pack_tokens(prompt.tokens) for prompt in erasure.prompts]

        def updated(cache: Slot | CacheEntry) -> Revisions:
            is_intact = any(prompt.startswith(cache.key.packed) for prompt in prompts)
            return with_revision(cache.conversations, user, erasure.revision if is_intact else None)

        for slot in self._slots.free:  # A running one still grows, so it waits for a later erasure.
            if slot.conversations.get(user) in erasure.outdated:
                slot.conversations = updated(slot)
        files = []
        for entry in self._tiers.entries():
            if entry.conversations.get(user) in erasure.outdated:
                self._tiers.set_conversations(entry, updated(entry))
                if self._must_leave_disk(entry):
                    files.append(entry)
        return files

    def _truncate(self, prompts: list[Prefix], erasure: Erasure) -> None:
        def loss(prompt: Prefix) -> int:
            key = self._slots.key(prompt.tokens, prompt.adapter, erasure.cache_owner)
            return self._reusable(key, held=False) - self._reusable(key, held=True)

        prompt = max(prompts, key=loss)
        if loss(prompt) > 0:
            slot = self._slots.claim(prompt, len(prompt.tokens), erasure.cache_owner, kept=None)
            self._slots.release(slot)

    def _is_needed_in_ram(self, entry: CacheEntry, erasure: Erasure) -> bool:
        """Whether the next prompt may want a part of this file that no other KV cache has.

        That is so while no slot is free, and if that prompt will have other tools than expected.
        """
        keys = (self._slots.key((), adapter, erasure.cache_owner) for adapter in self._adapters)
        if not erasure.prompts or all(key.namespace != entry.key.namespace for key in keys):
            return False
        is_mostly_held = 2 * self._reusable(entry.key, held=True) > entry.key.length
        return erasure.user in self._pending or not is_mostly_held

    def _reusable(self, key: CacheKey, *, held: bool) -> int:
        """How many of the key's tokens the held KV caches can supply, or else the others."""
        in_slots = self._slots.reusable(key)
        counts = [in_slots[slot] for slot in in_slots if may_be_on_disk(slot.conversations) == held]
        for entry in self._tiers.nearest(key):
            if may_be_on_disk(entry.conversations) == held:
                counts.append(self._tiers.reusable(entry, key))
        return max(counts, default=0)
