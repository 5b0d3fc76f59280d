"""Telling apart the failures of SQLite and of the file system, and checking a database."""

import errno
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryFile

from sessions.errors import StartError

ADVICE = "Stop the service, keep a copy of its data folder, and restore the last backup."

_FAILED_WRITES = (sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)
_PROBE_BYTES = 2**16
_MIN_PAGE_BYTES = 512
# Only these columns can hold a NUL character. The others hold JSON, timestamps or digests.
_FREE_TEXT_COLUMNS = ("uuid", "content", "name", "reasoning", "tool_call_id", "template")


class UnreadableRow(sqlite3.DatabaseError):
    """SQLite has returned a value that the service cannot have stored."""


def _code(error: Exception) -> int:
    """SQLite's extended result code, whose low byte is the primary code. 0 if there is none."""
    return getattr(error, "sqlite_errorcode", 0)


def is_disk_full(error: Exception, database: Path) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if _code(error) not in _FAILED_WRITES:
        return _code(error) == sqlite3.SQLITE_FULL
    # A quota, a file size limit and a failing disk get the same code. A write of our own tells.
    try:
        files = database.parent.glob(f"{database.name}*")
        largest = max((each.stat().st_size for each in files), default=0)
        with TemporaryFile(dir=database.parent) as probe:
            probe.seek(largest)
            probe.write(bytes(_PROBE_BYTES))
    except OSError as cause:
        return is_disk_full(cause, database)
    return False


def is_io_error(error: Exception) -> bool:
    return _code(error) & 0xFF == sqlite3.SQLITE_IOERR


def is_locked(error: Exception) -> bool:
    return _code(error) & 0xFF == sqlite3.SQLITE_BUSY


def is_temporary(error: Exception, database: Path) -> bool:
    """Whether a later start may succeed: the disk is full, or the database is locked."""
    is_busy = is_locked(error) or _code(error) == sqlite3.SQLITE_IOERR_SHMOPEN
    return is_busy or is_disk_full(error, database)


def damage_in(error: Exception) -> str | None:
    """The damage that `error` shows, in words that quote nothing stored. None for other errors."""
    is_corrupt = _code(error) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
    if is_corrupt or isinstance(error, UnreadableRow):
        return str(error)
    if isinstance(error, sqlite3.OperationalError) and str(error).startswith("Could not decode"):
        return "it holds text that is not UTF-8"
    return None


def require_database(path: Path) -> Path:
    """Return `path`, or raise if the file is missing or empty. SQLite would start it anew."""
    # Path.exists raises for a folder that this user may not read.
    if not os.path.exists(path):  # noqa: PTH110
        raise StartError(f"{path.parent} holds no conversations. Give the service's --data-dir.")
    if (size := path.stat().st_size) < _MIN_PAGE_BYTES:
        raise StartError(
            f"{path} has {size} bytes, so the conversations in it are lost. Restore the last "
            "backup, or delete the file to start without conversations."
        )
    return path


def find_damage(connection: sqlite3.Connection) -> str | None:
    """Read the whole database, and return its first fault, if it has one."""
    try:
        [(report,)] = connection.execute("PRAGMA integrity_check(1)").fetchall()
        if report != "ok":
            return str(report).splitlines()[-1]
        if connection.execute("PRAGMA foreign_key_check").fetchone():
            return "it has messages without a conversation"
        for table in ("conversations", "messages"):
            if _has_zeroed_text(connection, table):
                return f"part of a row in {table} has been overwritten with zeros"
    except sqlite3.DatabaseError as error:
        if damage := damage_in(error):
            return damage
        raise
    return None


def _has_zeroed_text(connection: sqlite3.Connection, table: str) -> bool:
    """Look for a zeroed page at the end of a long row, which `integrity_check` misses.

    Reading every row also makes sqlite3 raise for text that is not UTF-8.
    """
    found = connection.execute(f"SELECT * FROM {table}")
    checked = [
        n for n, (name, *_) in enumerate(found.description) if name not in _FREE_TEXT_COLUMNS
    ]
    return any(isinstance(row[n], str) and "\0" in row[n] for row in found for n in checked)


def find_damage_at(path: Path) -> str | None:
    """`find_damage` for a file, which is opened read-only."""
    uri = f"{require_database(path).resolve().as_uri()}?mode=ro"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            return find_damage(connection)
    except sqlite3.Error as error:
        raise StartError(f"Cannot check {path}: {error}.") from None
