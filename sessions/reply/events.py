"""The events of a reply in progress, on their way from the engine up to a route."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from sessions.engine.base import Delta, Finished, Request, Waiting
from sessions.records import Reply


@dataclass(frozen=True)
class Started:
    """The request is valid and holds its lock. `stream` may come from the stored settings."""

    stream: bool
    replayed_id: int | None = None
    """For a retry: the id of the stored reply, which the next events repeat."""


CompletionEvent = Waiting | Delta | Finished
CompletionEvents = Iterator[CompletionEvent]
"""What the engine yields, and so does each stage on top of it: a `Finished` for each completion."""

Generate = Callable[[Request], CompletionEvents]
"""Submits a request to the engine."""

ReplyEvents = Generator[Waiting | Started | Delta | Reply, None, None]
"""What a route gets. It ends with a `Reply` or raises. Closing it early cancels the reply."""
