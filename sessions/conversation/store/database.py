"""Opening the SQLite file, with its connection pool and transactions."""

import errno
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout
from sqlite_utils import Database

from sessions.conversation.store.migrations import migrations
from sessions.errors import Busy, DiskFull, RetryableStartError, StartError

FILE_NAME = "sessions.db"
_MAX_READERS = 8
# SQLite reports an exhausted quota or a file size limit as a failed write.
_DISK_FULL_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)
_LOCK_SECONDS = 2  # A server that was just killed may still hold the folder's lock.


class DatabaseFile:
    """The database file with a small connection pool, shared by hundreds of request threads."""

    def __init__(self, folder: Path, *, serving: bool = True) -> None:
        """Create or open the database, and migrate it.

        With `serving`, the folder stays locked until `close`. Without, it is locked only during a
        migration, so that a command can run beside a server.
        """
        self.path = folder / FILE_NAME
        self._folder_lock: BaseFileLock | None = None
        self._idle: list[Database] = []
        self._readers = threading.Semaphore(_MAX_READERS)
        # Writers queue here, because SQLite's busy handler polls and is not fair.
        self._writer = threading.Lock()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if serving:
                self._folder_lock = _lock_folder(folder)
            if not self.path.exists():
                self.path.touch(mode=0o600)
            if not (os.access(self.path, os.W_OK) and os.access(folder, os.W_OK)):
                raise PermissionError(0, "it is not writable")
            with self._connection() as db:
                self._migrate(db)
        except (OSError, sqlite3.Error) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            kind = RetryableStartError if _is_temporary(error) else StartError
            raise kind(
                f"Cannot keep conversations in {self.path}: {reason}. "
                "Fix that, or give another folder with --data-dir."
            ) from None

    @contextmanager
    def reading(self) -> Iterator[Database]:
        """A read transaction, which sees one consistent snapshot."""
        with self._readers, self._transaction("BEGIN") as db:
            yield db

    @contextmanager
    def writing(self) -> Iterator[Database]:
        """A write transaction, durable once the block ends. Never hold it while generating."""
        with self._writer, self._transaction("BEGIN IMMEDIATE") as db:
            yield db

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        if self._folder_lock:
            self._folder_lock.release()

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Database]:
        try:
            with self._connection() as db, db.conn:
                db.execute(begin)
                yield db
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode in _DISK_FULL_CODES:
                raise DiskFull("The disk is full, so nothing was stored. Free some room.") from None
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise Busy("Another program has locked the database. Try again.") from None
            raise

    @contextmanager
    def _connection(self) -> Iterator[Database]:
        try:
            db = self._idle.pop()
        except IndexError:
            connection = sqlite3.connect(self.path, timeout=10, check_same_thread=False)
            db = Database(connection, execute_plugins=False)
            db.execute("PRAGMA foreign_keys = ON")
            db.execute("PRAGMA synchronous = FULL")  # NORMAL can lose commits in a power cut.
            db.execute("PRAGMA fullfsync = ON")  # On macOS, fsync alone does not reach the disk.
        try:
            yield db
        finally:
            self._idle.append(db)

    def _migrate(self, db: Database) -> None:
        known = {step.name for step in migrations.pending(Database(memory=True))}
        if any(step.name not in known for step in migrations.applied(db)):
            raise StartError(f"{self.path} is from a newer release. Upgrade chat-sessions.")
        with ExitStack() as held:
            if self._folder_lock is None and migrations.pending(db):
                held.callback(_lock_folder(self.path.parent).release)
            db.enable_wal()
            migrations.apply(db)


def _is_temporary(error: OSError | sqlite3.Error) -> bool:
    """Whether a later start may succeed: the disk is full, or the database is locked."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    codes = (*_DISK_FULL_CODES, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR_SHMOPEN)
    return getattr(error, "sqlite_errorcode", None) in codes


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


def require_database(folder: Path) -> Path:
    """The path of the database in `folder`, which must exist."""
    # Path.exists raises for a folder that this user may not read.
    if not os.path.exists(folder / FILE_NAME):  # noqa: PTH110
        raise StartError(f"{folder} holds no conversations. Give the service's --data-dir.")
    return folder / FILE_NAME
