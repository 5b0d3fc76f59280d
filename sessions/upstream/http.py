"""An HTTP client for the upstream, whose calls another thread can abort."""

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
_HANG_UP_SECONDS = 1
_COALESCE_SECONDS = 0.03
_BLOCK_BYTES = 2**16
_MAX_REASON_LENGTH = 300

_tls = cache(ssl.create_default_context)


class Outage(UpstreamFailed):
    """A failure of the upstream that may be temporary, so the request can be retried."""


class UpstreamConnection:
    """Calls the upstream over a new TCP connection each time, since closing it stops generation."""

    def __init__(self, settings: UpstreamSettings, session: str = "", seconds: float = 0) -> None:
        """`session` is the id for sticky routing. `seconds` overrides the settings' timeout."""
        self._url = urlsplit(settings.upstream)
        self._key = settings.upstream_key
        self._seconds = seconds or settings.upstream_timeout
        self._headers = {"Content-Type": "application/json", "Connection": "close"}
        if self._key:
            self._headers["Authorization"] = f"Bearer {self._key}"
        if session and settings.upstream_header:
            self._headers[settings.upstream_header] = session
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()
        self.aborted = threading.Event()
        self.may_coalesce = False
        """Whether events may be delayed briefly, so that several are read in one wake-up."""

    def is_listening(self) -> bool:
        """Whether any program accepts connections at the upstream's address."""
        default_port = 443 if self._url.scheme == "https" else 80
        address = (self._url.hostname, self._url.port or default_port)
        with suppress(OSError), socket.create_connection(address, _CONNECT_SECONDS):
            return True
        return False

    def check(self, path: str) -> None:
        """Raises unless `path` answers with status 200."""
        with self._exchange(path):
            pass

    def call(self, path: str, body: Json | None = None) -> Any:
        with self._exchange(path, body) as response:
            return json.loads(response.read())

    @contextmanager
    def events(self, path: str, body: Json) -> Iterator[Iterator[Json]]:
        """Stream server-sent events. A parsing error in the `with` block becomes an `Outage`."""
        with self._exchange(path, body) as response:
            yield self._events(response)

    def abort(self, how: int = socket.SHUT_RDWR) -> None:
        """Abort from any thread. With SHUT_WR, reading continues until the upstream closes too."""
        with self._lock, suppress(OSError):
            self.aborted.set()
            if self._socket:
                # SSLSocket.shutdown would discard the TLS state, which the reader still needs.
                socket.socket.shutdown(self._socket, how)

    def hang_up(self) -> None:
        """Leave a stream, and wait until the upstream has noticed.

        Otherwise the next request could find this one's slot still busy, and need a full prefill.
        """
        deadline = time.monotonic() + _HANG_UP_SECONDS
        with suppress(OSError):
            if connection := self._socket:
                connection.settimeout(_HANG_UP_SECONDS)
                connection.shutdown(socket.SHUT_WR)
                while connection.recv(_BLOCK_BYTES) and time.monotonic() < deadline:
                    pass

    @contextmanager
    def _exchange(self, path: str, body: Json | None = None) -> Iterator[HTTPResponse]:
        url = self._url
        response = None
        connection = (
            HTTPSConnection(url.netloc, timeout=_CONNECT_SECONDS, context=_tls())
            if url.scheme == "https"
            else HTTPConnection(url.netloc, timeout=_CONNECT_SECONDS)
        )
        try:
            connection.connect()
            connection.sock.settimeout(self._seconds)
            self._socket = connection.sock
            if self.aborted.is_set():
                raise ConnectionAbortedError
            data = None if body is None else json.dumps(body, separators=(",", ":")).encode()
            connection.request("POST" if data else "GET", url.path + path, data, self._headers)
            response = connection.getresponse()
            if response.status != 200:
                raise self._failure(response.status, path, response.read(_BLOCK_BYTES))
            yield response
        except (OSError, HTTPException) as error:
            reason = getattr(error, "strerror", None) or type(error).__name__
            if self._socket is None:
                raise Outage(f"The upstream cannot be reached: {reason}.") from None
            if isinstance(error, TimeoutError):
                raise Outage(f"The upstream was silent for {self._seconds:g} s.") from None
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
        last_event_at = read_started_at = time.monotonic()
        while block := response.read1(_BLOCK_BYTES):
            *lines, rest = (rest + block).split(b"\n")
            is_quick = time.monotonic() - read_started_at < _COALESCE_SECONDS / 2
            for line in lines:
                if line.startswith(b"data:") and b"[DONE]" not in line[:12]:
                    event = json.loads(line[5:].decode())
                    last_event_at = time.monotonic()
                    if event.get("error"):
                        raise self._failure(event["error"].get("code"), "a prompt", line[5:])
                    yield event
            # A stuck server still sends pings, so the socket's own timeout is not enough.
            if time.monotonic() - last_event_at > self._seconds:
                raise TimeoutError
            read_started_at = time.monotonic()
            # If only the last HTTP chunk's terminator is buffered, no event is waiting.
            if self.may_coalesce and is_quick and response.fp and response.fp.peek() == b"\r\n":
                self._let_events_accumulate()
                read_started_at = time.monotonic()

    def _let_events_accumulate(self) -> None:
        """Sleep briefly, or until the stream ends. A wake-up costs far more CPU than an event."""
        if self._socket:
            poller = select.poll()
            poller.register(self._socket.fileno(), select.POLLRDHUP)
            poller.poll(1000 * _COALESCE_SECONDS)

    def _failure(self, status: object, subject: str, body: bytes) -> UpstreamFailed | Unsupported:
        if status in (401, 403):
            return UpstreamFailed("The upstream wants another key. Check --upstream-key.")
        if status in (400, 422):  # The message may quote the prompt, so it is not logged.
            reason = body.decode(errors="replace")
            with suppress(LookupError, TypeError, ValueError):
                reason = str(json.loads(reason)["error"]["message"])
            reason = " ".join((reason.replace(self._key, "KEY") if self._key else reason).split())
            return Unsupported(f"The upstream refused: {reason[:_MAX_REASON_LENGTH].rstrip('.')}.")
        is_temporary = not isinstance(status, int) or status >= 500 or status in (408, 429)
        kind = Outage if is_temporary else UpstreamFailed
        return kind(f"The upstream answered {subject} with status {status}.")
