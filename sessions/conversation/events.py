"""The events of a reply in the making, on their way up to a route."""

from collections.abc import Generator
from dataclasses import dataclass

from sessions.conversation.records import Reply
from sessions.engine.base import Delta, Waiting


@dataclass(frozen=True)
class Started:
    """The request is good, and its defaults say whether it is streamed."""

    stream: bool


Progress = Waiting | Started | Delta

Generating = Generator[Progress, None, Reply]

Events = Generator[Progress | Reply, None, None]
"""Ends with a `Reply` or raises. Closing it earlier frees the model and stores nothing."""
