"""Checkpoints of the write-ahead log, which leave no removed text in either file.

`secure_delete` zeroes a deleted row, but not its earlier copies. Some are in the log, which a
checkpoint therefore truncates. Others are in the unallocated region of b-tree pages, left there
when SQLite moved rows between pages. SQLite never reads that region, and only VACUUM clears it, at
a cost that grows with the database. So a checkpoint zeroes it in the pages that the log lists.
After a crash, another program may have used up that list, so each start also looks at every page.

The layouts of pages and frames are in https://www.sqlite.org/fileformat.html.
"""

import os
import sqlite3
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_LOG_HEADER_BYTES = 32
_FRAME_HEADER_BYTES = 24
_FRAMES_PER_READ = 1024
_HEADER_BYTES = {0x02: 12, 0x05: 12, 0x0A: 8, 0x0D: 8}  # By the first byte: interior pages, leaves.
# An overflow page starts with a page number. From this number on, that can look like such a byte.
_AMBIGUOUS_PAGE_COUNT = 0x02 << 24
_AUTO_VACUUM_OFFSET = 52
_POLL_SECONDS = 0.005


class WriteAheadLog:
    """The log of one open database. One thread at a time may use it, and another may `survey`."""

    def __init__(self, database: Path, connection: sqlite3.Connection) -> None:
        """`connection` is used for checkpoints alone."""
        self._path = Path(f"{database.resolve()}-wal")
        self._connection = connection
        self._connection.execute("PRAGMA busy_timeout = 0")
        self._database = database.open("r+b", buffering=0)
        [(self._page_size,)] = connection.execute("PRAGMA page_size").fetchall()
        self._surveyed = 0
        """How many of the file's first pages `survey` has looked at."""
        self._found: set[int] = set()

    def close(self) -> None:
        """Call this last: closing any handle of a file drops all the process's locks on it."""
        self._connection.close()
        self._database.close()

    @property
    def size(self) -> int:
        try:
            return self._path.stat().st_size
        except FileNotFoundError:
            return 0

    @property
    def has_work(self) -> bool:
        return bool(self.size or self._found)

    def survey(self, should_stop: Callable[[], bool]) -> bool:
        """Find the pages that an earlier run left unscrubbed. Returns False if it was stopped."""
        handle = self._database.fileno()
        while page := os.pread(handle, self._page_size, self._surveyed * self._page_size):
            if should_stop():
                return False
            self._surveyed += 1
            if _leftovers(page):
                self._found.add(self._surveyed)
        return True

    def copy_back(self, deadline: float) -> bool:
        """Copy the log into the database and scrub its pages. False if a reader prevents it.

        The caller holds SQLite's write lock. With that, and with the whole log copied, no
        process can write to the database file during the scrub.
        """
        if not self._checkpoint("PASSIVE", deadline):
            return False
        self._scrub()
        return True

    def truncate(self, deadline: float) -> bool:
        """Empty the log's file. The caller has released SQLite's write lock."""
        return self._checkpoint("TRUNCATE", deadline)

    def _checkpoint(self, mode: str, deadline: float) -> bool:
        sql = f"PRAGMA wal_checkpoint({mode})"
        while True:
            [(is_busy, frames, copied)] = self._connection.execute(sql).fetchall()
            if not is_busy and copied == frames:
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)

    def _scrub(self) -> None:
        handle, page_size = self._database.fileno(), self._page_size
        file_size = os.fstat(handle).st_size
        found = self._found.copy()
        # If another program has turned on `auto_vacuum`, such a map looks like an interior page.
        has_pointer_maps = any(os.pread(handle, 4, _AUTO_VACUUM_OFFSET))
        has_written = False
        for number in found | {number for number, page in self._frames() if _leftovers(page)}:
            if not 0 < number <= file_size // page_size < _AMBIGUOUS_PAGE_COUNT:
                continue
            # The frame may be outdated or rolled back, so go by the page in the database.
            offset = (number - 1) * page_size
            page = os.pread(handle, page_size, offset)
            if (region := _leftovers(page)) and not (has_pointer_maps and page[0] <= 0x05):
                os.pwrite(handle, bytes(len(region)), offset + region.start)
                has_written = True
        if has_written:
            os.fsync(handle)
        self._found -= found

    def _frames(self) -> Iterator[tuple[int, bytes]]:
        """The page number and the page of each frame in the log's file."""
        with self._path.open("rb") as log:
            log.seek(_LOG_HEADER_BYTES)
            frame_size = _FRAME_HEADER_BYTES + self._page_size
            while frames := log.read(_FRAMES_PER_READ * frame_size):
                for start in range(0, len(frames) - frame_size + 1, frame_size):
                    number = int.from_bytes(frames[start : start + 4])
                    yield number, frames[start + _FRAME_HEADER_BYTES : start + frame_size]


def _leftovers(page: bytes) -> range | None:
    """The unallocated region of a b-tree page, unless it is all zeros. None for other pages."""
    if not (header_bytes := _HEADER_BYTES.get(page[0])):
        return None
    cell_count, content_start = struct.unpack_from(">HH", page, 3)
    start = header_bytes + 2 * cell_count
    end = content_start or 65536
    if not start < end <= len(page) or page[start:end] == bytes(end - start):
        return None
    cell_offsets = struct.unpack_from(f">{cell_count}H", page, header_bytes)
    is_sound = min(cell_offsets, default=end) >= end
    return range(start, end) if is_sound else None
