"""What happens on a client's socket outside the application: unread bodies, malformed requests."""

import logging
import socket
from collections import deque
from contextlib import suppress
from typing import Any

from gunicorn import util
from gunicorn.http.errors import ParseException

from sessions.errors import InvalidRequest, SessionsError, TooLarge
from sessions.web.http.context import ENVIRON_KEY
from sessions.web.http.json_body import body_parts, has_body
from sessions.web.http.streaming import encode

log = logging.getLogger(__name__)

_DISCARD_SECONDS = 2


def post_request(worker: Any, request: Any, environ: dict[str, Any], response: Any) -> None:
    if not (ended := environ.get(ENVIRON_KEY)):
        return
    # Gunicorn would wait for the rest of an unread body, on a thread that /health may need.
    is_whole = not has_body(environ) or (ended.counted and _discard_body(environ))
    if response.should_close() or not is_whole:
        request.force_close()  # Or a body that comes late is read as the next request.
        _stop_reading(environ["gunicorn.socket"])
    worker.wsgi.finish(environ, getattr(response, "status_code", None) or 500)


def _discard_body(environ: dict[str, Any]) -> bool:
    """Some clients read a refusal only once they have sent everything."""
    with suppress(OSError, ParseException):
        environ["gunicorn.socket"].settimeout(_DISCARD_SECONDS)
        deque(body_parts(environ, _DISCARD_SECONDS), maxlen=0)
        return True
    return False


def _stop_reading(connection: socket.socket) -> None:
    """Or the accept loop waits up to two seconds for this client to close, and everyone with it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RD)


def write_error(connection: socket.socket, status: int, reason: str, detail: str) -> None:
    """Takes the place of gunicorn's HTML page for requests that never reach the application."""
    kind = {414: TooLarge, 431: TooLarge, 500: SessionsError}.get(status, InvalidRequest)
    body = encode(kind(f"{detail or reason}.").as_json())
    head = (
        f"HTTP/1.1 {status} {reason}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    log.info("- - %d %s", status, kind.code)
    util.write_nonblock(connection, head.encode() + body)
    _stop_reading(connection)
