"""An HTTP client that outlives kills of the server, and often hangs up."""

import json
import socket
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple

from tests.support.soak.server import API_KEYS

_TIMEOUT_SECONDS = 60
_STREAM_ENDS = ("response.completed", "response.incomplete")


class Request(NamedTuple):
    method: str
    path: str
    body: dict | None = None
    key: str | None = None
    """The Idempotency-Key."""


class Answer(NamedTuple):
    status: int
    body: dict
    """Of a stream, the last event."""
    streamed: str | None = None
    """Of a stream, the text of all deltas."""


class Client:
    def __init__(self, server, owner, chance, hang_up_rate):
        self._server, self._owner = server, owner
        self._chance, self._hang_up_rate = chance, hang_up_rate
        self._life = self._connection = None
        self.counts = Counter()
        self.interrupted_lives = set()
        """The lives whose end interrupted a request that changes something."""
        self.waits = []
        """The seconds from each request to its answer, or to the kill that interrupted it."""

    def close(self):
        if self._connection:
            self._connection.close()

    def insist(self, request, expect=(200,)):
        """Send the request until it is answered."""
        while not (answer := self.attempt(request, expect)):
            pass
        return answer

    def attempt(self, request, expect=(200,)):
        """Send the request once. Returns None after a hang-up or a kill."""
        if request.method != "GET" and self._chance.random() < self._hang_up_rate:
            with self.hanging_up(request):
                time.sleep(self._chance.expovariate(20))
            return None
        life = self._server.life()
        if life is not self._life:
            self.close()
            self._life, self._connection = life, _connect(life)
        answer, began = None, time.monotonic()
        with _unless_killed(life):
            self._send(self._connection, request)
            answer = _read(self._connection.getresponse())
        self.waits.append(time.monotonic() - began)
        if answer:
            assert answer.status in expect, f"{request} got {answer}"
        elif request.method != "GET":
            self.counts["changes interrupted by a kill"] += 1
            self.interrupted_lives.add(life)
        return answer

    @contextmanager
    def hanging_up(self, request):
        """Send the request on a connection of its own, and hang up at the end of the block."""
        self.counts["hang-ups"] += 1
        life = self._server.life()
        with closing(_connect(life)) as connection:
            with _unless_killed(life):
                self._send(connection, request)
            yield
            if connection.sock and not request.key:
                # No retry will tell its outcome, so wait until the server has finished with it.
                with suppress(ConnectionError), _unless_killed(life):
                    connection.sock.shutdown(socket.SHUT_WR)
                    while connection.sock.recv(2**16):
                        pass

    def _send(self, connection, request):
        headers = {"Authorization": f"Bearer {API_KEYS[self._owner]}"}
        if request.key:
            headers["Idempotency-Key"] = request.key
        body = None if request.body is None else json.dumps(request.body).encode()
        connection.request(request.method, request.path, body, headers)


def _connect(life):
    return HTTPConnection("127.0.0.1", life.port, timeout=_TIMEOUT_SECONDS)


@contextmanager
def _unless_killed(life):
    """Only a kill excuses a broken connection or half an answer."""
    try:
        yield
    except (OSError, HTTPException, json.JSONDecodeError):
        if not life.is_over:
            raise


def _read(response):
    if not response.getheader("Content-Type", "").startswith("text/event-stream"):
        return Answer(response.status, json.loads(response.read()))
    deltas = []
    while line := response.readline():
        if not line.startswith(b"data: "):
            continue
        event = json.loads(line.removeprefix(b"data: "))
        assert "error" not in event, event
        if event.get("done") or event.get("type") in _STREAM_ENDS:
            with suppress(OSError, HTTPException):  # The last event is the acknowledgement.
                response.read()
            return Answer(response.status, event.get("response", event), "".join(deltas))
        deltas.append(event.get("delta", ""))
    raise HTTPException("the stream has no last event")
