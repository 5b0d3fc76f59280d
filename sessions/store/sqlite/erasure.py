"""Erasing removed text from the database's files, in the background and on demand."""

import logging
import math
import time
from collections.abc import Callable

from sessions.errors import SessionsError
from sessions.plumbing.periodic import Periodic
from sessions.store import idempotency
from sessions.store.sqlite import bulk
from sessions.store.sqlite.database import DatabaseFile

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 5
_RETRY_SECONDS = 1
_WARNING_SECONDS = 60
_FINAL_WAIT_SECONDS = 2

DELAYED = (
    "Deleted text may still be in the data folder: the disk is full, or another program keeps "
    "a transaction open. A running service erases it as soon as it can."
)


class Eraser(Periodic):
    """Erases what has been removed. `close` does so a last time."""

    def __init__(self, file: DatabaseFile) -> None:
        self._file = file
        self._is_erased = True
        self._warn_at = time.monotonic() + _WARNING_SECONDS
        super().__init__("Erasing deleted text", INTERVAL_SECONDS)

    def pause(self) -> float:
        return INTERVAL_SECONDS if self._is_erased else _RETRY_SECONDS

    def work(self) -> None:
        began = time.monotonic()
        self._is_erased = _erase(self._file, self.closed.is_set)
        if self._is_erased:
            self._warn_at = began + _WARNING_SECONDS
        elif began > self._warn_at and not self._file.damage:
            log.warning(DELAYED)
            self._warn_at = math.inf

    def close(self) -> None:
        super().close()
        if not erase_now(self._file) and not self._file.damage:
            log.warning(DELAYED)


def erase_now(file: DatabaseFile) -> bool:
    """Erase all that has been removed so far. Returns whether that succeeded."""
    deadline = time.monotonic() + _FINAL_WAIT_SECONDS
    while not _erase(file, lambda: False):
        if file.damage or time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def _erase(file: DatabaseFile, should_stop: Callable[[], bool]) -> bool:
    try:
        while bulk.purge(file) or _drop_expired_results(file):
            if should_stop():
                return False
    except SessionsError:
        file.empty_log()
        return False
    return file.empty_log() and file.survey(should_stop) and file.empty_log()


def _drop_expired_results(file: DatabaseFile) -> bool:
    with file.reading() as db:
        if not idempotency.has_expired(db):
            return False
    with file.writing_batch() as db:
        idempotency.drop_expired(db)
    return True
