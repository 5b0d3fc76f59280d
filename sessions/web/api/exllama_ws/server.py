"""The websocket server for ExLlamaV2's protocol: handshake checks, limits and shutdown."""

import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

from websockets.http11 import Request, Response
from websockets.sync.server import ServerConnection, serve

from sessions.errors import Busy, SessionsError, Unauthorized
from sessions.web.api.exllama_ws.connection import Connection, RunningInfers
from sessions.web.app import SOCKET_TIMEOUT_SECONDS, Application
from sessions.web.http.auth import is_loopback
from sessions.web.http.context import RequestContext
from sessions.web.http.errors import status_of
from sessions.web.http.streaming import encode

MAX_CONNECTIONS = 128
"""Each connection takes three threads and four file descriptors."""

_MAX_PENDING_REJECTIONS = 32  # Beyond this many, connections are closed without a response.
_CLOSE_SECONDS = 2


class WebsocketServer:
    """Listens on the websocket port, and checks each handshake as an HTTP request is checked."""

    def __init__(self, listener: socket.socket, app: Application) -> None:
        """Start accepting connections. Handshakes get 503 until the model has loaded."""
        self._app = app
        self._record = partial(app.record, "WS")
        self._running = RunningInfers()
        self._connections: WeakSet[Connection] = WeakSet()
        self._lock = threading.Lock()
        self.address = listener.getsockname()
        self._server = serve(
            self._serve,
            sock=listener,
            create_connection=self._connect,  # type: ignore[arg-type]
            process_request=self._check_handshake,
            compression=None,
            server_header=None,
            max_size=app.settings.max_body_bytes,
            max_queue=1,
            ping_timeout=60,
            close_timeout=_CLOSE_SECONDS,
        )
        _in_background(self._server.serve_forever)  # Its handler threads are daemons too.

    @property
    def url(self) -> str:
        ip, port = self.address[:2]
        return f"ws://[{ip}]:{port}" if ":" in ip else f"ws://{ip}:{port}"

    def close(self) -> None:
        """Call once no reply is in progress. It does not wait for stalled clients."""
        _in_background(partial(self._server.shutdown, close_connections=False))
        with self._lock:
            threads = [_in_background(handler.close) for handler in self._connections]
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in threads:
            thread.join(deadline - time.monotonic())

    def _connect(self, sock: socket.socket, *args: Any, **options: Any) -> ServerConnection:
        if len(self._server.handler_threads) > MAX_CONNECTIONS + _MAX_PENDING_REJECTIONS:
            raise ConnectionRefusedError
        # This limits only sending, because the library polls before it reads.
        sock.settimeout(SOCKET_TIMEOUT_SECONDS)
        return ServerConnection(sock, *args, **options)

    def _check_handshake(self, connection: ServerConnection, request: Request) -> Response | None:
        host, origin, authorization = (
            ",".join(request.headers.get_all(name)) for name in ("Host", "Origin", "Authorization")
        )
        context = RequestContext()
        access = self._app.access
        service = self._app.service
        try:
            on_loopback = is_loopback(connection.local_address[0])
            access.check(host or None, origin or None, on_loopback=on_loopback)
            connection.username = context.owner = access.owner(authorization)
            if len(self._server.handler_threads) > MAX_CONNECTIONS:
                raise Busy(f"{MAX_CONNECTIONS} websockets are open already. Try again shortly.")
            if service is None:
                raise Busy("The model is still loading. Try again shortly.")
            if not service.engine.accepting:
                raise Busy("The service is stopping. Try again shortly.")
        except SessionsError as error:
            context.error = error.code
            self._record("handshake", status_of(error), context)
            return _rejection(connection, error)
        return None

    def _serve(self, connection: ServerConnection) -> None:
        service = self._app.service
        assert service
        handler = Connection(connection, connection.username, service, self._running, self._record)
        with self._lock:
            self._connections.add(handler)
        handler.serve()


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
