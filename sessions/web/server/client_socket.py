"""A client's socket, with deadlines and a measure of how long the client has kept us waiting."""

import errno
import math
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from ssl import SSLWantReadError, SSLWantWriteError
from typing import Any, TypeVar

from gunicorn.http.errors import LimitRequestHeaders

HEADER_SECONDS = 10
STALL_SECONDS = 30
"""The longest pause within a request, and the longest that one write may take."""

_MIN_BYTES_PER_SECOND = 10_000  # A slower transfer builds up lag.

T = TypeVar("T")


class ClientSocket:
    """Stands in for a socket. Reads and writes have deadlines, and a slow client can be dropped.

    A missed deadline looks like a disconnect, which gunicorn and the routes already handle.
    """

    def __init__(self, accepted: socket.socket, address: Any) -> None:
        accepted.setblocking(False)
        self.socket = accepted
        self.address = address
        self.waiting_for = 0
        """POLLIN or POLLOUT while we wait for the client, and otherwise 0."""
        self._input_ended = False
        self._lock = threading.Lock()  # Keeps `drop` from a socket that is in use again, or closed.
        self.expect(HEADER_SECONDS)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.socket, name)

    def expect(
        self, seconds: float, *, max_pause: float = STALL_SECONDS, header_bytes: float = math.inf
    ) -> None:
        """Give the client `seconds` in total for what it sends next, over any number of reads."""
        self._lag_since = time.monotonic()
        self._read_deadline = self._lag_since + seconds
        self._max_pause = max_pause
        self._header_bytes_left = header_bytes

    def recv(self, size: int) -> bytes:
        if self._header_bytes_left <= 0:
            raise LimitRequestHeaders("they are too long in total")
        now = time.monotonic()
        data = None
        if not self._input_ended and now < self._read_deadline:
            deadline = min(self._read_deadline, now + self._max_pause)
            data = self._when_ready(select.POLLIN, deadline, lambda: self.socket.recv(size))
        if not data:
            self._input_ended = True  # Otherwise a late body would be parsed as the next request.
            return b""
        self._header_bytes_left -= len(data)
        self._credit(len(data))
        return data

    def sendall(self, data: bytes) -> None:
        self._lag_since = time.monotonic()
        deadline = self._lag_since + STALL_SECONDS
        unsent = memoryview(data)
        while unsent:
            sent = self._when_ready(select.POLLOUT, deadline, partial(self.socket.send, unsent))
            if sent is None:
                raise BrokenPipeError(errno.EPIPE, "The client does not read")
            unsent = unsent[sent:]
            self._credit(sent)

    send = sendall  # Gunicorn sends "100 Continue" with this.

    def settimeout(self, _: object) -> None:
        """Ignored, as the deadlines take its place."""

    setblocking = settimeout

    def close(self) -> None:
        with self._lock:
            self.socket.close()

    @property
    def lag(self) -> float:
        """Seconds that the client is behind, or 0 unless we are waiting for it."""
        return time.monotonic() - self._lag_since if self.waiting_for else 0

    def drop(self, min_lag: float) -> bool:
        """From any thread: disconnect the client if it lags by more than `min_lag` seconds."""
        with self._lock, suppress(OSError):
            # If the socket is ready, then it is our own thread that is late.
            if self.lag > min_lag and not self._poll(self.waiting_for, 0):
                self._input_ended = True
                # This wakes the thread that waits. SSLSocket's own method would turn TLS off.
                socket.socket.shutdown(self.socket, socket.SHUT_RDWR)
                return True
        return False

    def _when_ready(self, event: int, deadline: float, operation: Callable[[], T]) -> T | None:
        """The operation's result, or None if the socket is not ready for it by the deadline."""
        while True:
            with suppress(BlockingIOError, SSLWantReadError, SSLWantWriteError):
                return operation()
            self.waiting_for = event
            self._poll(event, max(deadline - time.monotonic(), 0))
            with self._lock:
                self.waiting_for = 0
            if time.monotonic() >= deadline:
                return None

    def _poll(self, event: int, seconds: float) -> bool:
        poller = select.poll()
        try:
            poller.register(self.socket, event)
        except ValueError:  # The socket is closed.
            return True
        return bool(poller.poll(1000 * seconds))

    def _credit(self, byte_count: int) -> None:
        earned = byte_count / _MIN_BYTES_PER_SECOND
        self._lag_since = min(self._lag_since + earned, time.monotonic())
