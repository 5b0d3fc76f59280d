"""Backing up the database, and writing a backup or an export to a file safely."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sessions.conversation.store.database import FILE_NAME, require_database
from sessions.errors import StartError


def back_up(folder: Path, target: Path, *, force: bool) -> int:
    """Write a consistent snapshot to `target`, and return its number of conversations."""
    source = require_database(folder)
    with (
        atomic_output(folder, target, force=force) as partial,
        closing(sqlite3.connect(source)) as live,
        closing(sqlite3.connect(partial)) as copy,
    ):
        live.backup(copy)
        # Leave WAL mode, so that reading the backup creates no -wal and -shm files beside it.
        copy.execute("PRAGMA journal_mode = DELETE")
        return int(copy.execute("SELECT count(*) FROM conversations").fetchone()[0])


@contextmanager
def atomic_output(folder: Path, target: Path, *, force: bool) -> Iterator[Path]:
    """Yield a private temporary file, which is renamed to `target` if the block succeeds.

    `folder` is the data folder, whose database files are never overwritten.
    """
    try:
        if target.resolve().is_relative_to(folder.resolve()) and target.name.startswith(FILE_NAME):
            raise StartError(f"{target} belongs to the database itself. Choose another name.")
        if target.exists() and not target.is_file():
            raise StartError(f"{target} is not a plain file. Choose another name.")
        if target.exists() and not force:
            raise StartError(f"{target} exists. Add --force to replace it.")
        partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
        partial.touch(mode=0o600)
        try:
            yield partial
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, sqlite3.Error) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise StartError(f"Cannot copy the conversations to {target}: {reason}.") from None
