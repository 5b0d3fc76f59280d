"""Turning results, errors and a turn's events into HTTP."""

import json
import logging
import select
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress

from bottle import request, response

from sessions import errors
from sessions.conversation.conversations import Events, Started
from sessions.conversation.records import Reply
from sessions.conversation.turns import ClientGone, Gone
from sessions.engine.generator import Delta
from sessions.web.visits import visit

log = logging.getLogger(__name__)

PING_SECONDS = 5
"""How long a stream stays silent. Until its first ping, an error can still have its status."""

_STATUSES = {
    errors.InvalidRequest: 400,
    errors.Unsupported: 400,
    errors.ContextExceeded: 400,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.MethodNotAllowed: 405,
    errors.Conflict: 409,
    errors.TooLarge: 413,
    errors.KeyReused: 422,
    errors.ConversationBusy: 429,
    errors.Busy: 503,
    errors.DiskFull: 507,
    errors.SessionsError: 500,
}


def encode(body: Mapping[str, object]) -> bytes:
    return json.dumps(body, ensure_ascii=False).encode(errors="replace")


def json_reply(body: Mapping[str, object]) -> bytes:
    response.content_type = "application/json"
    return encode(body) + b"\n"


def error_reply(error: Exception) -> bytes:
    known = _explained(error)
    response.status = next(status for kind, status in _STATUSES.items() if isinstance(known, kind))
    if isinstance(known, errors.Busy):
        response.set_header("Retry-After", "1")
    if isinstance(known, errors.Unauthorized):
        response.set_header("WWW-Authenticate", "Bearer")
    return json_reply(known.as_json())


def client_watch() -> Gone:
    """Tells at once that the client has closed, with nothing written to it."""
    connection = request.environ.get("gunicorn.socket")
    if connection is None or not hasattr(select, "POLLRDHUP"):
        return lambda: False

    def gone() -> bool:
        poller = select.poll()  # A new one each time, as several threads ask.
        try:
            poller.register(connection, select.POLLRDHUP)
        except ValueError:  # Closed on our side.
            return True
        return bool(poller.poll(0))

    return gone


def answer(
    events: Events,
    describe: Callable[[Reply], Mapping[str, object]],
    *,
    stream: bool,
    fail: Callable[[Exception], bytes] = error_reply,
    detached: bool = False,
) -> Iterator[bytes]:
    """Send a turn as server-sent events or as one object. Headers leave with the first bytes.

    A `detached` turn runs to its end even if the client leaves.
    """
    opened, last_sent = False, time.monotonic()
    with closing(events):
        try:
            for event in events:
                if isinstance(event, Started):
                    stream = event.stream
                if isinstance(event, Reply):
                    visit().reply = event
                if isinstance(event, Reply) and not stream:
                    body = json_reply(describe(event))
                    response.content_length = len(body)
                    yield body
                    return
                if isinstance(event, Reply):
                    data = _event({**describe(event), "done": True})
                elif isinstance(event, Delta):
                    data = _event({"delta": event.text})
                elif stream and time.monotonic() - last_sent >= PING_SECONDS:
                    data = b": ping\n\n"
                else:
                    continue
                if not opened:
                    response.content_type = "text/event-stream; charset=utf-8"
                    response.set_header("Cache-Control", "no-cache")
                    response.set_header("X-Accel-Buffering", "no")  # Or nginx holds events back.
                opened, last_sent = True, time.monotonic()
                yield data
        except GeneratorExit:
            with suppress(errors.SessionsError, ClientGone):
                for event in events if detached else ():
                    if isinstance(event, Reply):
                        visit().reply = event
            raise
        except Exception as error:
            yield _event({**_explained(error).as_json(), "done": True}) if opened else fail(error)


def _event(body: Mapping[str, object]) -> bytes:
    # ASCII, as some clients also split lines at U+2028 and the like.
    return b"data: %s\n\n" % json.dumps(body).encode()


def _explained(error: Exception) -> errors.SessionsError:
    if isinstance(error, errors.SessionsError):
        known = error
    elif isinstance(error, ClientGone):  # One that closed only its sending side can still read it.
        known = errors.InvalidRequest("The client closed its connection, so nothing was stored.")
    else:
        # Without the exception's own text, which may quote a message.
        place = "".join(traceback.format_tb(error.__traceback__))
        log.error("A request failed with %s:\n%s", type(error).__name__, place.rstrip())
        known = errors.SessionsError("The service failed on this request. Its log has the cause.")
    visit().error = known.code
    return known
