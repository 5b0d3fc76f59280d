"""The service's overhead per turn: the round trip minus the time that the engine reports."""

import json
import sqlite3
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.harness import Harness
from benchmarks.llama_cpp_source import llama_cpp_source
from benchmarks.results import Result
from benchmarks.servers import OurBot, OurServer
from tests.support.tiny_gguf import Shape, write_gguf

_TURNS_PER_ROUND = 2


def turn_overhead(harness: Harness) -> Iterator[Result]:
    with harness.ours(8192, 4) as server, closing(server.connect()) as connection:
        milliseconds = partial(_milliseconds, server, connection, _TURNS_PER_ROUND * harness.rounds)
        history = harness.texts.history(4000)
        yield Result(
            "Overhead of a turn, 4,000 tokens", "ms", milliseconds(OurBot(server, history))
        )
        affixed = OurBot(server, harness.texts.history(4200), template="default")
        yield Result("… in the default affix format", "ms", milliseconds(affixed))
        long = OurBot(server, harness.texts.history(250_000)[:9999])
        _duplicate_messages(server.data, long.uuid, messages=200)
        _fill_window(harness, server, long)
        yield Result("… with 10,000 messages outside the window", "ms", milliseconds(long))
        _add_conversations(server.data, 100_000)
        yield Result("… with 100,000 conversations", "ms", milliseconds(OurBot(server, history)))


def quadratic_template(harness: Harness) -> Iterator[Result]:
    """As written, Gemma 4's template goes through the earlier messages again for each message."""
    template = (llama_cpp_source() / "models/templates/google-gemma-4-31B-it.jinja").read_text()
    model = harness.folder() / "tiny.gguf"
    write_gguf(model, "llama", template, Shape(layers=1), vocabulary=harness.gguf)
    history = [{"role": role, "content": "Yes."} for role in ("user", "assistant") * 1000]
    with harness.ours(65536, 1, model=model) as server, closing(server.connect()) as connection:
        values = _milliseconds(server, connection, harness.long_rounds, OurBot(server, history))
    yield Result("Overhead of a turn, 2,000 messages in Gemma 4's template", "ms", values)


def _milliseconds(
    server: OurServer, connection: HTTPConnection, turns: int, bot: OurBot
) -> list[float]:
    body = json.dumps({"uuid": bot.uuid, "query": "Yes?", "max_length": 2}).encode()
    samples = []
    for _ in range(1 + turns):
        server.wait_until_idle()
        began = time.perf_counter()
        connection.request("POST", "/chat", body)
        answer = connection.getresponse().read()
        seconds = time.perf_counter() - began
        reply = json.loads(answer)
        samples.append(seconds - reply["tokens"] / reply["rate"])
    assert reply["prompt_tokens"] >= 4000, reply
    return [1000 * statistics.median(samples[1:])]  # The first turn prefills the history.


def _fill_window(harness: Harness, server: OurServer, bot: OurBot) -> None:
    """Bring the prompt up to 4,000 tokens. A new window may fill only a third of the context."""
    bot.say("Yes?", 2)  # A turn stores the window's start.
    path = f"/sessions/{bot.uuid}"
    while len(server.call("POST", f"{path}/prompt", {"query": "Yes?"})["tokens"]) < 4000:
        _system, *turn = harness.texts.history(50)
        server.call("POST", f"{path}/messages", {"messages": turn})


def _database(folder: Path) -> closing[sqlite3.Connection]:
    """Open the database directly. Adding these rows through the API would take minutes."""
    return closing(sqlite3.connect(folder / "sessions.db", isolation_level=None))


def _duplicate_messages(folder: Path, uuid: str, messages: int) -> None:
    """Append copies of the first messages to a conversation that has 9,999."""
    with _database(folder) as db:
        db.execute(
            "INSERT INTO messages (conversation_id, position, role, content, created)"
            " SELECT conversation_id, position + 9998, role, content, messages.created"
            " FROM messages JOIN conversations ON conversations.id = conversation_id"
            " WHERE uuid = ? AND position BETWEEN 1 AND ?",
            (uuid, messages),
        )


def _add_conversations(folder: Path, count: int) -> None:
    with _database(folder) as db:
        db.executescript(
            f"""
            BEGIN;
            WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})
            INSERT INTO conversations (owner, uuid, template, settings, overflow, created, updated)
            SELECT owner, hex(randomblob(16)), template, settings, overflow, created, updated
            FROM n, (SELECT * FROM conversations LIMIT 1);
            INSERT INTO messages (conversation_id, position, role, content, created)
            SELECT c.id, position, role, content, m.created
            FROM conversations c, (SELECT * FROM messages LIMIT 3) m WHERE message_count = 0;
            COMMIT;
            PRAGMA wal_checkpoint(TRUNCATE);
            """
        )
