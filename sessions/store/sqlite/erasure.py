"""Erasing removed text from the database's files, in the background and on demand."""

import logging
import threading
import time
from collections.abc import Callable

from sessions.errors import SessionsError
from sessions.store import idempotency
from sessions.store.sqlite import bulk
from sessions.store.sqlite.database import DatabaseFile

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 5
_RETRY_SECONDS = 1
_WARNING_SECONDS = 60
# The release that stored a response has promised to replay it, so retries get a while to arrive.
_UPGRADE_GRACE_SECONDS = 600
_FINAL_WAIT_SECONDS = 2

DELAYED = (
    "Deleted text may still be in the data folder: the disk is full, or another program keeps "
    "a transaction open. A running service erases it as soon as it can."
)


class Eraser:
    """A background thread that erases what has been removed. `close` does so a last time."""

    def __init__(self, file: DatabaseFile) -> None:
        self._file = file
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="eraser", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        if not erase_now(self._file) and not self._file.damage:
            log.warning(DELAYED)

    def _run(self) -> None:
        erased_at = time.monotonic()
        grace_ends = erased_at + _UPGRADE_GRACE_SECONDS
        is_erased, has_warned = True, False
        while not self._closed.wait(INTERVAL_SECONDS if is_erased else _RETRY_SECONDS):
            now = time.monotonic()
            try:
                is_erased = _erase(self._file, erased_at <= grace_ends < now, self._closed.is_set)
            except Exception:
                log.exception("Erasing deleted text failed, and will be tried again.")
                continue
            if is_erased:
                erased_at = now
                has_warned = False
            elif now > erased_at + _WARNING_SECONDS and not (has_warned or self._file.damage):
                log.warning(DELAYED)
                has_warned = True


def erase_now(file: DatabaseFile) -> bool:
    """Erase all that has been removed so far. Returns whether that succeeded."""
    deadline = time.monotonic() + _FINAL_WAIT_SECONDS
    while not _erase(file, True, lambda: False):
        if file.damage or time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def _erase(file: DatabaseFile, with_format_4: bool, should_stop: Callable[[], bool]) -> bool:
    try:
        if with_format_4:
            _erase_outdated_results(file)
        while bulk.purge(file) or _drop_expired_results(file):
            if should_stop():
                return False
    except SessionsError:
        file.empty_log()
        return False
    return file.empty_log()


def _erase_outdated_results(file: DatabaseFile) -> None:
    with file.reading() as db:
        outdated = idempotency.outdated_in_format_4(db)
    if outdated:
        with file.writing() as db:
            idempotency.erase_rows(db, outdated)


def _drop_expired_results(file: DatabaseFile) -> bool:
    with file.reading() as db:
        if not idempotency.has_expired(db):
            return False
    with file.writing_batch() as db:
        idempotency.drop_expired(db)
    return True
