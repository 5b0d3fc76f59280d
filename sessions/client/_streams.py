"""A turn's text as something to loop over."""

from collections.abc import AsyncIterator, Iterator
from typing import Self

from sessions.client._modes import Asynchronous, Blocking, run_blocking, operation
from sessions.client._records import Reply
from sessions.client._turn import Turn


class BaseStream:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    @property
    def reply(self) -> Reply:
        """The whole reply, once the loop has run to its end."""
        if self._turn.reply is None:
            raise RuntimeError("A stream has its reply only once it was read to its end.")
        return self._turn.reply

    @operation
    async def close(self) -> None:
        """Cancel the turn, unless it is over. The server keeps it as far as it got."""
        await self._turn.abandon()


class Stream(BaseStream, Blocking):
    """The pieces of a reply's text. The loop starts the turn, and leaving it early cancels it."""

    def __iter__(self) -> Iterator[str]:
        with self:
            while (text := run_blocking(self._turn.next_text())) is not None:
                yield text

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(BaseStream, Asynchronous):
    """`Stream` for `async for`. After a `break`, only `async with` waits for the cancellation."""

    async def __aiter__(self) -> AsyncIterator[str]:
        async with self:
            while (text := await self._turn.next_text()) is not None:
                yield text

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
