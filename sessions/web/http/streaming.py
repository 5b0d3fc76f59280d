"""Writing results, errors and a reply's events as HTTP responses."""

import select
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import chain, islice
from typing import NamedTuple

from bottle import request, response

from sessions import errors
from sessions.conversation.queue.places import ClientDisconnected
from sessions.engine.base import Delta
from sessions.engine.cancellation import DisconnectCheck
from sessions.records import Reply
from sessions.reply.events import ReplyEvents, Started
from sessions.web.api.profiles import profile_of
from sessions.web.http.context import current_request
from sessions.web.http.errors import public_error, status_of
from sessions.web.http.json_writer import in_chunks, json_pieces

PING_SECONDS = 5
"""The longest silence in a stream. Until the first ping, an error still gets its HTTP status."""


class NamedEvent(NamedTuple):
    """A server-sent event with an `event:` line."""

    name: str
    data: Mapping[str, object]


Event = Mapping[str, object] | NamedEvent | bytes
"""An object for a `data:` line, with or without a name, or a complete server-sent event."""
JsonBody = Mapping[str, object] | list[Mapping[str, object]]


class Formatter(ABC):
    """Writes one reply in an API's format, either whole or as server-sent events."""

    @abstractmethod
    def whole(self, reply: Reply) -> JsonBody:
        """The body of a reply that is not streamed."""

    def delta(self, delta: Delta) -> Iterable[Event]:
        """The events for one more piece of a streamed reply."""
        return ()

    def last(self, reply: Reply) -> Iterable[Event]:
        """The events that end a stream."""
        whole = self.whole(reply)
        return whole if isinstance(whole, list) else [whole]

    def failure(self, error: errors.SessionsError) -> Iterable[Event]:
        """The events that end a stream which fails after its headers were sent."""
        return [profile_of(request.path).error_body(error)]


def present(**fields: object) -> dict[str, object]:
    """The fields that are not empty."""
    return {name: value for name, value in fields.items() if value}


def encode(body: JsonBody) -> bytes:
    return b"".join(json_pieces(body))


def json_reply(body: JsonBody) -> bytes:
    response.content_type = "application/json"
    return encode(body) + b"\n"


def json_chunks(body: JsonBody) -> Iterator[bytes]:
    """For a body that may hold many logprobs. A large one is encoded while it is sent."""
    response.content_type = "application/json"
    chunks = in_chunks(json_pieces(body, after="\n"))
    first_two = list(islice(chunks, 2))
    if len(first_two) == 1:
        response.content_length = len(first_two[0])
    return chain(first_two, chunks)


def error_reply(error: Exception) -> bytes:
    known = _recorded(error)
    response.status = status_of(known)
    if isinstance(known, errors.Busy):
        response.set_header("Retry-After", "1")
    if isinstance(known, errors.Unauthorized):
        response.set_header("WWW-Authenticate", "Bearer")
    return json_reply(profile_of(request.path).error_body(known))


def disconnect_check() -> DisconnectCheck:
    """A check of the current request's connection, which needs no write to notice a close."""
    connection = request.environ.get("gunicorn.socket")
    if connection is None or not hasattr(select, "POLLRDHUP"):
        return lambda: False

    def is_disconnected() -> bool:
        poller = select.poll()  # Several threads call this, and a poller is not thread-safe.
        try:
            poller.register(connection, select.POLLRDHUP)
        except ValueError:  # We have closed the socket ourselves.
            return True
        return bool(poller.poll(0))

    return is_disconnected


def send_reply(
    events: ReplyEvents,
    formatter: Formatter,
    *,
    stream: bool = False,
    on_error: Callable[[Exception], bytes] = error_reply,
    outlives_client: bool = False,
) -> Iterator[bytes]:
    """Send a reply as server-sent events or as one object. The headers go with the first bytes.

    `stream` holds until the `Started` event, and so decides whether a waiting request gets pings.
    """
    is_open = False
    last_sent = time.monotonic()
    with closing(events):
        try:
            for event in events:
                to_send: Iterable[Event] = ()
                if isinstance(event, Delta):
                    to_send = formatter.delta(event)
                elif isinstance(event, Started):
                    stream = event.stream
                elif isinstance(event, Reply):
                    current_request().reply = event
                    if not stream:
                        yield from json_chunks(formatter.whole(event))
                        return
                    to_send = formatter.last(event)
                elif stream and time.monotonic() - last_sent >= PING_SECONDS:
                    to_send = [b": ping\n\n"]
                for data in _encode_events(to_send):
                    if not is_open:
                        _set_stream_headers()
                        is_open = True
                    last_sent = time.monotonic()
                    yield data
        except GeneratorExit:
            if outlives_client:
                _run_to_end(events)
            raise
        except Exception as error:
            if is_open:
                yield from _encode_events(formatter.failure(_recorded(error)))
            else:
                yield on_error(error)


def _set_stream_headers() -> None:
    response.content_type = "text/event-stream; charset=utf-8"
    response.set_header("Cache-Control", "no-cache")
    response.set_header("X-Accel-Buffering", "no")  # Otherwise nginx holds events back.


def _run_to_end(events: ReplyEvents) -> None:
    with suppress(errors.SessionsError, ClientDisconnected):
        for event in events:
            if isinstance(event, Reply):
                current_request().reply = event


def _encode_events(events: Iterable[Event]) -> Iterator[bytes]:
    return in_chunks(chain.from_iterable(map(_event_pieces, events)))


def _event_pieces(event: Event) -> Iterable[bytes]:
    if isinstance(event, bytes):
        return [event]
    name_line = f"event: {event.name}\n" if isinstance(event, NamedEvent) else ""
    data = event.data if isinstance(event, NamedEvent) else event
    # ASCII, because some clients also split lines at U+2028 and the like.
    return json_pieces(data, before=f"{name_line}data: ", after="\n\n", ensure_ascii=True)


def _recorded(error: Exception) -> errors.SessionsError:
    """The error for the client, whose code also goes into the request's log line."""
    known = public_error(error)
    current_request().error = known.code
    return known
