"""Looking at the database's files from outside, and running the commands that work on them."""

import sqlite3
from contextlib import closing

from click.testing import CliRunner

from sessions.cli import main
from sessions.records import Conversation, ConversationId, Format, Message
from sessions.store.store import Store


class HandyStore(Store):
    """The store, with short forms of what the tests do most."""

    def fill(self, uuid, lines, owner="default"):
        conversation = Conversation(uuid=uuid, format=Format("model"), settings={})
        messages = [Message("user", line) if isinstance(line, str) else line for line in lines]
        name = ConversationId(uuid, owner)
        self.put(name, lambda _: conversation, messages, resume=False, idempotency_key=None)
        return name

    def messages(self, name):
        with self.history(name) as history:
            return history.page(None, -1)

    def uuids(self):
        return sorted(each.conversation.uuid for each in self.recent("default", 10_000))


def run(folder, *words, input=None):
    return CliRunner().invoke(main, [*map(str, words), "--data-dir", str(folder)], input=input)


def query(path, sql, *values):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(sql, values).fetchall()


def folder_bytes(folder):
    """All the files directly in `folder`, joined."""
    return b"\n".join(path.read_bytes() for path in folder.iterdir() if path.is_file())
