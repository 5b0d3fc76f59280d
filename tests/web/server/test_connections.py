"""Crowds of slow clients, against a server that has few files. tests/slow has the times."""

import re
import socket
import sqlite3
import time
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import psutil
import pytest
from websockets.sync.client import connect

from sessions.config.settings import Settings
from sessions.web.server.capacity import capacity_for
from tests.support.server import SCRIPTED, Server, eventually, forever, response_on
from tests.support.slow_clients import HEALTH, SLOW_CLIENTS, closed_count, crowd, with_file_limit

pytestmark = pytest.mark.slow

FILES = 400  # Enough for under 150 connections, and about 30 on --ws-port.
REQUESTS = capacity_for(Settings(max_waiting=0)).requests


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--max-waiting", 0, "--ws-port", 0]
    command = with_file_limit(f"-n {FILES}")
    with Server(tmp_path_factory.mktemp("crowded"), *flags, command=command) as server:
        server.http.headers["Connection"] = "close"  # Each request must find a new place.
        yield server
    assert "Traceback" not in server.log and re.search(r"Raise it to 1\d{3} ", server.log)


def open_files(server):
    return psutil.Process(server.worker_pid).num_fds()


@pytest.mark.parametrize("kind", SLOW_CLIENTS)
def test_slow_clients_give_way_to_a_turn_and_leave_files_free(server, kind):
    server.put(uuid=kind)
    with crowd(server.port, FILES, SLOW_CLIENTS[kind]) as slow:
        eventually(lambda: closed_count(slow) >= FILES - 150)
        assert server.get("/health") and server.chat(kind, "Hi")["text"] == "ok"
        assert open_files(server) < FILES - 128


def test_clients_that_do_not_read_give_way(server):
    server.put(uuid="long", messages=[{"role": "user", "content": "a" * 2**20}])
    request = b"GET /sessions/long HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with crowd(server.port, REQUESTS, request) as deaf:
        assert {connection.recv(1) for connection in deaf} == {b"H"}
        assert server.complete("a")["text"] == "ok"
        assert f"to stay within {REQUESTS} open requests" in server.log


def test_the_open_requests_of_one_key_leave_room_for_another_key(tmp_path):
    ann, bob = ({"Authorization": f"Bearer secret-of-{name}"} for name in ("ann", "bob"))
    flags = ["--max-waiting", 0, "--api-key", "ann=secret-of-ann", "--api-key", "bob=secret-of-bob"]
    with Server(tmp_path, *flags, command=SCRIPTED) as server, ExitStack() as stack:
        outside = stack.enter_context(closing(sqlite3.connect(tmp_path / "sessions.db")))
        outside.execute("BEGIN IMMEDIATE")
        for _ in range(REQUESTS):
            stack.enter_context(server.send("/prompt", {}, "PUT", ann))
        eventually(lambda: server.http.get("/sessions", headers=ann).status_code == 503, 20)
        assert server.http.get("/sessions", headers=bob).is_success


def test_a_running_turn_and_an_idle_websocket_outlast_a_crowd_on_both_ports(server):
    server.put(uuid="running")
    with (
        forever(server, "running") as running,
        connect(server.ws_url, proxy=None) as idle,
        crowd(server.port, 200, b""),
        crowd(urlsplit(server.ws_url).port, 100, b"GET / HT"),
        connect(server.ws_url, proxy=None) as new,
    ):
        for websocket in (idle, new):
            websocket.send('{"action": "echo"}')
            assert websocket.recv(60) == '{"action": "echo"}'
        assert server.http.post("/sessions/running/cancel").json()["cancelled"]
        assert response_on(running).status == 200


def test_both_ports_serve_again_after_accept_has_failed(server):
    worker = psutil.Process(server.worker_pid)
    worker.rlimit(psutil.RLIMIT_NOFILE, (3, FILES))
    with (
        crowd(server.port, 1, HEALTH) as [http],
        crowd(urlsplit(server.ws_url).port, 1, HEALTH) as [websocket],
    ):
        http.settimeout(0.2)
        with pytest.raises(TimeoutError):
            http.recv(1)
        worker.rlimit(psutil.RLIMIT_NOFILE, (FILES, FILES))
        http.settimeout(60)
        assert (response_on(http).status, response_on(websocket).status) == (200, 426)


def test_pipelined_requests_follow_a_body_that_was_not_read(server):
    unread = b"POST /nothing HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100000\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(unread + b"a" * 100_000 + HEALTH * 2)
        connection.shutdown(socket.SHUT_WR)
        received = connection.makefile("rb").read()
    assert [part[:3] for part in received.split(b"HTTP/1.1 ")[1:]] == [b"404", b"200", b"200"]


@pytest.mark.parametrize("count, status", [(8, 200), (10, 431)])
def test_headers_have_a_total_limit(server, count, status):
    headers = {f"X-{number}": "a" * 8000 for number in range(count)}
    assert server.http.get("/health", headers=headers).status_code == status


def test_a_stop_lets_a_client_finish_reading_a_large_response(tmp_path):
    with Server(tmp_path, "--no-prefetch", command=SCRIPTED) as server:
        server.put(uuid="long", messages=[{"role": "user", "content": "-" * 9 * 10**6}])
        with server.http.stream("GET", "/sessions/long") as response:
            server.process.terminate()
            time.sleep(1)
            assert len(response.read()) > 9 * 10**6
        assert server.process.wait(60) == 0


def test_the_soft_limit_on_files_is_raised(tmp_path):
    with Server(tmp_path, command=with_file_limit("-S -n 256")) as server:
        soft, hard = psutil.Process(server.worker_pid).rlimit(psutil.RLIMIT_NOFILE)
        assert soft >= min(hard, 1024 + 136)
