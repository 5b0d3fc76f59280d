"""Attention state on the disk. Whatever goes wrong here costs time and nothing else.

A file is a header, the label and the state, and is named after its label and a conversation that
used it. The engine's thread looks up and reads; another thread writes.
"""

import logging
import math
import os
import struct
import threading
import time
import zlib
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from sessions.engine.kv_cache.prefix_index import CacheEntry, PrefixIndex
from sessions.hashing import digest

log = logging.getLogger(__name__)

_MAGIC = b"sessions-state-1"
_HEADER = struct.Struct("<16sQQI")  # The magic, the bytes of the label and the state, their CRC.
_HOUR = 3600
_MOST_QUEUED_BYTES = 256 * 2**20


class DiskTier:
    def __init__(self, folder: Path, cap: int, bytes_per_hour: int) -> None:
        self._folder, self._bytes_per_hour = folder, bytes_per_hour
        self._lock = threading.Lock()
        self._index = PrefixIndex(cap)
        self._paths: dict[CacheEntry, Path] = {}
        self._queued: list[CacheEntry] = []
        """Still holding their state, and found like the rest."""
        self._recent_writes: deque[tuple[float, int]] = deque()
        self._writer = ThreadPoolExecutor(1, "state-writer")
        self._has_warned = False
        self._scan()

    def nearest(self, label: str) -> list[CacheEntry]:
        with self._lock:
            while gone := [e for e in self._index.nearest(label) if not self._exists(e)]:
                self._remove(gone[0])
            return self._index.nearest(label) + self._queued

    def read(self, entry: CacheEntry) -> memoryview | None:
        """None if the file is not what it was, which is then dropped."""
        with self._lock:
            state, path = entry.state, self._paths.get(entry)
        if state is None and path:
            with suppress(OSError, ValueError, struct.error), path.open("rb", buffering=0) as file:
                state = _read_state(file.fileno(), entry)
        if state is None:
            self.discard(entry)
        return state

    def record_use(self, entry: CacheEntry) -> None:
        with self._lock, suppress(OSError):
            if entry in self._index:
                os.utime(self._paths[entry], (entry.used, entry.used))

    def discard(self, entry: CacheEntry) -> None:
        with self._lock:
            self._remove(entry)

    def forget(self, user: str) -> None:
        with self._lock:
            for entry in [*self._index, *self._queued]:
                if user in entry.users:
                    entry.users.remove(user)
                    if not entry.users:
                        self._remove(entry)
                    elif entry in self._paths:
                        with suppress(OSError):
                            self._paths[entry] = self._paths[entry].replace(self._path_for(entry))

    def seconds_until_writable(self, entry: CacheEntry) -> float:
        """0 for now, and infinity for never. Read-ahead gets only half of the allowance."""
        allowance, now = self._bytes_per_hour / (2 if entry.prefetched else 1), time.monotonic()
        entry = _as_file(entry)
        with self._lock:
            if entry.size > allowance or self._index.victims_for(entry) is None:
                return math.inf
        while self._recent_writes and self._recent_writes[0][0] <= now - _HOUR:
            self._recent_writes.popleft()
        excess = entry.size + sum(written for _, written in self._recent_writes) - allowance
        for when, written in self._recent_writes:
            if 0 < excess <= written:
                return when + _HOUR - now
            excess -= written
        with self._lock:
            return 1 if sum(each.size for each in self._queued) > _MOST_QUEUED_BYTES else 0

    def write(self, saved: CacheEntry) -> None:
        """Returns at once."""
        entry = _as_file(saved)
        self._recent_writes.append((time.monotonic(), entry.size))
        with self._lock:
            self._queued.append(entry)
        self._writer.submit(self._write, entry)

    def wait(self) -> None:
        self._writer.submit(int).result()

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, entry: CacheEntry) -> None:
        partial = self._folder / f"{os.getpid()}.partial"
        try:
            if not self._make_room(entry):
                return
            _write_file(partial, entry)
            with self._lock:
                if entry in self._queued:  # Or its conversation was deleted meanwhile.
                    path = partial.replace(self._path_for(entry))
                    for old in self._index.outdated_by(entry):
                        self._remove(old, spare=path)
                    self._index.add(entry)
                    self._paths[entry] = path
        except OSError as error:
            if not self._has_warned:
                log.warning("Cannot save attention state in %s: %s.", self._folder, error.strerror)
            self._has_warned = True
        finally:
            with suppress(OSError):
                partial.unlink()
            with self._lock, suppress(ValueError):
                entry.state = None
                self._queued.remove(entry)

    def _make_room(self, entry: CacheEntry) -> bool:
        """What it replaces stays until it is written, unless that room is needed."""
        with self._lock:
            if entry not in self._queued:
                return False
            victims = self._index.victims_for(entry)
            for victim in victims or ():
                self._remove(victim)
            return victims is not None

    def _remove(self, entry: CacheEntry, spare: Path | None = None) -> None:
        if entry in self._queued:
            self._queued.remove(entry)
        if entry in self._index:
            self._index.remove(entry)
            if (path := self._paths.pop(entry)) != spare:
                with suppress(OSError):
                    path.unlink()

    def _exists(self, entry: CacheEntry) -> bool:
        return os.access(self._paths[entry], os.R_OK)

    def _path_for(self, entry: CacheEntry) -> Path:
        return self._folder / f"{digest(entry.label)}-{max(entry.users)}.state"

    def _scan(self) -> None:
        for path in [*self._folder.glob("*.state"), *self._folder.glob("*.partial")]:
            try:
                entry = _read_entry(path)
            except (OSError, ValueError, struct.error):
                with suppress(OSError):
                    path.unlink()
            else:
                self._index.add(entry)
                self._paths[entry] = path
        for entry in self._index:
            if self._index.size > self._index.cap:
                self._remove(entry)


def _encode(label: str) -> bytes:
    return label.encode("utf-32-le", "surrogatepass")


def _as_file(saved: CacheEntry) -> CacheEntry:
    size = _HEADER.size + len(_encode(saved.label)) + saved.size
    return replace(saved, size=size, users=set(saved.users))


def _write_file(path: Path, entry: CacheEntry) -> None:
    """With no fsync: the checksum shows what a power cut has left incomplete."""
    label, state = _encode(entry.label), entry.state
    assert state is not None
    header = _HEADER.pack(_MAGIC, len(label), state.nbytes, zlib.crc32(state, zlib.crc32(label)))
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
    with path.open("wb") as file:
        file.writelines([header, label, state])
    os.utime(path, (entry.used, entry.used))


def _read_entry(path: Path) -> CacheEntry:
    stat = path.stat()
    if path.suffix != ".state" or not path.is_file():
        raise ValueError("not a whole file")
    with path.open("rb") as file:
        magic, label_bytes, state_bytes, _ = _HEADER.unpack(file.read(_HEADER.size))
        if magic != _MAGIC or stat.st_size != _HEADER.size + label_bytes + state_bytes:
            raise ValueError("not a state file")
        label = file.read(label_bytes).decode("utf-32-le", "surrogatepass")
    return CacheEntry(
        label, stat.st_size, {path.stem.partition("-")[2]}, min(stat.st_mtime, time.time())
    )


def _read_state(descriptor: int, entry: CacheEntry) -> memoryview:
    label = _encode(entry.label)
    start = _HEADER.size + len(label)
    *_, checksum = _HEADER.unpack(os.pread(descriptor, _HEADER.size, 0))
    state, done = np.empty(entry.size - start, np.uint8).data, 0
    while done < state.nbytes and (count := os.preadv(descriptor, [state[done:]], start + done)):
        done += count
    if done < state.nbytes or zlib.crc32(state, zlib.crc32(label)) != checksum:
        raise ValueError("the file has changed")
    return state
