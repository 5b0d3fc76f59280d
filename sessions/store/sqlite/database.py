"""Opening the SQLite file, with its connection pool and transactions."""

import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

from filelock import BaseFileLock, FileLock, Timeout
from sqlite_utils import Database

from sessions.errors import (
    Busy,
    DatabaseDamaged,
    DiskFailed,
    DiskFull,
    RetryableStartError,
    SessionsError,
    StartError,
)
from sessions.plumbing.fair_lock import FairLock
from sessions.plumbing.files import UNFINISHED, replacing
from sessions.store.sqlite import faults
from sessions.store.sqlite.migrations import is_from_newer_release, migrate, migrations
from sessions.store.sqlite.wal import WriteAheadLog

log = logging.getLogger(__name__)

T = TypeVar("T")
P = ParamSpec("P")

FILE_NAME = "sessions.db"
_WAIT_SECONDS: float = 10  # For a lock, all its queues included.
_SHORT_WAIT_SECONDS = 0.2
_POLL_SECONDS = 0.002
_PAUSE_SECONDS = 0.01  # After a batch: long enough for a writer that polls to get the lock.
_READER_SECONDS = 0.1  # How long a checkpoint may hold up writers while it waits for readers.
_MAX_READERS = 8
_MAX_WAITING_SCANS = 32  # For each owner. Each holds a request thread.
_MAX_LOG_BYTES = 4 * 2**20
_LOCK_SECONDS = 2  # A server that was just killed may still hold the folder's lock.
_LOCKED = "Another program has locked the database. Try again."
_NO_OWNER = ""  # Shares the locks as if it were an API key.


class RoomWasMade(DiskFull):
    """The disk was full, and files have been deleted since. The transaction may succeed now."""


def repeated_with_room(write: Callable[P, T]) -> Callable[P, T]:
    """Repeat a write that finds the disk full, for as long as room is made."""

    @wraps(write)
    def repeating(*args: P.args, **kwargs: P.kwargs) -> T:
        while True:
            with suppress(RoomWasMade):
                return write(*args, **kwargs)

    return repeating


class DatabaseFile:
    """The database file with a small connection pool, shared by hundreds of request threads."""

    def __init__(
        self, folder: Path, *, serving: bool = True, make_room: Callable[[], bool] = lambda: False
    ) -> None:
        """Create or open the database, and migrate it.

        With `serving`, the folder stays locked until `close`. Without, it is locked only during a
        migration, so that a command can run beside a server. `make_room` is called whenever the
        disk is full, and returns whether it has freed some space.
        """
        self._make_room = make_room
        self.path = folder / FILE_NAME
        self.damage: str | None = None
        """Once a transaction has met corruption: what to tell the operator."""
        self._folder_lock: BaseFileLock | None = None
        self._log: WriteAheadLog | None = None
        self._idle: list[Database] = []
        self._readers = threading.Semaphore(_MAX_READERS)
        # Writers queue here, because polling for SQLite's lock is not fair.
        self._writer = FairLock(_LOCKED)
        self._batch_writer = FairLock(_LOCKED)
        self._scanner = FairLock(
            "Too many searches are waiting. Try again shortly.", _MAX_WAITING_SCANS
        )
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if serving:
                self._folder_lock = _lock_folder(folder)
            self._open_with_room()
        except (OSError, sqlite3.Error) as error:
            if damage := faults.damage_in(error):
                raise StartError(f"{self.path} is damaged: {damage}. {faults.ADVICE}") from None
            reason = error.strerror if isinstance(error, OSError) else error
            kind = RetryableStartError if faults.is_temporary(error, self.path) else StartError
            raise kind(
                f"Cannot keep conversations in {self.path}: {reason}. "
                "Fix that, or give another folder with --data-dir."
            ) from None

    @contextmanager
    def reading(self) -> Iterator[Database]:
        """A short read transaction, which sees one consistent snapshot."""
        with self._readers, self._transaction() as db:
            db.execute("BEGIN")
            yield db

    @contextmanager
    def scanning(self, owner: str) -> Iterator[Database]:
        """A read transaction that may take seconds. One runs at a time, and owners alternate."""
        with self._scanner.held(owner, time.monotonic() + _WAIT_SECONDS), self._transaction() as db:
            db.execute("BEGIN")
            yield db

    def writing(self, owner: str = _NO_OWNER) -> AbstractContextManager[Database]:
        """A write transaction, durable once the block ends. Never hold it while generating."""
        return self._writing_by(owner, time.monotonic() + _WAIT_SECONDS)

    def writing_if_free(self, owner: str) -> AbstractContextManager[Database]:
        """A write that is only worth a short wait, such as that of a cache."""
        return self._writing_by(owner, time.monotonic() + _SHORT_WAIT_SECONDS)

    @contextmanager
    def writing_batch(self) -> Iterator[Database]:
        """One of the many transactions of a large change. Other writers go first after it."""
        deadline = time.monotonic() + _WAIT_SECONDS
        with self._batch_writer.held(_NO_OWNER, deadline):
            with self._writing_by(_NO_OWNER, deadline) as db:
                yield db
            time.sleep(_PAUSE_SECONDS)

    def survey(self, should_stop: Callable[[], bool]) -> bool:
        """See `WriteAheadLog.survey`. The next `empty_log` scrubs what it finds."""
        return not self._log or self._log.survey(should_stop)

    def empty_log(self) -> bool:
        """Empty the write-ahead log. Returns False if a long transaction or a fault prevents it."""
        if not (self._log and self._log.has_work):
            return True
        with (
            suppress(Busy),
            self._scanner.held(_NO_OWNER, time.monotonic() + _WAIT_SECONDS),
            # Searches wait meanwhile, so do not queue for long behind another program's lock.
            self._writer.held(_NO_OWNER, time.monotonic() + 1),
        ):
            return self._try_to_empty_log(_READER_SECONDS)
        return False

    def close(self) -> None:
        self.empty_log()
        with suppress(Busy), self._writer.held(_NO_OWNER, time.monotonic() + _WAIT_SECONDS):
            while self._idle:
                self._idle.pop().close()
            if self._log:
                self._log.close()
                self._log = None
        if self._folder_lock:
            self._folder_lock.release()

    @contextmanager
    def _writing_by(self, owner: str, deadline: float) -> Iterator[Database]:
        with self._writer.held(owner, deadline):
            with self._transaction() as db:
                if not _take_write_lock(db, deadline):
                    raise Busy(_LOCKED)
                yield db
            if self._log and self._log.size > _MAX_LOG_BYTES:
                self._try_to_empty_log(0)

    def _try_to_empty_log(self, seconds: float) -> bool:
        """The caller holds `_writer`. This never raises, because its commit has succeeded."""
        deadline = time.monotonic() + seconds
        if self._log:
            with suppress(SessionsError, OSError, sqlite3.Error), self._transaction() as db:
                if _take_write_lock(db, deadline) and self._log.copy_back(deadline):
                    with self._transaction() as reader:
                        # Another process may write before the truncation. This snapshot then
                        # makes that fail, instead of copying pages back without a scrub.
                        reader.execute("BEGIN")
                        reader.execute("PRAGMA schema_version").fetchall()
                        db.conn.rollback()
                        return self._log.truncate(time.monotonic() + seconds)
        return False

    @contextmanager
    def _transaction(self) -> Iterator[Database]:
        """Commits the transaction that the block begins, and translates SQLite's errors."""
        try:
            with self._connection() as db, db.conn:
                yield db
        except sqlite3.DatabaseError as error:
            if faults.is_disk_full(error, self.path):
                kind = RoomWasMade if self._make_room() else DiskFull
                raise kind("The disk is full, so nothing was stored. Free some room.") from None
            if faults.is_locked(error):
                raise Busy(_LOCKED) from None
            if damage := faults.damage_in(error):
                raise DatabaseDamaged(self._note_damage(damage)) from None
            if faults.is_io_error(error):
                log.error("Cannot use %s: %s.", self.path, error.sqlite_errorname)
                raise DiskFailed(
                    "The disk reported an I/O error, and is not full. Check the system's log."
                ) from None
            raise

    def _note_damage(self, damage: str) -> str:
        if self.damage is None:
            self.damage = f"The database is damaged. {faults.ADVICE}"
            log.error("%s is damaged: %s. %s", self.path, damage, faults.ADVICE)
        return self.damage

    @contextmanager
    def _connection(self) -> Iterator[Database]:
        try:
            db = self._idle.pop()
        except IndexError:
            db = _connect(self.path)
        try:
            yield db
        finally:
            self._idle.append(db)

    def _open_with_room(self) -> None:
        """A migration can need several times the size of the database."""
        while True:
            try:
                return self._open()
            except (OSError, sqlite3.Error) as error:
                if not (faults.is_disk_full(error, self.path) and self._make_room()):
                    raise

    def _open(self) -> None:
        if not self.path.exists():
            with self._alone():
                _create(self.path)
        faults.require_database(self.path)
        if not (os.access(self.path, os.W_OK) and os.access(self.path.parent, os.W_OK)):
            raise PermissionError(0, "it is not writable")
        with self._connection() as db:
            if is_from_newer_release(db):
                raise StartError(f"{self.path} is from a newer release. Upgrade chat-sessions.")
            db.enable_wal()
            if migrations.pending(db):
                with self._alone():
                    migrate(db)
        self._log = WriteAheadLog(self.path, _connect(self.path).conn)
        if self._log.size > _MAX_LOG_BYTES:  # After a migration. Otherwise a turn would wait.
            self.empty_log()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Keep any other server out of the folder."""
        with ExitStack() as held:
            if self._folder_lock is None:
                held.callback(_lock_folder(self.path.parent).release)
            yield


def _connect(path: Path) -> Database:
    connection = sqlite3.connect(path, timeout=_WAIT_SECONDS, check_same_thread=False)
    db = Database(connection, execute_plugins=False)
    db.execute("PRAGMA foreign_keys = ON")
    db.execute("PRAGMA synchronous = FULL")  # NORMAL can lose commits in a power cut.
    db.execute("PRAGMA secure_delete = ON")
    db.execute("PRAGMA wal_autocheckpoint = 0")  # It would skip the scrub in wal.py.
    return db


def _create(path: Path) -> None:
    """Create the file under another name, so that a crash cannot leave it with 0 bytes."""
    if path.exists():
        return
    log_path = Path(f"{path}-wal")
    if log_path.exists() and log_path.stat().st_size:
        raise StartError(
            f"{path} is missing, but {log_path.name} is there. Delete that file, and then "
            "restore the last backup or start without conversations."
        )
    for abandoned in path.parent.glob(f"{FILE_NAME}.*{UNFINISHED}*"):
        abandoned.unlink()
    with replacing(path) as new:
        new.touch(mode=0o600)
        with closing(_connect(new)) as db:
            db.enable_wal()


def _take_write_lock(db: Database, deadline: float) -> bool:
    """Begin a write transaction. SQLite's own waiting polls too rarely to get between batches."""
    db.execute("PRAGMA busy_timeout = 0")
    try:
        while True:
            try:
                db.execute("BEGIN IMMEDIATE")
                return True
            except sqlite3.OperationalError as error:
                if not faults.is_locked(error):
                    raise
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
    finally:
        db.execute(f"PRAGMA busy_timeout = {1000 * _WAIT_SECONDS:.0f}")


def _lock_folder(folder: Path) -> BaseFileLock:
    """Allow one server for each data folder, because conversation locks are held in memory.

    Every release takes `flock` on this same file, so different releases exclude each other too.
    """
    # Not thread-local: the server is built and closed on different threads.
    lock = FileLock(folder / "lock", mode=0o600, thread_local=False)
    try:
        lock.acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        problem = f"Another server uses {folder}. Stop it, or give another --data-dir."
        raise StartError(problem) from None
    return lock
