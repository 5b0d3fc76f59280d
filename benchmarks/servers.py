"""Runs this service and llama-server as subprocesses, with a chat client (a bot) for each."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from operator import methodcaller
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import psutil

Json = dict[str, Any]

SAMPLING = {"temperature": 0.5, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.15}
"""For every side of a timing. Without a penalty, a reply that may not end loops, and prompt lookup
then makes this service look faster than it is."""


@dataclass(frozen=True)
class Turn:
    """A streamed reply and its timing."""

    text: str
    tokens: int
    arrivals: list[float]
    """When each piece of text arrived, in seconds since the request began."""


class RequestFailed(Exception):
    """The server responded with an error."""


class Server:
    """A server subprocess on a free loopback port, with a minimal HTTP client for it."""

    health = "/health"

    def __init__(self, *command: object) -> None:
        self._command = list(map(str, command))
        self.variables = dict(os.environ)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> float:
        """Start the server, and return the seconds until /health succeeded."""
        # Chosen only now: servers that are not yet listening could all be given the same port.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        command = [*self._command, *self.listen_on(self.port)]
        began = time.perf_counter()
        quiet = subprocess.DEVNULL
        self._process = psutil.Popen(command, stdout=quiet, stderr=quiet, env=self.variables)
        while self._process.poll() is None:
            try:
                self.call("GET", self.health)
                return time.perf_counter() - began
            except (OSError, RequestFailed):
                time.sleep(0.02)
        sys.exit(f"This did not start: {' '.join(command)}")

    def listen_on(self, port: int) -> list[str]:
        """Returns the flags that this takes."""
        return ["--host", "127.0.0.1", "--port", str(port)]

    def stop(self) -> None:
        if self._process.poll() is None:
            self._process.terminate()
        self._process.wait()

    def megabytes(self) -> float:
        return sum(process.memory_info().rss for process in self._processes()) / 1e6

    def wait_until_idle(self) -> None:
        def cpu_seconds() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in self._processes())

        while True:
            before = cpu_seconds()
            time.sleep(0.2)
            if cpu_seconds() - before < 0.02:
                return

    def connect(self) -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self.port, timeout=600)

    def call(self, method: str, path: str, body: Json | None = None) -> Json:
        return dict(json.loads(b"".join(self.lines(method, path, body))))

    def stream(
        self, path: str, body: Json, text_of: Callable[[Json], str | None], began: float
    ) -> tuple[str, list[float], Json]:
        """Returns the streamed text, the arrival time of each piece, and the last event."""
        parts = []
        arrivals = []
        for line in self.lines("POST", path, body | {"stream": True}):
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                if text := text_of(event):
                    arrivals.append(time.perf_counter() - began)
                    parts.append(text)
        if "error" in event:
            raise RequestFailed(event)
        return "".join(parts), arrivals or [time.perf_counter() - began], event

    def lines(self, method: str, path: str, body: Json | None) -> Iterator[bytes]:
        with closing(self.connect()) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            if response.status != 200:
                raise RequestFailed(response.read().decode())
            yield from response

    def _processes(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]


class OurServer(Server):
    """This service."""

    def __init__(
        self, model: object, data: Path, cache: Path, context: int, slots: int, *flags: object
    ):
        self.data = data
        self.bot_settings: Json = {}
        folders = ["--data-dir", data, "--cache-dir", cache]
        program = Path(sys.executable).with_name("sessions")
        super().__init__(
            program, "serve", "-m", model, "-c", context, "--slots", slots, *folders, *flags
        )

    def bot(self, messages: list[Json]) -> "OurBot":
        return OurBot(self, messages, settings=self.bot_settings)


class PeerServer(Server):
    """llama-server, the baseline."""

    def __init__(self, program: Path, model: Path, context: int, slots: int, *flags: object):
        super().__init__(program, "-m", model, "-c", context * slots, "-np", slots, *flags)
        self.saves_slots = "--slot-save-path" in flags

    def bot(self, messages: list[Json]) -> "PeerBot":
        return PeerBot(self, messages)


class OurBot:
    """A client of one conversation, whose history this service stores."""

    def __init__(self, server: Server, messages: list[Json], **setup: object) -> None:
        self._server = server
        self.uuid = str(uuid4())
        server.call("PUT", "/prompt", {"uuid": self.uuid, "messages": messages, **setup})

    def say(self, query: str, max_length: int, **fields: object) -> Turn:
        body = {"uuid": self.uuid, "query": query, "max_length": max_length} | SAMPLING | fields
        text, arrivals, last = self._server.stream(
            "/chat", body, methodcaller("get", "delta"), time.perf_counter()
        )
        return Turn(text, last["tokens"], arrivals)


class PeerBot:
    """A llama-server client that keeps the history, and drops the oldest turn on overflow."""

    def __init__(self, server: Server, messages: list[Json]) -> None:
        self._server = server
        self._messages = list(messages)

    def say(self, query: str, max_length: int, **fields: object) -> Turn:
        began = time.perf_counter()
        self._messages.append({"role": "user", "content": query})
        body = {
            "n_predict": max_length,
            "samplers": ["penalties", "top_k", "temperature", "top_p"],
            "repeat_penalty": fields.pop("repetition_penalty", SAMPLING["repetition_penalty"]),
            "repeat_last_n": 4096,
            **{name: SAMPLING[name] for name in ("top_k", "temperature", "top_p")},
        } | fields
        while True:
            turns = (f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in self._messages)
            body["prompt"] = "".join(turns) + "<|im_start|>assistant\n"
            try:
                text, arrivals, last = self._server.stream(
                    "/completion", body, methodcaller("get", "content"), began
                )
                break
            except RequestFailed as refusal:
                if "exceed_context_size" not in str(refusal) or len(self._messages) < 4:
                    raise
                del self._messages[1:3]
        self._messages.append({"role": "assistant", "content": text})
        self.slot = last["id_slot"]
        return Turn(text, last["tokens_predicted"], arrivals)
