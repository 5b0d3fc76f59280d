"""Turning results, errors and a turn's events into HTTP."""

import json
import logging
import select
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress

from bottle import request, response

from sessions import errors
from sessions.conversation.events import Events, Started
from sessions.conversation.locks import ClientGone, Gone
from sessions.conversation.records import Reply
from sessions.engine.base import Delta
from sessions.web.http.context import current_request
from sessions.web.http.errors import describe_error, status_of

log = logging.getLogger(__name__)

PING_SECONDS = 5
"""How long a stream stays silent. Until its first ping, an error can still have its status."""

Event = Mapping[str, object] | bytes
"""An object for a `data:` line, or a whole server-sent event."""
Whole = Mapping[str, object] | list[Mapping[str, object]]


class Formatter(ABC):
    """How a dialect writes one request's reply."""

    @abstractmethod
    def whole(self, reply: Reply) -> Whole: ...

    def delta(self, delta: Delta) -> Iterable[Event]:
        return ()

    def last(self, reply: Reply) -> Iterable[Event]:
        """What ends a stream."""
        whole = self.whole(reply)
        return whole if isinstance(whole, list) else [whole]

    def failure(self, error: errors.SessionsError) -> Iterable[Event]:
        """What ends a stream that fails after its headers have left."""
        return [describe_error(error, request.path)]


def encode(body: Whole) -> bytes:
    return json.dumps(body, ensure_ascii=False).encode(errors="replace")


def json_reply(body: Whole) -> bytes:
    response.content_type = "application/json"
    return encode(body) + b"\n"


def error_reply(error: Exception) -> bytes:
    known = _explained(error)
    response.status = status_of(known)
    if isinstance(known, errors.Busy):
        response.set_header("Retry-After", "1")
    if isinstance(known, errors.Unauthorized):
        response.set_header("WWW-Authenticate", "Bearer")
    return json_reply(describe_error(known, request.path))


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
    formatter: Formatter,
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
                    current_request().reply = event
                if isinstance(event, Reply) and not stream:
                    body = json_reply(formatter.whole(event))
                    response.content_length = len(body)
                    yield body
                    return
                if isinstance(event, Reply):
                    data = _sent(formatter.last(event))
                elif isinstance(event, Delta):
                    data = _sent(formatter.delta(event))
                elif stream and time.monotonic() - last_sent >= PING_SECONDS:
                    data = b": ping\n\n"
                else:
                    data = b""
                if not data:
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
                        current_request().reply = event
            raise
        except Exception as error:
            yield _sent(formatter.failure(_explained(error))) if opened else fail(error)


def server_event(body: Mapping[str, object]) -> bytes:
    # ASCII, as some clients also split lines at U+2028 and the like.
    return b"data: %s\n\n" % json.dumps(body).encode()


def _sent(events: Iterable[Event]) -> bytes:
    return b"".join(each if isinstance(each, bytes) else server_event(each) for each in events)


def _explained(error: Exception) -> errors.SessionsError:
    known = explained(error)
    current_request().error = known.code
    return known


def explained(error: Exception) -> errors.SessionsError:
    if isinstance(error, errors.SessionsError):
        known = error
    elif isinstance(error, ClientGone):  # One that closed only its sending side can still read it.
        known = errors.InvalidRequest("The client closed its connection, so nothing was stored.")
    else:
        # Without the exception's own text, which may quote a message.
        place = "".join(traceback.format_tb(error.__traceback__))
        log.error("A request failed with %s:\n%s", type(error).__name__, place.rstrip())
        known = errors.SessionsError("The service failed on this request. Its log has the cause.")
    return known
