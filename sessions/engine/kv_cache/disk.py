"""The disk tier of the KV cache. Any failure here costs a prefill and nothing else.

A file is named after its cache key and one conversation that used it, and its modification time
is its last use. The engine thread looks up and reads files. A writer thread writes them.
"""

import logging
import math
import os
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sessions.engine.kv_cache import file_format
from sessions.engine.kv_cache.key import CacheKey
from sessions.engine.kv_cache.prefix_index import CacheEntry, PrefixIndex, Snapshot
from sessions.hashing import digest

log = logging.getLogger(__name__)

_HOUR = 3600
_MAX_QUEUED_BYTES = 256 * 2**20


class DiskTier:
    """A folder of KV cache files, with a size limit and an hourly write budget."""

    def __init__(self, folder: Path, capacity: int, bytes_per_hour: int) -> None:
        self._folder = folder
        self._bytes_per_hour = bytes_per_hour
        self._lock = threading.Lock()
        self._index = PrefixIndex(capacity)
        self._paths: dict[CacheEntry, Path] = {}
        self._queued: list[CacheEntry] = []
        """The entries that wait to be written. They still hold their data, and can be reused."""
        self._recent_writes: deque[tuple[float, int]] = deque()
        """The time and size of each write in the last hour."""
        self._writer = ThreadPoolExecutor(1, "kv-cache-writer")
        self._has_warned = False
        self._scan()

    def nearest(self, key: CacheKey) -> list[CacheEntry]:
        """The candidates for reuse. Drops the entries whose files were deleted from outside."""
        with self._lock:
            while missing := [each for each in self._index.nearest(key) if not self._exists(each)]:
                self._remove(missing[0])
            return self._index.nearest(key) + self._queued

    def read(self, entry: CacheEntry) -> Snapshot | None:
        """The entry's data. If its file is damaged, drops the entry and returns None."""
        with self._lock:
            data = entry.data
            path = self._paths.get(entry)
        if data is None and path:
            with suppress(*file_format.READ_ERRORS):
                data = file_format.read_data(path, entry.key, entry.size)
        if data is None:
            self.discard(entry)
        return data

    def record_use(self, entry: CacheEntry) -> None:
        with self._lock, suppress(OSError):
            if entry in self._index:
                os.utime(self._paths[entry], (entry.last_used, entry.last_used))

    def discard(self, entry: CacheEntry) -> None:
        with self._lock:
            self._remove(entry)

    def forget(self, conversation: str) -> None:
        """Delete the files that only this conversation used, and take its name off the others."""
        with self._lock:
            for entry in [*self._index, *self._queued]:
                if conversation not in entry.conversations:
                    continue
                entry.conversations.remove(conversation)
                if not entry.conversations:
                    self._remove(entry)
                elif entry in self._paths:
                    with suppress(OSError):
                        self._paths[entry] = self._paths[entry].replace(self._path_for(entry))

    def seconds_until_writable(self, entry: CacheEntry) -> float:
        """0 for now, and infinity for never. A prefetched entry may use half of the budget."""
        budget = self._bytes_per_hour / 2 if entry.prefetched else self._bytes_per_hour
        now = time.monotonic()
        entry = _disk_entry(entry)
        with self._lock:
            if entry.size > budget or self._index.victims_for(entry) is None:
                return math.inf
        while self._recent_writes and self._recent_writes[0][0] <= now - _HOUR:
            self._recent_writes.popleft()
        excess = entry.size + sum(written for _, written in self._recent_writes) - budget
        for when, written in self._recent_writes:
            if 0 < excess <= written:
                return when + _HOUR - now
            excess -= written
        with self._lock:
            queued_bytes = sum(each.size for each in self._queued)
        return 1 if queued_bytes > _MAX_QUEUED_BYTES else 0

    def write(self, entry: CacheEntry) -> None:
        """Queue the entry for the writer thread."""
        entry = _disk_entry(entry)
        self._recent_writes.append((time.monotonic(), entry.size))
        with self._lock:
            self._queued.append(entry)
        self._writer.submit(self._write, entry)

    def flush(self) -> None:
        """Wait for the queued writes."""
        self._writer.submit(lambda: None).result()

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, entry: CacheEntry) -> None:
        partial = self._folder / f"{os.getpid()}.partial"
        try:
            if not self._make_room(entry):
                return
            _write_file(partial, entry)
            with self._lock:
                if entry in self._queued:  # Otherwise its conversation was deleted meanwhile.
                    path = partial.replace(self._path_for(entry))
                    for old in self._index.superseded_by(entry):
                        self._remove(old, keep_file=path)
                    self._index.add(entry)
                    self._paths[entry] = path
        except OSError as error:
            if not self._has_warned:
                log.warning("Cannot save the KV cache in %s: %s.", self._folder, error.strerror)
            self._has_warned = True
        finally:
            with suppress(OSError):
                partial.unlink()
            with self._lock, suppress(ValueError):
                entry.data = None
                self._queued.remove(entry)

    def _make_room(self, entry: CacheEntry) -> bool:
        """Evict until the entry fits. Files that it supersedes stay if there is room."""
        with self._lock:
            if entry not in self._queued:
                return False
            victims = self._index.victims_for(entry)
            for victim in victims or ():
                self._remove(victim)
            return victims is not None

    def _remove(self, entry: CacheEntry, keep_file: Path | None = None) -> None:
        if entry in self._queued:
            self._queued.remove(entry)
        if entry in self._index:
            self._index.remove(entry)
            if (path := self._paths.pop(entry)) != keep_file:
                with suppress(OSError):
                    path.unlink()

    def _exists(self, entry: CacheEntry) -> bool:
        return os.access(self._paths[entry], os.R_OK)

    def _path_for(self, entry: CacheEntry) -> Path:
        key_digest = digest(entry.key.namespace + entry.key.packed)
        return self._folder / f"{key_digest}-{max(entry.conversations)}.state"

    def _scan(self) -> None:
        """Index the files of earlier runs. Delete damaged ones, and any beyond the capacity."""
        for path in [*self._folder.glob("*.state"), *self._folder.glob("*.partial")]:
            try:
                entry = _read_entry(path)
            except file_format.READ_ERRORS:
                with suppress(OSError):
                    path.unlink()
            else:
                self._index.add(entry)
                self._paths[entry] = path
        for entry in self._index:
            if self._index.size > self._index.capacity:
                self._remove(entry)


def _disk_entry(entry: CacheEntry) -> CacheEntry:
    """The disk tier's own copy of an entry, with the size of its file."""
    assert entry.data is not None
    size = file_format.file_size(entry.key, entry.data)
    return replace(entry, size=size, conversations=set(entry.conversations))


def _write_file(path: Path, entry: CacheEntry) -> None:
    assert entry.data is not None
    file_format.write(path, entry.key, entry.data)
    os.utime(path, (entry.last_used, entry.last_used))


def _read_entry(path: Path) -> CacheEntry:
    stat = path.stat()
    if path.suffix != ".state" or not path.is_file():
        raise ValueError("not a finished KV cache file")
    conversation = path.stem.partition("-")[2]
    last_used = min(stat.st_mtime, time.time())
    key, checkpoints = file_format.read_key(path)
    return CacheEntry(key, stat.st_size, {conversation}, last_used, checkpoints=checkpoints)
