"""Writing results, errors and a reply's events as HTTP responses."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import chain, islice
from typing import Any

from bottle import response

from sessions import errors
from sessions.engine.base import Delta
from sessions.params.validation import Fields
from sessions.records import Reply
from sessions.reply.events import Replayed, ReplyEvents, Started
from sessions.reply.plan import Plan
from sessions.web.http.context import current_request
from sessions.web.http.errors import public_error, status_of
from sessions.web.http.framing import Event, Framing
from sessions.web.http.json_writer import in_chunks, json_pieces

PING_SECONDS = 5
"""The longest silence in a stream. Until the first ping, an error still gets its HTTP status."""


JsonBody = Mapping[str, object] | list[Mapping[str, object]]


class Formatter(ABC):
    """Writes one reply in an API's format, either whole or as a stream."""

    def start(self, plan: Plan) -> None:  # noqa: B027
        """Learn the prompt and the model, before the first delta."""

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
        return [current_request().api.error_body(error)]


def present(**fields: object) -> dict[str, object]:
    """The fields that are not empty."""
    return {name: value for name, value in fields.items() if value}


def encode(body: JsonBody) -> bytes:
    return b"".join(json_pieces(body))


def json_reply(body: JsonBody) -> bytes:
    response.content_type = "application/json"
    return encode(body) + b"\n"


def with_ignored(body: Fields, result: Mapping[str, Any]) -> dict[str, Any]:
    """Add the names of the body's unknown fields, so that a typing error gets noticed."""
    if not (ignored := body.ignored()):
        return dict(result)
    return {**result, "ignored": ignored, **present(did_you_mean=body.suggestions())}


def reply_to(body: Fields, result: Mapping[str, Any]) -> bytes:
    return json_reply(with_ignored(body, result))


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
    return json_reply(current_request().api.error_body(known))


def send_reply(
    events: ReplyEvents,
    formatter: Formatter,
    *,
    stream: bool = False,
    on_error: Callable[[Exception], bytes] = error_reply,
    outlives_client: bool = False,
) -> Iterator[bytes]:
    """Send a reply as a stream or as one object. The headers go with the first bytes.

    `stream` holds until the `Started` event, and so decides whether a waiting request gets pings.
    """
    framing = current_request().api.framing
    is_open = False
    last_sent = time.monotonic()
    with closing(events):
        try:
            for event in events:
                to_send: Iterable[Event] = ()
                if isinstance(event, Delta):
                    to_send = formatter.delta(event)
                elif isinstance(event, Started):
                    stream = event.plan.params.stream
                    formatter.start(event.plan)
                elif isinstance(event, Replayed):
                    stream = event.reply.stream
                elif isinstance(event, Reply):
                    current_request().reply = event
                    if not stream:
                        yield from json_chunks(formatter.whole(event))
                        return
                    to_send = formatter.last(event)
                elif stream and time.monotonic() - last_sent >= PING_SECONDS:
                    to_send = [framing.ping]
                for data in _encode_events(framing, to_send):
                    if not is_open:
                        _set_stream_headers(framing)
                        is_open = True
                    last_sent = time.monotonic()
                    yield data
        except GeneratorExit:
            if outlives_client:
                _run_to_end(events)
            raise
        except Exception as error:
            if is_open:
                yield from _encode_events(framing, formatter.failure(_recorded(error)))
            else:
                yield on_error(error)


def _set_stream_headers(framing: Framing) -> None:
    response.content_type = framing.content_type
    response.set_header("Cache-Control", "no-cache")
    response.set_header("X-Accel-Buffering", "no")  # Otherwise nginx holds events back.


def _run_to_end(events: ReplyEvents) -> None:
    with suppress(errors.SessionsError, errors.ClientDisconnected):
        for event in events:
            if isinstance(event, Reply):
                current_request().reply = event


def _encode_events(framing: Framing, events: Iterable[Event]) -> Iterator[bytes]:
    return in_chunks(chain.from_iterable(map(framing.pieces, events)))


def _recorded(error: Exception) -> errors.SessionsError:
    """The error for the client, whose code also goes into the request's log line."""
    known = public_error(error)
    current_request().error = known.code
    return known
