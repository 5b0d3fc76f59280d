"""The SQLite file: opening it, its connections and its transactions."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlite_utils import Database

from sessions.conversation.migrations import migrations
from sessions.errors import Busy, DiskFull, StartError

FILE_NAME = "sessions.db"
_MOST_READERS = 8


class DatabaseFile:
    """Lends out a few connections: one for each of the server's threads would be hundreds."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._idle: list[Database] = []
        self._readers = threading.Semaphore(_MOST_READERS)
        self._writer = threading.Lock()  # SQLite's own wait for a writer sleeps and is not fair.
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self.path.exists():
                self.path.touch(mode=0o600)
            if not (os.access(self.path, os.W_OK) and os.access(folder, os.W_OK)):
                raise PermissionError(0, "it is not writable")
            with self._connection() as db:
                self._migrate(db)
        except (OSError, sqlite3.Error) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise StartError(
                f"Cannot keep conversations in {self.path}: {reason}. "
                "Mend that, or give another folder with --data-dir."
            ) from None

    @contextmanager
    def reading(self) -> Iterator[Database]:
        """One consistent view."""
        with self._readers, self._transaction("BEGIN") as db:
            yield db

    @contextmanager
    def writing(self) -> Iterator[Database]:
        """All or nothing, and on the disk when it ends. Never held across generation."""
        with self._writer, self._transaction("BEGIN IMMEDIATE") as db:
            yield db

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Database]:
        try:
            with self._connection() as db, db.conn:
                db.execute(begin)
                yield db
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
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
        db.enable_wal()
        migrations.apply(db)
