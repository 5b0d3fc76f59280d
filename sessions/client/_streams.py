"""Iterators over a streamed reply."""

from collections.abc import AsyncIterator, Iterator
from typing import Self

from sessions.client._modes import Asynchronous, Blocking, operation, run_blocking
from sessions.client._records import Delta, Reply
from sessions.client._tool_loop import ToolLoop
from sessions.client._turn import Turn


class BaseStream:
    """The members that `Stream` and `AsyncStream` share."""

    def __init__(self, turn: Turn | ToolLoop) -> None:
        self._turn = turn

    @property
    def reply(self) -> Reply:
        """The whole reply, once the loop has run to its end."""
        if self._turn.reply is None:
            raise RuntimeError("A stream has its reply only once it was read to its end.")
        return self._turn.reply

    @operation
    async def close(self) -> None:
        """Cancel the turn if it is still running. The server stores the text so far."""
        await self._turn.abandon()


class Stream(BaseStream, Blocking):
    """A reply's text deltas. Iterating starts the turn, and leaving the loop early cancels it."""

    def __iter__(self) -> Iterator[str]:
        with self:
            while delta := run_blocking(self._turn.next_delta(with_reasoning=False)):
                yield delta.text

    def deltas(self) -> Iterator[Delta]:
        """Iterate over the reasoning as well as the text. Needs `reasoning="separate"`."""
        with self:
            while delta := run_blocking(self._turn.next_delta(with_reasoning=True)):
                yield delta

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(BaseStream, Asynchronous):
    """`Stream` for `async for`. After a `break`, only `async with` waits for the cancellation."""

    async def __aiter__(self) -> AsyncIterator[str]:
        async with self:
            while delta := await self._turn.next_delta(with_reasoning=False):
                yield delta.text

    async def deltas(self) -> AsyncIterator[Delta]:
        """Iterate over the reasoning as well as the text. Needs `reasoning="separate"`."""
        async with self:
            while delta := await self._turn.next_delta(with_reasoning=True):
                yield delta

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
