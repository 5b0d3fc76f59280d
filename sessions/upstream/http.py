"""HTTP to the upstream, which another thread can cut short."""

import json
import select
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from sessions.config.settings import UpstreamSettings
from sessions.errors import Unsupported, UpstreamFailed

Json = dict[str, Any]

_CONNECT_SECONDS = 5
_PARTING_SECONDS = 1
_GATHERING_SECONDS = 0.03
_BLOCK = 2**16
_LONGEST_REASON = 300

_tls = cache(ssl.create_default_context)


class Outage(UpstreamFailed):
    """Another try may work."""


class UpstreamConnection:
    """A connection for each call, as closing it is how both servers are told to stop."""

    def __init__(self, settings: UpstreamSettings, session: str = "", seconds: float = 0) -> None:
        """`seconds` takes the place of the settings' timeout."""
        self._url, self._key = urlsplit(settings.upstream), settings.upstream_key
        self._seconds = seconds or settings.upstream_timeout
        self._headers = {"Content-Type": "application/json", "Connection": "close"}
        if self._key:
            self._headers["Authorization"] = f"Bearer {self._key}"
        if session and settings.upstream_header:
            self._headers[settings.upstream_header] = session
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()
        self.is_cut = threading.Event()
        self.gathers = False
        """Events may wait a moment for the next ones."""

    def is_answered(self) -> bool:
        """Whether anything listens there."""
        address = self._url.hostname, self._url.port or (443 if self._url.scheme == "https" else 80)
        with suppress(OSError), socket.create_connection(address, _CONNECT_SECONDS):
            return True
        return False

    def check_health(self) -> None:
        with self._exchange("/health"):
            pass

    def call(self, path: str, body: Json | None = None) -> Any:
        with self._exchange(path, body) as response:
            return json.loads(response.read())

    @contextmanager
    def events(self, path: str, body: Json) -> Iterator[Iterator[Json]]:
        """Server-sent events. What is wrong with one is an `Outage`, wherever it is noticed."""
        with self._exchange(path, body) as response:
            yield self._events(response)

    def cut(self, how: int = socket.SHUT_RDWR) -> None:
        """From any thread. After SHUT_WR, the reader goes on until the upstream has let go."""
        with self._lock, suppress(OSError):
            self.is_cut.set()
            if self._socket:
                socket.socket.shutdown(self._socket, how)  # Not TLS's, which the reader needs.

    def part(self) -> None:
        """Leave a stream, and wait until the upstream has noticed.

        Or the next request finds this one's slot still taken, and its prompt is read anew.
        """
        deadline = time.monotonic() + _PARTING_SECONDS
        with suppress(OSError):
            if connection := self._socket:
                connection.settimeout(_PARTING_SECONDS)
                connection.shutdown(socket.SHUT_WR)
                while connection.recv(_BLOCK) and time.monotonic() < deadline:
                    pass

    @contextmanager
    def _exchange(self, path: str, body: Json | None = None) -> Iterator[HTTPResponse]:
        url, response = self._url, None
        connection = (
            HTTPSConnection(url.netloc, timeout=_CONNECT_SECONDS, context=_tls())
            if url.scheme == "https"
            else HTTPConnection(url.netloc, timeout=_CONNECT_SECONDS)
        )
        try:
            connection.connect()
            connection.sock.settimeout(self._seconds)
            self._socket = connection.sock
            if self.is_cut.is_set():
                raise ConnectionAbortedError
            data = None if body is None else json.dumps(body, separators=(",", ":")).encode()
            connection.request("POST" if data else "GET", url.path + path, data, self._headers)
            response = connection.getresponse()
            if response.status != 200:
                raise self._failure(response.status, path, response.read(_BLOCK))
            yield response
        except (OSError, HTTPException) as error:
            reason = getattr(error, "strerror", None) or type(error).__name__
            if self._socket is None:
                raise Outage(f"The upstream cannot be reached: {reason}.") from None
            if isinstance(error, TimeoutError):
                raise Outage(f"The upstream was silent for {self._seconds:params} s.") from None
            raise Outage(f"The connection to the upstream broke: {reason}.") from None
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Outage(f"The upstream's answer to {path} is not understood.") from error
        finally:
            with self._lock:
                self._socket = None
            if response:
                response.close()
            connection.close()

    def _events(self, response: HTTPResponse) -> Iterator[Json]:
        rest = b""
        heard = asked = time.monotonic()
        while block := response.read1(_BLOCK):
            *lines, rest = (rest + block).split(b"\n")
            is_quick = time.monotonic() - asked < _GATHERING_SECONDS / 2
            for line in lines:
                if line.startswith(b"data:") and b"[DONE]" not in line[:12]:
                    event, heard = json.loads(line[5:].decode()), time.monotonic()
                    if event.get("error"):
                        raise self._failure(event["error"].get("code"), "a prompt", line[5:])
                    yield event
            if time.monotonic() - heard > self._seconds:  # Pings come from a stuck server too.
                raise TimeoutError
            asked = time.monotonic()
            # All that has come is read once only the end of the last chunk is left.
            if self.gathers and is_quick and response.fp and response.fp.peek() == b"\r\n":
                self._gather()
                asked = time.monotonic()

    def _gather(self) -> None:
        """Waking up costs far more than an event does. The stream's end does not wait."""
        if self._socket and hasattr(select, "POLLRDHUP"):
            poller = select.poll()
            poller.register(self._socket.fileno(), select.POLLRDHUP)
            poller.poll(1000 * _GATHERING_SECONDS)

    def _failure(self, status: object, subject: str, body: bytes) -> UpstreamFailed | Unsupported:
        if status in (401, 403):
            return UpstreamFailed("The upstream wants another key. Check --upstream-key.")
        if status in (400, 422):  # Its words may quote the request, so they are for the caller.
            reason = body.decode(errors="replace")
            with suppress(LookupError, TypeError, ValueError):
                reason = str(json.loads(reason)["error"]["message"])
            reason = " ".join((reason.replace(self._key, "KEY") if self._key else reason).split())
            return Unsupported(f"The upstream refused: {reason[:_LONGEST_REASON].rstrip('.')}.")
        passes = not isinstance(status, int) or status >= 500 or status in (408, 429)
        kind = Outage if passes else UpstreamFailed
        return kind(f"The upstream answered {subject} with status {status}.")
