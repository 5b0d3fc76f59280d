"""The KV cache tiers below the slots: RAM, then disk."""

import math
import time
from pathlib import Path

from sessions.backends import hardware
from sessions.config.settings import EngineSettings
from sessions.engine.kv_cache.checkpoints import latest
from sessions.engine.kv_cache.costs import Costs
from sessions.engine.kv_cache.disk import DiskTier, Reading
from sessions.engine.kv_cache.key import CacheKey
from sessions.engine.kv_cache.prefix_index import (
    CacheEntry,
    PrefixIndex,
    Revisions,
    Snapshot,
    may_be_on_disk,
    with_revision,
)
from sessions.engine.kv_cache.slot import Slot
from sessions.engine.warm_up import CacheShape

MIN_TOKENS_TO_WRITE = 256
"""A KV cache is written once it has this many unsaved tokens, so several turns share one write."""

_MB = 10**6
_MAX_DEFAULT_RAM = 8000 * _MB


def ram_bytes(megabytes: float) -> int:
    """A RAM setting in bytes. -1 means an eighth of the machine's memory, up to 8,000 MB."""
    if megabytes < 0:
        return min(hardware.usable_memory() // 8, _MAX_DEFAULT_RAM)
    return int(megabytes * _MB)


class CacheTiers:
    """Holds the KV caches that were copied out of slots, and decides when they go to disk."""

    def __init__(self, settings: EngineSettings, folder: Path | None, shape: CacheShape) -> None:
        self._rewindable_length = shape.rewindable_length
        self.costs = Costs(shape)
        disk_bytes = int(settings.kv_cache_disk * _MB)
        bytes_per_hour = int(settings.kv_cache_writes * _MB)
        self._ram = PrefixIndex(ram_bytes(settings.kv_cache_ram))
        # With a capacity of 0, opening the disk tier deletes the files of earlier runs.
        self._disk = DiskTier(folder, disk_bytes, bytes_per_hour, self.costs) if folder else None
        self.has_ram = self._ram.capacity > 0
        self.has_disk = self._disk is not None and disk_bytes > 0
        self._capacities = [self._ram.capacity, disk_bytes if self.has_disk else 0]
        self.retry_at = math.inf
        """When to try again the writes that the hourly write budget postponed."""

    def nearest(self, key: CacheKey) -> list[CacheEntry]:
        """The candidates for reuse from both tiers. See `PrefixIndex.nearest`."""
        return self._ram.nearest(key) + self._nearest_on_disk(key)

    def entries(self) -> list[CacheEntry]:
        """All entries of both tiers. Any thread may call this."""
        return [*self._ram, *(self._disk.entries() if self._disk else ())]

    def used_by(self, conversation: str) -> list[CacheEntry]:
        on_disk = self._disk.used_by(conversation) if self._disk else []
        return self._ram.used_by(conversation) + on_disk

    def in_ram(self, entry: CacheEntry) -> bool:
        return entry in self._ram

    def reusable(self, entry: CacheEntry, key: CacheKey) -> int:
        """How many of the key's tokens the entry can supply."""
        shared = entry.key.common_prefix(key)
        if shared == entry.key.length or entry.key.length <= self._rewindable_length:
            return shared
        return latest(entry.checkpoints, shared)

    def room_for_checkpoints(self, state_bytes: int) -> int:
        """How many bytes of checkpoints may be saved with a KV cache of `state_bytes`.

        Together they may fill half of the smallest tier that the KV cache fits in.
        """
        smallest = min((size for size in self._capacities if size > state_bytes), default=0)
        return smallest // 2 - state_bytes

    def uncached_tokens(self, slot: Slot) -> int:
        """How many of the slot's lasting tokens neither tier has."""
        key = slot.lasting_key
        entries = self.nearest(key)
        if _is_for_disk(slot):  # Then an entry that is never written is no substitute.
            entries = list(filter(_is_for_disk, entries))
        return self._tokens_beyond(key, entries)

    def unsaved_tokens(self, source: Slot | CacheEntry) -> int:
        """How many of its tokens are to be written. A slot is cut before that."""
        if not _is_for_disk(source):
            return 0
        key = source.lasting_key if isinstance(source, Slot) else source.key
        on_disk = self._nearest_on_disk(key)
        # A queued write is dropped if its turn fails.
        certain = [e for e in on_disk if e.held is source.held or e.held.stored.is_set()]
        return self._tokens_beyond(key, certain)

    def is_at_hand(self, entry: CacheEntry) -> bool:
        """Whether `read` returns at once."""
        return bool(entry.data or not self._disk or self._disk.is_read(entry))

    def start_reading(self, entry: CacheEntry) -> Reading | None:
        """None for an entry whose data is in RAM."""
        return self._disk.start_reading(entry) if self._disk and not entry.data else None

    def read(self, entry: CacheEntry) -> Snapshot | None:
        return entry.data or (self._disk.read(entry) if self._disk else None)

    def mark_used(
        self, prompt: CacheKey, conversation: str, revision: str | None, *, by_request: bool
    ) -> None:
        """Record that a conversation uses `prompt`, in both tiers, even if a slot serves it.

        An entry that the prompt contains in full is then kept until this conversation is deleted
        too, unless `revision` is None. A request, unlike a prefetch, also marks as recently used
        the conversation's own entries, and any entry that the prompt contains more than half of.
        """
        for entry in self.nearest(prompt):
            shared = entry.key.common_prefix(prompt)
            if shared == entry.key.length and revision is not None:
                holders = with_revision(entry.conversations, conversation, revision)
                self.set_conversations(entry, holders)
            is_relevant = conversation in entry.conversations or 2 * shared > entry.key.length
            if by_request and shared and is_relevant:
                entry.last_used = time.time()
                entry.prefetched = False
                if self._disk:
                    self._disk.record_use(entry)

    def set_conversations(self, entry: CacheEntry, conversations: Revisions) -> None:
        if self.in_ram(entry):
            self._ram.set_conversations(entry, conversations)
        elif self._disk:
            self._disk.set_conversations(entry, conversations)

    def discard(self, entry: CacheEntry) -> None:
        if self.in_ram(entry):
            self._ram.remove(entry)
        elif self._disk:
            self._disk.discard(entry)

    def add(self, entry: CacheEntry) -> None:
        """Keep an entry in RAM if it fits, and write it to disk if that is due."""
        victims = self._ram.victims_for(entry)
        if victims is None:  # RAM has no room, so whatever is not written now is lost.
            self._write_if_due(entry, min_tokens=1)
            return
        for victim in {*victims, *self._ram.superseded_by(entry)}:
            self._ram.remove(victim)
        self._ram.add(entry)
        self._write_if_due(entry, MIN_TOKENS_TO_WRITE)

    def retry_postponed_writes(self) -> None:
        self.retry_at = math.inf
        for entry in reversed(list(self._ram)):
            self._write_if_due(entry, MIN_TOKENS_TO_WRITE)

    def flush(self) -> None:
        """Wait for the queued disk writes."""
        if self._disk:
            self._disk.flush()

    def write_at_shutdown(self, entry: CacheEntry) -> None:
        """Write synchronously, ignoring the hourly write budget."""
        if self._disk and self.has_disk and self.unsaved_tokens(entry):
            self._disk.write(entry)
            self._disk.flush()

    def close(self, deadline: float) -> None:
        """Until `deadline`, write the entries that only RAM holds, most recently used first."""
        for entry in reversed(list(self._ram)):
            if time.monotonic() < deadline:
                self.write_at_shutdown(entry)
        if self._disk:
            self._disk.close()

    def _nearest_on_disk(self, key: CacheKey) -> list[CacheEntry]:
        return self._disk.nearest(key) if self._disk else []

    def _write_if_due(self, entry: CacheEntry, min_tokens: int) -> None:
        if entry.key.length < min_tokens:  # Spares the lookup, as a retry visits all of RAM.
            return
        if self._disk and self.unsaved_tokens(entry) >= min_tokens:
            delay = self._disk.seconds_until_writable(entry)
            if delay:
                self.retry_at = min(self.retry_at, time.monotonic() + delay)
            else:
                self._disk.write(entry)

    def _tokens_beyond(self, key: CacheKey, entries: list[CacheEntry]) -> int:
        """The `work` that remains of the key after the best of `entries` is reused."""
        reused = max((self.reusable(entry, key) for entry in entries), default=0)
        return key.work(key.length) - key.work(reused)


def _is_for_disk(cache: Slot | CacheEntry) -> bool:
    """False if it has text that no conversation holds. Only a slot can still lose such text."""
    if isinstance(cache, CacheEntry) and cache.key.length > cache.held.end:
        return False
    return may_be_on_disk(cache.conversations) and cache.held.may_be_stored(cache.last_used)
