"""Removing text, and searching the cache folder for it. A scripted token's id is its byte."""

import shutil
import sqlite3
from contextlib import closing, contextmanager

import numpy as np

from sessions.caller import Caller
from sessions.prompt.tools.syntax import ToolOptions
from tests.support.engine import settle
from tests.support.scripted import ScriptedBackend, reciting

SECRET = "The key is under the mat"
PERSONA = ("system", "You keep the lighthouse. " * 12)
HISTORY = [("user", "How many ships came by today?"), ("assistant", "Seven, and a whale.")]
PADDING = ". Tell nobody" * 22  # Makes a turn long enough to be written.
FUNCTION = {"name": "tide", "description": "Looks it up. " * 5}
TOOLS = ToolOptions(tools=[{"type": "function", "function": FUNCTION}])
KINDS = {"full": {}, "recurrent": {"can_rewind": False}, "window": {"sliding_window": 64}}


def backend(kind="full", says=" Fine.", **options):
    return ScriptedBackend(reciting(says.encode()), **KINDS[kind], **options)


def telling_checkpoint(cells):
    """Like a real sliding window, this checkpoint gives away the tokens before it."""
    return np.int32(cells).tobytes()


def has_tokens(folder, text=SECRET):
    """Whether any file has these token ids: in its key, its KV cache or a checkpoint."""
    ids = np.int32(list(text.encode() if isinstance(text, str) else text))
    forms = [ids.tobytes(), ids.repeat(250).tobytes()]
    for path in folder.glob("cache/state/*/*"):
        try:
            data = path.read_bytes()
        except FileNotFoundError:  # It was renamed.
            return has_tokens(folder, text)
        if any(form in data for form in forms):
            return True
    return False


def sweep(bot):
    bot.service.sweeper.work()
    settle(bot.engine)


def edit(bot, change):
    bot.conversations.change(bot.conversation_id, lambda editor: {"": change(editor)}, Caller())


def undo(bot):
    edit(bot, lambda editor: editor.undo())


def confide(bot, **fields):
    """A conversation whose last query starts with the secret."""
    bot.put(PERSONA, *HISTORY)
    bot.say(SECRET + PADDING, **fields)
    settle(bot.engine)
    return bot


def prefilled(bot, query="And now?", **fields):
    reply = bot.say(query, **fields)
    return reply.prompt_tokens - reply.finished.cached_tokens


def run_sql(folder, statement):
    with closing(sqlite3.connect(folder / "data" / "sessions.db")) as db, db:
        db.execute(statement)


@contextmanager
def ending_in_a_kill(folder, bot):
    """After the block, the cache folder is as if nothing had run since its start."""
    shutil.copytree(folder / "cache", folder / "at-the-kill")
    yield
    bot.service.close()
    shutil.rmtree(folder / "cache")
    (folder / "at-the-kill").rename(folder / "cache")


REMOVALS = {
    "undo": undo,
    "edit": lambda bot: edit(bot, lambda e: e.edit(e.last(2)[0].id, {"content": "Never mind."})),
    "delete a message": lambda bot: edit(bot, lambda e: e.remove(e.last(2)[:1])),
    "replace": lambda bot: bot.put(PERSONA, *HISTORY),
}
DELETIONS = {
    "delete": lambda bot: bot.conversations.delete(bot.conversation_id, Caller()),
    "expire": lambda bot: bot.conversations.expire(bot.conversation_id, "~"),
}
