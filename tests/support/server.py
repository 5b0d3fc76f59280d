"""The service as its users run it: a process that listens on a socket."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from http.client import HTTPResponse
from pathlib import Path

import httpx

from tests.support.kernels import share_kernels

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
SERVE = [BIN / "sessions", "serve"]
SCRIPTED = [sys.executable, "-m", "tests.support.scripted_server"]


def environment(**variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("SESSIONS_")}
    return inherited | {name: str(value) for name, value in variables.items()}


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def computed(reply):
    """The number of prompt tokens that were prefilled for a reply."""
    return reply["prompt_tokens"] - reply["cached_tokens"]


def events(response):
    """The objects of a stream of server-sent events."""
    assert response.headers["content-type"].startswith("text/event-stream")
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))


class Server:
    def __init__(self, folder, *flags, command=SERVE, wait=True, cwd=ROOT, **variables):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._log = self.folder / "log"
        defaults = {
            "SESSIONS_PORT": 0,
            "SESSIONS_DATA_DIR": folder,
            "SESSIONS_CACHE_DIR": self.folder / "cache",
        }
        if command is SERVE:
            share_kernels(self.folder / "cache")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*map(str, command), *map(str, flags)],
                env=environment(**defaults | variables),
                cwd=cwd,
                stdout=log,
                stderr=log,
            )
        self.http = httpx.Client(timeout=120, trust_env=False, limits=httpx.Limits())
        if wait:
            self.wait_until_ready()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.stop(signal.SIGINT)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def steps(self):
        return (self.folder / "steps").stat().st_size

    @property
    def ws_url(self):
        return re.search(r"websocket is at (\S+)", self.log)[1]

    @property
    def worker_pid(self):
        pid = self.process.pid
        return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())

    def wait_until_ready(self, seconds=300):
        def address():
            assert self.process.poll() is None, self.log
            return re.search(r"Ready: .* at (http://\S+:(\d+))", self.log)

        try:
            found = eventually(address, seconds)
        except BaseException:
            self.process.kill()
            raise
        self.http.base_url, self.port = found[1], int(found[2])

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)

    def put(self, **body):
        return self._ok(self.http.put("/prompt", json=body))

    def chat(self, uuid, query=None, **fields):
        return self._ok(self.http.post("/chat", json={"uuid": uuid, "query": query, **fields}))

    def complete(self, query, **fields):
        return self._ok(self.http.post("/complete", json={"query": query, **fields}))

    def get(self, path, **params):
        return self._ok(self.http.get(path, params=params or None))

    def said(self, uuid):
        """The stored messages after the system ones."""
        messages = self.get(f"/sessions/{uuid}")["messages"]
        return [message["content"] for message in messages if message["role"] != "system"]

    def send(self, path, body, method="POST", headers=None):
        """Send a request on a bare socket, which the caller reads or closes."""
        data = json.dumps(body).encode()
        fields = {"Host": "localhost", "Content-Length": len(data), **(headers or {})}
        lines = [f"{method} {path} HTTP/1.1", *(f"{k}: {v}" for k, v in fields.items())]
        head = "\r\n".join([*lines, "", ""])
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(head.encode() + data)
        return connection

    def _ok(self, response):
        assert response.status_code == 200, response.text
        return response.json()


def forever(server, uuid, headers=None, **fields):
    """A turn that is generating, and goes on until its socket is closed."""
    steps = server.steps
    connection = server.send(
        "/chat", {"uuid": uuid, "query": "FOREVER", "max_length": 0, **fields}, headers=headers
    )
    eventually(lambda: server.steps > steps + 3)
    return connection


def response_on(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response


def queued(server, path, body, method="POST"):
    """Send a request that has to wait, and give it the time to take its place."""
    connection = server.send(path, body, method)
    steps = server.steps
    eventually(lambda: server.steps > steps + 20)
    return connection
