"""The checks of a stopped server's files against the bots' models."""

import json
import sqlite3
from collections import defaultdict
from contextlib import closing

from tests.support.soak.model import Message
from tests.support.soak.words import found_in


def check_database(server, bots):
    """It is sound, and holds each key's acknowledged messages and nothing else."""
    with closing(sqlite3.connect(server.data / "sessions.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert db.execute("PRAGMA foreign_key_check").fetchall() == []
        stored = defaultdict(list)
        for owner, uuid, role, content, calls, id in db.execute(
            "SELECT owner, uuid, role, content, tool_calls, m.id FROM conversations c"
            " LEFT JOIN messages m ON c.id = conversation_id ORDER BY position"
        ):
            stored[owner, uuid].append(Message(role, content, json.loads(calls or "null"), id))
    for bot in bots:
        for uuid in bot.model.conversations:
            bot.model.check(uuid, stored.pop((bot.owner, uuid), None))
    assert not stored, f"no bot has these conversations: {dict(stored)}"


def check_erasure(server, bots):
    """No file holds a word of a removed message. Returns the number of such words."""
    held = set().union(*(bot.model.held_words() for bot in bots))
    removed = set().union(*(bot.model.written for bot in bots)) - held
    assert found_in(server.data / "sessions.db", held), "the search for words does not work"
    paths = [path for folder in (server.data, server.cache) for path in folder.rglob("*")]
    found = {path: found_in(path, removed) for path in paths if path.is_file()}
    leaks = [
        f"{path}: {len(words)}, such as {min(words)}" for path, words in found.items() if words
    ]
    assert not leaks, "removed words are in\n" + "\n".join(leaks)
    return len(removed)
