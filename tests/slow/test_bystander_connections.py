"""How long slow clients delay a bystander or a stop, and when they are disconnected."""

import sys
import time
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import pytest

from tests.support.server import Server, eventually
from tests.support.slow_clients import SLOW_CLIENTS, closed_count, crowd, with_file_limit

BODY_SECONDS = 4  # In place of 60.
SHORT_BODY_DEADLINE = (
    f"from sessions.web.server import worker; worker.BODY_SECONDS = {BODY_SECONDS}; "
    "from tests.support.scripted_server import serve; serve()"
)


def seconds_for(action):
    began = time.monotonic()
    assert action()
    return time.monotonic() - began


@pytest.mark.parametrize("kind", ["silent", "half-a-header", "half-a-body", "idle"])
def test_1030_slow_clients_delay_neither_a_turn_nor_a_stop(tmp_path, kind):
    with Server(tmp_path, command=with_file_limit("-n 1024")) as server:
        server.http.headers["Connection"] = "close"
        server.put(uuid="a")
        with crowd(server.port, 1030, SLOW_CLIENTS[kind]):
            turn = seconds_for(lambda: server.chat("a", "Hi"))
            health = seconds_for(lambda: server.get("/health"))
            stop = seconds_for(lambda: server.stop() == 0)
    print(f"\n{kind}: turn {turn:.2f} s, /health {health:.2f} s, stop {stop:.2f} s")
    assert turn < 2 and health < 1 and stop < 3


def test_a_trickle_is_disconnected_at_its_deadline(tmp_path):
    command = [sys.executable, "-c", SHORT_BODY_DEADLINE]
    with Server(tmp_path, "--ws-port", 0, command=command) as server, ExitStack() as stack:
        header, ws_port = SLOW_CLIENTS["half-a-header"], urlsplit(server.ws_url).port
        clients = {
            "header": (server.port, header),
            "second header": (server.port, SLOW_CLIENTS["idle"] + header),
            "handshake": (ws_port, b"GET / HTTP/1.1\r\nHost: loc"),
            "body": (server.port, SLOW_CLIENTS["half-a-body"]),
            "chunk": (server.port, SLOW_CLIENTS["half-a-chunk"]),
        }
        began, closed_after = time.monotonic(), {}
        trickling = {
            name: stack.enter_context(crowd(port, 1, sent))[0]
            for name, (port, sent) in clients.items()
        }

        def all_are_closed():
            time.sleep(0.2)
            for name, connection in trickling.items():
                if closed_count([connection]):
                    closed_after.setdefault(name, time.monotonic() - began)
                with suppress(ConnectionError):
                    connection.send(b"a")
            return len(closed_after) == len(trickling)

        eventually(all_are_closed, 20)
    expected = dict.fromkeys(clients, 10) | {"body": BODY_SECONDS, "chunk": BODY_SECONDS}
    assert closed_after == pytest.approx(expected, abs=1)
