"""The websocket server for ExLlamaV2's protocol: handshake checks, limits and shutdown."""

import math
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import cast
from weakref import WeakSet

from websockets.http11 import Request, Response
from websockets.sync.server import ServerConnection, serve

from sessions.conversation.queue.fair_limit import FairLimit
from sessions.engine.base import Lane
from sessions.errors import Busy, SessionsError, Unauthorized
from sessions.web.api.exllama_ws.connection import Connection, RunningInfers
from sessions.web.app import Application
from sessions.web.http.auth import is_loopback
from sessions.web.http.context import RequestContext
from sessions.web.http.errors import status_of
from sessions.web.http.streaming import encode
from sessions.web.server.client_socket import HEADER_SECONDS, ClientSocket
from sessions.web.server.connections import Acceptor, ClientLimit

_CLOSE_SECONDS = 2


class WebsocketServer:
    """Listens on the websocket port, and checks each handshake as an HTTP request is checked."""

    def __init__(self, listener: socket.socket, app: Application) -> None:
        """Start accepting connections. Handshakes get 503 until the model has loaded."""
        self._app = app
        self._record = partial(app.record, "WS")
        self._running = RunningInfers()
        self._connections: WeakSet[Connection] = WeakSet()
        self._accepted: dict[ClientSocket, ServerConnection] = {}
        self._open = FairLimit(app.capacity.websockets, app.capacity.reserved_websockets)
        self._lock = threading.Lock()
        self.address = listener.getsockname()
        self._server = serve(
            self._serve,
            sock=listener,
            process_request=self._check_handshake,
            compression=None,
            server_header=None,
            max_size=app.settings.max_body_bytes,
            max_queue=1,
            open_timeout=HEADER_SECONDS,
            ping_timeout=60,
            close_timeout=_CLOSE_SECONDS,
        )
        # Not the library's `serve_forever`, which has no limit and ends when `accept` fails.
        limit = ClientLimit(app.capacity.websocket_connections, "websocket connections")
        self._acceptor = Acceptor(listener, limit, self._connect)

    @property
    def url(self) -> str:
        ip, port = self.address[:2]
        return f"ws://[{ip}]:{port}" if ":" in ip else f"ws://{ip}:{port}"

    def close(self) -> None:
        """Call once no reply is in progress. It does not wait for stalled clients."""
        self._acceptor.stop()
        with self._lock:
            threads = [_in_background(handler.close) for handler in self._connections]
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in threads:
            thread.join(deadline - time.monotonic())

    def close_unauthorized(self) -> None:
        """Close each websocket whose API key has been removed, or given to another name."""
        with self._lock:
            connections = list(self._accepted.values())
        for connection in connections:
            with suppress(Unauthorized):
                owner = self._app.access.owner(_header(connection, "Authorization"))
                if owner == connection.username:
                    continue
            _in_background(partial(connection.close, 1008, "The API key is no longer valid."))

    def _connect(self, client: ClientSocket) -> None:
        # The library reads only once data has arrived, and times the handshake itself.
        client.expect(math.inf)
        client.waiting_for = select.POLLIN
        try:
            self._server.handler(cast(socket.socket, client), client.address)
        finally:
            with self._lock:
                if connection := self._accepted.pop(client, None):
                    self._open.remove(Lane(connection.username))

    def _check_handshake(self, connection: ServerConnection, request: Request) -> Response | None:
        client = cast(ClientSocket, connection.socket)
        host, origin = _header(connection, "Host"), _header(connection, "Origin")
        context = RequestContext()
        access = self._app.access
        service = self._app.service
        try:
            on_loopback = is_loopback(connection.local_address[0])
            access.check(host or None, origin or None, on_loopback=on_loopback)
            with self._lock:  # So that `close_unauthorized` cannot miss this connection.
                context.owner = access.owner(_header(connection, "Authorization"))
                connection.username = context.owner
                if not self._open.has_room(Lane(context.owner)):
                    count = self._open.total
                    raise Busy(f"{count} websockets are open already. Try again shortly.")
                self._open.add(Lane(context.owner))
                self._accepted[client] = connection
            if service is None:
                raise Busy("The model is still loading. Try again shortly.")
            if service.pool.shutdown.has_begun:
                raise Busy("The service is stopping. Try again shortly.")
        except SessionsError as error:
            context.error = error.code
            self._record("handshake", status_of(error), context)
            return _rejection(connection, error)
        client.waiting_for = 0  # An open websocket may be idle for as long as it likes.
        return None

    def _serve(self, connection: ServerConnection) -> None:
        service = self._app.service
        assert service
        handler = Connection(connection, connection.username, service, self._running, self._record)
        with self._lock:
            self._connections.add(handler)
        handler.serve()


def _header(connection: ServerConnection, name: str) -> str:
    assert connection.request
    return ",".join(connection.request.headers.get_all(name))


def _rejection(connection: ServerConnection, error: SessionsError) -> Response:
    response = connection.respond(status_of(error), encode(error.as_json()).decode() + "\n")
    del response.headers["Content-Type"]
    response.headers["Content-Type"] = "application/json"
    if isinstance(error, Busy):
        response.headers["Retry-After"] = "1"
    if isinstance(error, Unauthorized):
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _in_background(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="websocket", daemon=True)
    thread.start()
    return thread
