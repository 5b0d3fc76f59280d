"""How the events of a streamed reply are written."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from sessions.web.http.json_writer import json_pieces


class NamedEvent(NamedTuple):
    """A server-sent event with an `event:` line."""

    name: str
    data: Mapping[str, object]


Event = Mapping[str, object] | NamedEvent | bytes
"""An object, with or without a name, or bytes that are framed already."""


class Framing(NamedTuple):
    content_type: str
    ping: bytes
    pieces: Callable[[Event], Iterable[bytes]]


def _server_sent(event: Event) -> Iterable[bytes]:
    if isinstance(event, bytes):
        return [event]
    name_line = f"event: {event.name}\n" if isinstance(event, NamedEvent) else ""
    data = event.data if isinstance(event, NamedEvent) else event
    # ASCII, because some clients also split lines at U+2028 and the like.
    return json_pieces(data, before=f"{name_line}data: ", after="\n\n", ensure_ascii=True)


SERVER_SENT_EVENTS = Framing("text/event-stream; charset=utf-8", b": ping\n\n", _server_sent)


def _line(event: Event) -> Iterable[bytes]:
    assert isinstance(event, Mapping)
    return json_pieces(event, after="\n", ensure_ascii=True)


JSON_LINES = Framing("application/x-ndjson", b" ", _line)
"""A ping is a space before the next object, as some clients fail on an empty line."""
