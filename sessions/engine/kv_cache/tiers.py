"""The tiers below the slots: RAM, then files."""

import math
import time
from pathlib import Path

from sessions.backends import hardware
from sessions.config.settings import EngineSettings
from sessions.engine.kv_cache.disk import DiskTier
from sessions.engine.kv_cache.prefix_index import CacheEntry, PrefixIndex, add_user, shared_tokens

WORTH_WRITING = 256
"""Tokens that the disk lacks before a state is written, so that a chat's turns share one write."""

_MB = 10**6
_MOST_DEFAULT_RAM = 8000 * _MB


class CacheTiers:
    def __init__(self, settings: EngineSettings, folder: Path | None) -> None:
        default = min(hardware.usable_memory() // 8, _MOST_DEFAULT_RAM)
        self._ram = PrefixIndex(
            default if settings.state_ram < 0 else int(settings.state_ram * _MB)
        )
        disk, writes = int(settings.state_disk * _MB), int(settings.state_writes * _MB)
        self._files = DiskTier(folder, disk, writes) if folder else None
        self.has_ram = self._ram.cap > 0
        self.has_disk = bool(self._files and disk)
        self.retry_at = math.inf
        """When something that the hourly allowance held back can be written."""

    def nearest(self, label: str) -> list[CacheEntry]:
        return self._ram.nearest(label) + (self._files.nearest(label) if self._files else [])

    def in_ram(self, entry: CacheEntry) -> bool:
        return entry in self._ram

    def missing(self, label: str, length: int, *, on_disk: bool = False) -> int:
        """How many of a state's `length` tokens no tier holds, or no file."""
        entries = (e for e in self.nearest(label) if not (on_disk and self.in_ram(e)))
        return length - max((shared_tokens(entry.label, label) for entry in entries), default=0)

    def read(self, entry: CacheEntry) -> memoryview | None:
        return self._files.read(entry) if self._files and not self.in_ram(entry) else entry.state

    def mark_used(self, label: str, user: str, *, by_request: bool) -> None:
        """Of the states that a prompt holds whole, whichever tier it is served from."""
        for entry in self.nearest(label):
            shared = shared_tokens(entry.label, label)
            if shared == entry.length:
                add_user(entry.users, user)
            if by_request and shared and (user in entry.users or 2 * shared > entry.length):
                entry.used, entry.prefetched = time.time(), False
                if self._files:
                    self._files.record_use(entry)

    def discard(self, entry: CacheEntry) -> None:
        if self.in_ram(entry):
            self._ram.remove(entry)
        elif self._files:
            self._files.discard(entry)

    def keep(self, entry: CacheEntry) -> None:
        """Take a state that was copied out of a slot."""
        if (victims := self._ram.victims_for(entry)) is not None:
            for victim in {*victims, *self._ram.outdated_by(entry)}:
                self._ram.remove(victim)
            self._ram.add(entry)
        # What has no place in RAM has no later chance.
        self._offer(entry, WORTH_WRITING if self.in_ram(entry) else 1)

    def write_held_back(self) -> None:
        self.retry_at = math.inf
        for entry in reversed(list(self._ram)):
            self._offer(entry, WORTH_WRITING)

    def forget(self, user: str) -> None:
        for entry in self._ram:
            entry.users.discard(user)
            if not entry.users:
                self._ram.remove(entry)
        if self._files:
            self._files.forget(user)

    def write_at_shutdown(self, entry: CacheEntry) -> None:
        """Outside the hourly allowance."""
        if self._files and self.has_disk and self.missing(entry.label, entry.length, on_disk=True):
            self._files.write(entry)
            self._files.wait()

    def close(self, deadline: float) -> None:
        """Write what only RAM holds, the most recently used first."""
        for entry in reversed(list(self._ram)):
            if time.monotonic() < deadline:
                self.write_at_shutdown(entry)
        if self._files:
            self._files.close()

    def _offer(self, entry: CacheEntry, least: int) -> None:
        if self._files and self.missing(entry.label, entry.length, on_disk=True) >= least:
            wait = self._files.seconds_until_writable(entry)
            if wait:
                self.retry_at = min(self.retry_at, time.monotonic() + wait)
            else:
                self._files.write(entry)
