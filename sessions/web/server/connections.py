"""Gunicorn hooks for a client's socket: unread request bodies and malformed requests."""

import logging
import socket
from contextlib import suppress
from typing import Any

from gunicorn import util
from gunicorn.http.errors import ParseException

from sessions.errors import InvalidRequest, SessionsError, TooLarge
from sessions.web.http.context import ENVIRON_KEY
from sessions.web.http.json_body import body_chunks, has_body
from sessions.web.http.streaming import encode

log = logging.getLogger(__name__)

_DISCARD_SECONDS = 2


def post_request(worker: Any, request: Any, environ: dict[str, Any], response: Any) -> None:
    """After a response: drain an unread body or close the connection, then log the request."""
    context = environ.get(ENVIRON_KEY)
    if not context:
        return
    # Gunicorn would wait for the rest of an unread body, on a thread that /health may need.
    # So only a request that counts against the thread limit may drain its body.
    body_consumed = not has_body(environ) or (context.counted and _discard_body(environ))
    if response.should_close() or not body_consumed:
        request.force_close()  # Otherwise a late body would be parsed as the next request.
        _stop_reading(environ["gunicorn.socket"])
    worker.wsgi.finish(environ, getattr(response, "status_code", None) or 500)


def _discard_body(environ: dict[str, Any]) -> bool:
    """Read and drop the rest of the body. Returns whether its end was reached.

    Some clients read an error response only after they have sent their whole request.
    """
    with suppress(OSError, ParseException):
        environ["gunicorn.socket"].settimeout(_DISCARD_SECONDS)
        for _ in body_chunks(environ, _DISCARD_SECONDS):
            pass
        return True
    return False


def _stop_reading(connection: socket.socket) -> None:
    """Keep gunicorn's accept loop from blocking for up to two seconds until this client closes."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RD)


def write_error(connection: socket.socket, status: int, reason: str, detail: str) -> None:
    """Send a JSON error, in place of gunicorn's HTML page, for a request that gunicorn rejects."""
    error_class = {414: TooLarge, 431: TooLarge, 500: SessionsError}.get(status, InvalidRequest)
    body = encode(error_class(f"{detail or reason}.").as_json())
    head = (
        f"HTTP/1.1 {status} {reason}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    log.info("- - %d %s", status, error_class.code)
    util.write_nonblock(connection, head.encode() + body)
    _stop_reading(connection)
