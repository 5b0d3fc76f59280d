"""The gunicorn worker: our own connection handling around gunicorn's HTTP parser and WSGI call.

Gunicorn's threaded worker reads with no deadline, from a fixed pool of threads, and exits when
`accept` fails. This one replaces its main loop, and keeps its `handle`, which serves one request.
"""

import logging
import os
import select
import time
from contextlib import suppress
from typing import Any

from gunicorn import util
from gunicorn.http import get_parser
from gunicorn.http.errors import ParseException
from gunicorn.workers.gthread import TConn, ThreadWorker

from sessions.errors import InvalidRequest, SessionsError, TooLarge
from sessions.web.http.context import ENVIRON_KEY
from sessions.web.http.streaming import encode
from sessions.web.server.client_socket import HEADER_SECONDS, ClientSocket
from sessions.web.server.connections import TOLERATED_LAG_SECONDS, Acceptor, ClientLimit

log = logging.getLogger(__name__)

DRAIN_SECONDS = 10
"""How long running turns get to finish after SIGTERM."""
BODY_SECONDS = 60

_DISCARD_SECONDS = 2
MAX_HEADER_BYTES = 64 * 1024


class Worker(ThreadWorker):  # type: ignore[misc]
    """Serves each connection on a thread of its own, through a `ClientSocket`."""

    def run(self) -> None:
        util.write_error = _write_error
        limit = ClientLimit(self.wsgi.capacity.connections, "connections")
        acceptors = [Acceptor(listener, limit, self._serve) for listener in self.sockets]
        while self.alive and self.is_parent_alive():
            self.notify()
            if select.select([self.PIPE[0]], [], [], 1)[0]:  # Each signal writes to this pipe.
                os.read(self.PIPE[0], 1024)
        for acceptor in acceptors:
            acceptor.stop()
        self._wait_for_requests(limit)

    def handle_request(self, request: Any, connection: TConn) -> bool:
        """Called by `handle` once the headers are in. Returns whether to keep the connection."""
        connection.sock.expect(BODY_SECONDS)
        keep_alive: bool = super().handle_request(request, connection)
        # Some clients read an error response only after they have sent their whole body.
        connection.sock.expect(_DISCARD_SECONDS)
        with suppress(OSError, ParseException):
            while request.body.read(2**16):
                pass
        return keep_alive

    def _serve(self, client: ClientSocket) -> None:
        with suppress(OSError):
            connection = TConn(self.cfg, client, client.address, client.getsockname())
            connection.parser = get_parser(self.cfg, client, client.address)
            connection.data_ready = True  # Or `handle` would wait without our deadline.
            while True:
                client.expect(HEADER_SECONDS, header_bytes=MAX_HEADER_BYTES)
                if not (self.handle(connection) and self._wait_for_next_request(connection)):
                    break
            client.expect(_DISCARD_SECONDS)
            util.close_graceful(client)

    def _wait_for_next_request(self, connection: TConn) -> bool:
        connection.sock.expect(self.cfg.keepalive, max_pause=self.cfg.keepalive)
        first_bytes = connection.parser.unreader.read()
        connection.parser.unreader.unread(first_bytes)
        return bool(first_bytes)

    def _wait_for_requests(self, limit: ClientLimit) -> None:
        """Let requests in progress end, without waiting for idle clients or slow senders."""
        began = time.monotonic()
        while limit.clients and (waited := time.monotonic() - began) < self.cfg.graceful_timeout:
            for client in limit.clients:
                if waited >= DRAIN_SECONDS:
                    client.drop(0)
                elif client.waiting_for != select.POLLOUT:  # Even a fast reader can seem to lag.
                    client.drop(TOLERATED_LAG_SECONDS)
            time.sleep(0.02)


def post_request(worker: Worker, request: Any, environ: dict[str, Any], response: Any) -> None:
    """Gunicorn's hook for the end of a response."""
    if ENVIRON_KEY in environ:
        worker.wsgi.finish(environ, getattr(response, "status_code", None) or 500)


def _write_error(client: ClientSocket, status: int, reason: str, detail: str) -> None:
    """Send a JSON error, in place of gunicorn's HTML page, for a request that gunicorn rejects."""
    error_class = {414: TooLarge, 431: TooLarge, 500: SessionsError}.get(status, InvalidRequest)
    body = encode(error_class(f"{detail or reason}.").as_json())
    head = (
        f"HTTP/1.1 {status} {reason}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    log.info("- - %d %s", status, error_class.code)
    client.sendall(head.encode() + body)
