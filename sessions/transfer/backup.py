"""Backing up the database, and writing a backup or an export to a file safely."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sqlite_utils import Database

from sessions.engine.kv_cache.files import files_of_all_models
from sessions.errors import StartError
from sessions.plumbing.files import replacing
from sessions.store.sqlite import bulk, erasure, faults
from sessions.store.sqlite.database import FILE_NAME, DatabaseFile
from sessions.store.sqlite.migrations import is_from_newer_release, migrations

log = logging.getLogger(__name__)


def back_up(folder: Path, target: Path, *, force: bool) -> int:
    """Write a checked snapshot to `target`, and return its number of conversations.

    With today's format, removed text is then neither in the snapshot nor in the database.
    """
    source = faults.require_database(folder / FILE_NAME)
    with (
        atomic_output(folder, target, force=force) as partial,
        closing(sqlite3.connect(source)) as live,
        closing(sqlite3.connect(partial)) as copy,
    ):
        if damage := _copy(live, copy):
            raise StartError(
                f"{source} is damaged: {damage}. Nothing was written to {target}. {faults.ADVICE}"
            )
        db = Database(copy, execute_plugins=False)
        if not is_from_newer_release(db):
            db.execute("PRAGMA foreign_keys = ON")
            unwanted = f"NOT {bulk.VISIBLE} AND owner != '{bulk.LIBRARY}'"
            db.execute(f"DELETE FROM conversations WHERE {unwanted}")
        if _has_todays_format(db):
            _erase_in(folder)
            # After a restore, no KV cache file may pass for current: it can have later turns.
            db.execute("UPDATE conversations SET revision = hex(randomblob(8))")
        db.vacuum()
        sql = f"SELECT count(*) FROM conversations WHERE {bulk.VISIBLE}"
        return int(copy.execute(sql).fetchone()[0])


def erase_outdated_files(kv_cache_folder: Path, data_folder: Path) -> None:
    """Delete the KV cache files that have removed text, whether or not a service is running."""
    with closing(Database(sqlite3.connect(data_folder / FILE_NAME), execute_plugins=False)) as db:
        if _has_todays_format(db):
            for files in files_of_all_models(kv_cache_folder):
                cached = files.cached_revisions()
                files.erase(cached - bulk.current_revisions(db, cached))


def _has_todays_format(db: Database) -> bool:
    return not (migrations.pending(db) or is_from_newer_release(db))


def _copy(live: sqlite3.Connection, copy: sqlite3.Connection) -> str | None:
    """Copy every page, and return the damage that the copy has, if any."""
    try:
        live.backup(copy)
        # Leave WAL mode, so that reading the backup creates no -wal and -shm files beside it.
        copy.execute("PRAGMA journal_mode = DELETE")
    except sqlite3.DatabaseError as error:
        if damage := faults.damage_in(error):
            return damage
        raise
    return faults.find_damage(copy)


def _erase_in(folder: Path) -> None:
    """A failure here must not cost the backup."""
    try:
        with closing(DatabaseFile(folder, serving=False)) as file:
            if not erasure.erase_now(file):
                log.warning(erasure.DELAYED)
    except StartError as error:
        log.warning("Deleted text may still be in the data folder. %s", error)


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
        with replacing(target) as partial:
            partial.touch(mode=0o600)
            yield partial
    except (OSError, sqlite3.Error) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise StartError(f"Cannot copy the conversations to {target}: {reason}.") from None
