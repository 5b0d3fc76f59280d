"""The checks of a stopped server's files against the bots' models."""

import json
import sqlite3
from collections import defaultdict
from contextlib import closing, suppress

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
    _check_absent(server, removed, "removed")
    return len(removed)


def check_unstored(server, bots):
    """No file holds a word that was not to be stored. This holds right after a kill too."""
    unstored = set().union(*(bot.model.unstored for bot in bots))
    _check_absent(server, unstored, "unstored")
    return len(unstored)


def _check_absent(server, words, kind):
    leaks = []
    for path in [*server.data.rglob("*"), *server.cache.glob("state/*/*")]:
        with suppress(FileNotFoundError):  # A worker outlives its arbiter for a moment.
            if found := found_in(path, words):
                leaks.append(f"{path}: {len(found)}, such as {min(found)}")
    assert not leaks, f"{kind} words are in\n" + "\n".join(leaks)
