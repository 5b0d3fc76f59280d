"""Erasing removed text from the KV cache files.

A KV cache lists the conversations that hold all its text, each with the revision that did.
Invariant: one that no conversation holds has no file. It may stay in a slot or RAM, where the next
prompt can still reuse its start.
"""

import time
from collections.abc import Collection

from sessions.engine.kv_cache.prefix_index import CacheEntry, Revisions, may_be_on_disk, without
from sessions.engine.kv_cache.slot import Slot
from sessions.engine.kv_cache.slots import Slots
from sessions.engine.kv_cache.tiers import CacheTiers


class Eraser:
    """Applies deletions and other removals to the slots, RAM and the disk."""

    def __init__(self, slots: Slots, tiers: CacheTiers) -> None:
        self._slots = slots
        self._tiers = tiers

    def revisions(self) -> set[str]:
        """See `Engine.cached_revisions`. Any thread may call this."""
        if not self._tiers.has_disk:
            return set()
        caches: list[Slot | CacheEntry] = [*self._slots, *self._tiers.entries()]
        held = (cache.conversations.values() for cache in caches if cache.held.end)
        return {revision for revisions in held for revision in revisions if revision is not None}

    def forget(self, conversation: str) -> None:
        """Delete the KV caches that only this conversation used, and the files that it held."""
        for slot in [slot for slot in self._slots.free if conversation in slot.conversations]:
            slot.conversations = without(slot.conversations, conversation)
            if not slot.conversations:
                self._slots.clear(slot)
        for entry in self._tiers.used_by(conversation):
            self._update(entry, without(entry.conversations, conversation))

    def erase(self, outdated: Collection[str]) -> None:
        """See `Engine.erase`. This needs no back end."""

        def updated(holders: Revisions) -> Revisions:
            lost = (name for name, revision in holders.items() if revision in outdated)
            return {**holders, **dict.fromkeys(lost)}

        for slot in self._slots.free:  # A running one still grows, so it waits for a later erasure.
            slot.conversations = updated(slot.conversations)
        for entry in self._tiers.entries():
            if (holders := updated(entry.conversations)) != entry.conversations:
                self._update(entry, holders)

    def _update(self, entry: CacheEntry, holders: Revisions) -> None:
        self._tiers.set_conversations(entry, holders)
        if self._tiers.in_ram(entry):
            if not holders:
                self._tiers.discard(entry)
        elif not may_be_on_disk(holders):
            self._tiers.discard(entry)
            # Other KV caches may have gone unwritten because this file had their prefix.
            self._tiers.retry_at = time.monotonic()
