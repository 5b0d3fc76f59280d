"""Looking at the database's files from outside, and running the commands that work on them."""

import sqlite3
from contextlib import closing

from click.testing import CliRunner

from sessions.cli import main


def run(folder, *words, input=None):
    return CliRunner().invoke(main, [*map(str, words), "--data-dir", str(folder)], input=input)


def query(path, sql, *values):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(sql, values).fetchall()


def folder_bytes(folder):
    """All the files directly in `folder`, joined."""
    return b"\n".join(path.read_bytes() for path in folder.iterdir() if path.is_file())
