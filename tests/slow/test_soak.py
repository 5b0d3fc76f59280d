"""Bots against the real server on a tiny model: nothing lost, nothing doubled, nothing leaked."""

import json
import os
import random
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.support.server import Server, free_port
from tests.support.tiny import build_model

BOTS = 32
LONGEST_SECONDS = 900


@pytest.fixture
def start(tmp_path):
    model, port = build_model(tmp_path / "model"), free_port()
    flags = ["-m", model, "-c", 512, "--port", port, "--state-ram", 4, "--state-disk", 8]
    return lambda: Server(tmp_path / "data", *flags)


class Bot:
    """Sends each request until it is acknowledged, and often hangs up on the way."""

    def __init__(self, server, number):
        self.uuid, self.turns, self.retries = f"bot {number}", [], 0
        self._server, self._chance = server, random.Random(number)
        self._deadline = time.monotonic() + LONGEST_SECONDS

    def run(self, goes_on):
        with httpx.Client(base_url=self._server.http.base_url, timeout=60, trust_env=False) as http:
            self._insist(http, "PUT", "/prompt", "set-up", {"uuid": self.uuid})
            while goes_on(self):
                query = f"Turn {len(self.turns)} of {self.uuid}"
                body = {
                    "uuid": self.uuid,
                    "query": query,
                    "max_length": self._chance.randint(1, 30),
                }
                body["stream"] = self._chance.random() < 0.5
                reply = self._insist(http, "POST", "/chat", query, body)
                self.turns += [(reply["query_id"], query), (reply["reply_id"], reply["text"])]
        return self

    def _insist(self, http, method, path, key, body):
        headers = {"Idempotency-Key": f"{self.uuid} {key}"}
        while time.monotonic() < self._deadline:
            with suppress(OSError, httpx.TransportError):
                if self._chance.random() < 0.15:
                    with self._server.send(path, body, method, headers):
                        time.sleep(self._chance.random() / 20)
                response = http.request(method, path, json=body, headers=headers)
                assert response.status_code in (200, 503), response.text
                reply = json.loads(response.text.strip().split("\n")[-1].removeprefix("data: "))
                if "error" not in reply:
                    return reply
            self.retries += 1
            time.sleep(0.1 + self._chance.random() / 4)
        raise TimeoutError(f"{self.uuid} was never answered")


def assert_stored_exactly(folder, bots):
    db = sqlite3.connect(folder / "sessions.db")
    assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert db.execute("PRAGMA foreign_key_check").fetchall() == []
    for bot in bots:
        rows = db.execute(
            "SELECT m.id, content FROM messages m JOIN conversations c ON c.id = conversation_id"
            " WHERE uuid = ? AND role != 'system' ORDER BY position",
            (bot.uuid,),
        )
        assert rows.fetchall() == bot.turns != []
    print(f"\n{sum(len(b.turns) for b in bots) // 2} turns, {sum(b.retries for b in bots)} retries")


def test_every_acknowledged_turn_is_there_once_after_many_kills(start, request):
    chance, done, server = random.Random(0), threading.Event(), start()
    with ThreadPoolExecutor(BOTS) as pool:
        bots = [
            pool.submit(Bot(server, n).run, lambda bot: not (done.is_set() and bot.turns))
            for n in range(BOTS)
        ]
        try:
            for _ in range(8 if request.config.getoption("--short") else 50):
                time.sleep(chance.random() * 1.5)
                os.kill(chance.choice([server.process.pid, server.worker_pid]), signal.SIGKILL)
                server.process.wait()
                server = start()
        finally:
            done.set()
        with server:
            finished = [bot.result() for bot in bots]
    assert_stored_exactly(server.folder, finished)


def test_memory_threads_and_file_handles_stay_flat(start, request):
    each = 8 if request.config.getoption("--short") else 32
    with start() as server, ThreadPoolExecutor(BOTS) as pool:
        worker, usage, bots = psutil.Process(server.worker_pid), [], []
        for part in range(6):  # The first fills the caches and the pool of threads.
            new = [Bot(server, part * BOTS + n) for n in range(BOTS)]
            bots += pool.map(lambda bot: bot.run(lambda _: len(bot.turns) < 2 * each), new)
            time.sleep(2)
            usage.append(
                (worker.memory_info().rss // 10**6, worker.num_threads(), worker.num_fds())
            )
    print(f"\nMB, threads and file handles after each sixth: {usage}")
    # The pools of threads and of database connections may still grow to their bounds.
    for before, after, slack in zip(usage[0], usage[-1], (25, 24, 20), strict=True):
        assert after <= before + slack
    assert_stored_exactly(server.folder, bots)
