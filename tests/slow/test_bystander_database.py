"""No search, fork, import or deletion keeps another key's turn waiting for a second."""

import json
import os
import signal
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.database import folder_bytes, query
from tests.support.server import BIN, SCRIPTED, Server, eventually

KEYS = ["--api-key", "default=secret-of-the-archive", "--api-key", "bob=secret-of-the-bystander"]
BOB = {"Authorization": "Bearer secret-of-the-bystander"}
LINE = "The river ran past the old mill and on under the stone bridge 🙂"


def start(folder):
    server = Server(folder, *KEYS, "--no-prefetch", command=SCRIPTED)
    server.http.headers["Authorization"] = "Bearer secret-of-the-archive"
    return server


def archive(folder, **lengths):
    with (path := folder / "archive.jsonl").open("w") as out:
        for uuid, length in lengths.items():
            messages = [{"role": "user", "content": f"{LINE} {uuid}word"}] * length
            print(json.dumps({"uuid": uuid, "messages": messages}), file=out)
    return [BIN / "sessions", "import", path, "--data-dir", folder / "data"]


def beside_a_bystander(server, name, action):
    """Take turns until `action` has ended, and return its result."""
    server.http.put("/prompt", json={"uuid": "b"}, headers=BOB)
    began, waits = time.monotonic(), []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(action)
        while not running.done():
            response = server.http.post("/chat", json={"uuid": "b", "query": "Hi"}, headers=BOB)
            assert response.status_code == 200
            waits.append(response.elapsed.total_seconds())
            time.sleep(0.05)
    took = time.monotonic() - began
    print(f"\n{name}: {took:.1f} s. The worst of {len(waits)} turns: {max(waits):.2f} s.")
    assert max(waits) < 1
    return running.result()


def count(folder, table):
    return query(folder / "sessions.db", f"SELECT count(*) FROM {table}")[0][0]


def test_a_bystanders_turn_takes_under_a_second(tmp_path):
    command = archive(tmp_path, long=100_000, other=10_000)
    with start(tmp_path / "data") as server, ThreadPoolExecutor(8) as pool:
        beside_a_bystander(server, "Import of 110,000", lambda: subprocess.check_call(command))

        def fork():
            return server.http.post("/sessions/long/fork", json={"uuid": "copy"})

        assert beside_a_bystander(server, "Fork of 100,000", fork).status_code == 200
        assert server.get("/sessions/copy")["message_count"] == 100_000

        def search(_):
            return server.http.get("/sessions", params={"q": f"{LINE} 🙃"}).status_code

        statuses = beside_a_bystander(server, "8 searches", lambda: set(pool.map(search, range(8))))
        assert 200 in statuses and statuses <= {200, 503}

        def delete():
            for uuid in ("long", "copy"):
                assert server.http.delete(f"/sessions/{uuid}").status_code == 200
            while count(server.folder, "conversations") > 2:
                time.sleep(0.2)

        beside_a_bystander(server, "Deletion of 200,000", delete)
    assert b"longword" not in folder_bytes(server.folder)


def test_a_kill_leaves_no_half_import_or_fork(tmp_path):
    command, folder = archive(tmp_path, long=15_000), tmp_path / "data"
    with start(folder) as server:
        with subprocess.Popen(command) as importing:
            eventually(lambda: count(folder, "messages"))
            importing.kill()
        assert server.get("/sessions")["sessions"] == []
        subprocess.check_call(command)
        assert count(folder, "messages") == 15_000
        with server.send("/sessions/long/fork", {}, headers=server.http.headers):
            eventually(lambda: count(folder, "messages") > 15_000)
            os.kill(server.worker_pid, signal.SIGKILL)
        server.process.wait(60)
    with start(folder) as server:
        assert [each["message_count"] for each in server.get("/sessions")["sessions"]] == [15_000]
    assert count(folder, "messages") == 15_000


def test_under_another_programs_lock_each_turn_gets_503_after_ten_seconds(tmp_path):
    with start(tmp_path) as server, ThreadPoolExecutor(5) as pool:
        for uuid in "abcd":
            server.put(uuid=uuid)

        def turn(uuid):
            return server.http.post("/chat", json={"uuid": uuid, "query": "Hi"})

        with closing(sqlite3.connect(tmp_path / "sessions.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            responses = list(pool.map(turn, "abcdd"))
        seconds = [round(response.elapsed.total_seconds(), 2) for response in responses]
        print(f"\n503 after {seconds} s")
        assert {response.status_code for response in responses} == {503}
        # The second turn of `d` starts to wait for the lock once the first has given up.
        assert sorted(seconds) == pytest.approx([10.5] * 4 + [20.5], abs=0.6)
        assert turn("d").status_code == 200 and server.said("d") == ["Hi", "ok"]
