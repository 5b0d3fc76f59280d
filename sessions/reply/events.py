"""The events of a reply in progress, on their way from the engine up to a route."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass

from sessions.engine.base import Delta, Finished, Request, Waiting
from sessions.records import Reply
from sessions.reply.plan import Plan


@dataclass(frozen=True)
class Started:
    """The request is valid, and its model is about to generate."""

    plan: Plan


@dataclass(frozen=True)
class Replayed:
    """In place of `Started`, for a retry: the next events repeat this stored reply."""

    reply: Reply


CompletionEvent = Waiting | Delta | Finished
CompletionEvents = Iterator[CompletionEvent]
"""What the engine yields, and so does each layer on top of it: a `Finished` for each completion."""

Submit = Callable[[Request], Iterable[CompletionEvent]]
"""Submits a request to the engine."""

ReplyEvents = Generator[Waiting | Started | Replayed | Delta | Reply, None, None]
"""What a route gets. It ends with a `Reply` or raises. Closing it early cancels the reply."""


def replay(reply: Reply) -> ReplyEvents:
    """The events of a stored reply, for a retry."""
    finished = reply.finished
    yield Replayed(reply)
    if reply.stream:
        if finished.reasoning:
            yield Delta("", reasoning=finished.reasoning)
        if finished.text:
            yield Delta(finished.text, logprobs=finished.logprobs)
        for call in finished.tool_calls:
            yield Delta("", tool_call=call)
    yield reply
