"""A turn that goes on through its tool calls, until the model answers."""

from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256

from sessions.client._errors import Diverged, InvalidRequest
from sessions.client._functions import Functions
from sessions.client._paths import fetch_pages
from sessions.client._records import Delta, Json, Reply
from sessions.client._transport import Key, Transport
from sessions.client._turn import Turn

_FIRST_ROUND_ONLY = (
    *("query", "images", "name", "speaker", "metadata", "pinned", "reply_prefix", "tool_choice"),
    *("if_last", "if_updated", "if_version"),
)


class ToolLoop:
    """It is read like a `Turn`. With the caller's key, each step has a key that follows from it.

    So after a crash, the same call replays the rounds that were stored, and goes on from there.
    """

    def __init__(
        self,
        transport: Transport,
        path: str,
        start_turn: Callable[[Json, Key], Turn],
        fields: Json,
        key: Key,
        functions: Functions,
        max_rounds: int,
    ) -> None:
        if fields.get("tools") is not None:
            raise InvalidRequest("Give either functions or tools.")
        if max_rounds < 1:
            raise InvalidRequest("max_rounds should be at least 1.")
        self._transport, self._path, self._start_turn = transport, path, start_turn
        self._key, self._functions, self._max_rounds = key, functions, max_rounds
        fields = fields | {"tools": functions.tools, "remember_tools": True}
        self._later_fields = {k: v for k, v in fields.items() if k.lower() not in _FIRST_ROUND_ONLY}
        self._turn = start_turn(fields, key)
        self._round = 0
        self.reply: Reply | None = None

    async def collect(self) -> Reply:
        while not self.reply:
            with suppress(Diverged):  # Harmless here: the caller has seen none of the earlier text.
                await self.next_delta(with_reasoning=False)
        return self.reply

    async def next_delta(self, *, with_reasoning: bool) -> Delta | None:
        while not self.reply:
            if delta := await self._turn.next_delta(with_reasoning=with_reasoning):
                return delta
            if not (reply := self._turn.reply):  # The turn was abandoned.
                break
            if reply.tool_calls and self._round < self._max_rounds:
                await self._run_calls(reply)
                self._round += 1
                choice = {"tool_choice": "none"} if self._round == self._max_rounds else {}
                self._turn = self._start_turn(
                    self._later_fields | choice, self._key_of(self._round)
                )
            else:
                self.reply = reply
        return None

    async def abandon(self) -> None:
        await self._turn.abandon()

    async def _run_calls(self, reply: Reply) -> None:
        answered = set() if self._key is None else await self._answered(reply)
        for call in reply.tool_calls:
            if call["id"] not in answered:
                result = await self._functions.result_of(call)
                message = {"role": "tool", "tool_call_id": call["id"], "content": result}
                path, key = f"{self._path}/messages", self._key_of(call["id"])
                await self._transport.call("POST", path, {"messages": [message]}, key)

    async def _answered(self, reply: Reply) -> set[str | None]:
        path, after = f"{self._path}/messages", str(reply.reply_id)
        later = await fetch_pages(self._transport, path, "messages", None, after=after)
        return {message.get("tool_call_id") for message in later}

    def _key_of(self, step: object) -> Key:
        return (
            None
            if self._key is None
            else sha256(ascii((str(self._key), step)).encode()).hexdigest()
        )
