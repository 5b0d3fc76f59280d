"""The disk tier of the KV cache. Any failure here costs a prefill and nothing else.

A file's modification time is its last use. The engine thread looks up files. A reader thread reads
them, and a writer thread writes them.
"""

import errno
import logging
import math
import os
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from weakref import WeakValueDictionary

from sessions.engine.kv_cache import disk_space, file_format
from sessions.engine.kv_cache.costs import Costs
from sessions.engine.kv_cache.files import CacheFiles, delete_file
from sessions.engine.kv_cache.key import CacheKey
from sessions.engine.kv_cache.prefix_index import (
    CacheEntry,
    PrefixIndex,
    Revisions,
    Snapshot,
    may_be_on_disk,
)

log = logging.getLogger(__name__)

_HOUR = 3600
_MAX_QUEUED_BYTES = 256 * 2**20

Reading = Future[Snapshot | None]
"""The reading of a file. Its data stays in memory for as long as somebody keeps this."""


class DiskTier:
    """A folder of KV cache files, with a size limit and an hourly write budget."""

    def __init__(self, folder: Path, capacity: int, bytes_per_hour: int, costs: Costs) -> None:
        self._costs = costs
        self._folder = folder
        self._files = CacheFiles(folder)
        self._bytes_per_hour = bytes_per_hour
        self._lock = threading.Lock()
        self._index = PrefixIndex(capacity)
        self._paths: dict[CacheEntry, Path] = {}
        self._queued: list[CacheEntry] = []
        """The entries that wait to be written. They still hold their data, and can be reused."""
        self._recent_writes: deque[tuple[float, int]] = deque()
        """The time and size of each write in the last hour."""
        self._writer = ThreadPoolExecutor(1, "kv-cache-writer")
        self._reader = ThreadPoolExecutor(1, "kv-cache-reader")
        self._readings: WeakValueDictionary[CacheEntry, Reading] = WeakValueDictionary()
        self._has_warned = False
        self._scan()

    def nearest(self, key: CacheKey) -> list[CacheEntry]:
        """The candidates for reuse. Drops the entries whose files were deleted from outside."""
        with self._lock:
            while missing := [each for each in self._index.nearest(key) if not self._exists(each)]:
                self._remove(missing[0])
            return self._index.nearest(key) + self._queued

    def entries(self) -> list[CacheEntry]:
        with self._lock:
            return list(dict.fromkeys([*self._index, *self._queued]))

    def used_by(self, conversation: str) -> list[CacheEntry]:
        with self._lock:
            queued = [each for each in self._queued if conversation in each.conversations]
            return list(dict.fromkeys([*self._index.used_by(conversation), *queued]))

    def start_reading(self, entry: CacheEntry) -> Reading:
        if not (reading := self._readings.get(entry)):
            reading = self._readings[entry] = self._reader.submit(self._read, entry)
        return reading

    def is_read(self, entry: CacheEntry) -> bool:
        reading = self._readings.get(entry)
        return bool(reading and reading.done())

    def read(self, entry: CacheEntry) -> Snapshot | None:
        """The entry's data. If its file is damaged, drops the entry and returns None."""
        reading = self._readings.get(entry)
        return (reading and reading.result()) or self._read(entry)

    def record_use(self, entry: CacheEntry) -> None:
        with self._lock, suppress(OSError):
            if entry in self._index:
                os.utime(self._paths[entry], (entry.last_used, entry.last_used))

    def discard(self, entry: CacheEntry) -> None:
        with self._lock:
            self._remove(entry)

    def set_conversations(self, entry: CacheEntry, conversations: Revisions) -> None:
        """Rename the file to match. The caller discards an entry that nobody holds."""
        with self._lock, suppress(OSError):
            if entry not in self._index:
                entry.conversations = conversations
                return
            self._index.set_conversations(entry, conversations)
            if may_be_on_disk(conversations):
                old, new = self._paths[entry], self._files.path_for(entry)
                if new != old:
                    self._paths[entry] = old.replace(new)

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
        self._reader.shutdown(cancel_futures=True)
        self._writer.shutdown()

    def _read(self, entry: CacheEntry) -> Snapshot | None:
        with self._lock:
            data = entry.data
            path = self._paths.get(entry)
        if data is None and path:
            with suppress(*file_format.READ_ERRORS), self._costs.timing("read", entry.size):
                data = file_format.read_data(path, entry.key, entry.size)
        if data is None:
            with self._lock:
                if self._paths.get(entry) == path:  # Otherwise the file was only renamed.
                    self._remove(entry)
        return data

    def _write(self, entry: CacheEntry) -> None:
        partial = self._files.path_to_write()
        is_stored = entry.held.wait_until_stored(entry.last_used)
        with disk_space.writing:
            try:
                if is_stored and self._write_partial(partial, entry):
                    self._publish(partial, entry)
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

    def _write_partial(self, partial: Path, entry: CacheEntry) -> bool:
        """Make room and write. Returns False if the entry is no longer wanted."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._make_room(entry, disk_space.shortfall(self._folder, entry.size)):
            return False
        try:
            _write_file(partial, entry)
        except OSError as error:  # A quota, or another program, can refuse space that was free.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            if not self._make_room(entry, entry.size):
                return False
            _write_file(partial, entry)
        return True

    def _publish(self, partial: Path, entry: CacheEntry) -> None:
        with self._lock:
            # It may have been erased meanwhile.
            if entry in self._queued and may_be_on_disk(entry.conversations):
                path = partial.replace(self._files.path_for(entry))
                for old in self._index.superseded_by(entry):
                    self._remove(old, keep_file=path)
                self._index.add(entry)
                self._paths[entry] = path

    def _make_room(self, entry: CacheEntry, min_bytes: int) -> bool:
        """Evict until the entry fits, and at least `min_bytes`. Superseded files go first."""
        with self._lock:
            if entry not in self._queued:
                return False
            if min_bytes:  # Evicting a file that is already gone would free nothing.
                for missing in [each for each in self._index if not self._exists(each)]:
                    self._remove(missing)
            victims = self._index.victims_for(entry, min_bytes)
            if victims is None and min_bytes:
                raise OSError(errno.ENOSPC, "No space left beyond the reserve")
            for victim in victims or ():
                self._remove(victim)
            return victims is not None

    def _remove(self, entry: CacheEntry, keep_file: Path | None = None) -> None:
        if entry in self._queued:
            self._queued.remove(entry)
        if entry in self._index:
            self._index.remove(entry)
            if (path := self._paths.pop(entry)) != keep_file:
                delete_file(path)

    def _exists(self, entry: CacheEntry) -> bool:
        return os.access(self._paths[entry], os.R_OK)

    def _scan(self) -> None:
        """Index the files of earlier runs. Delete damaged ones, and any beyond the capacity."""
        self._files.delete_unfinished()
        for path, (conversation, revision) in self._files.finished().items():
            try:
                entry = _read_entry(path, {conversation: revision})
            except file_format.READ_ERRORS:
                delete_file(path)
            else:
                self._index.add(entry)
                self._paths[entry] = path
        for entry in self._index:
            if self._index.size > self._index.capacity:
                self._remove(entry)


def _disk_entry(entry: CacheEntry) -> CacheEntry:
    """The disk tier's own copy of an entry, with the size of its file."""
    assert entry.data is not None
    return replace(entry, size=file_format.file_size(entry.key, entry.data))


def _write_file(path: Path, entry: CacheEntry) -> None:
    assert entry.data is not None
    file_format.write(path, entry.key, entry.data)
    os.utime(path, (entry.last_used, entry.last_used))


def _read_entry(path: Path, conversations: Revisions) -> CacheEntry:
    stat = path.stat()
    if not path.is_file():  # Opening a pipe would block.
        raise ValueError("not a KV cache file")
    last_used = min(stat.st_mtime, time.time())
    key, checkpoints = file_format.read_key(path)
    return CacheEntry(key, stat.st_size, conversations, last_used, checkpoints=checkpoints)
