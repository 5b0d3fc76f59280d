"""A conversation on the server, with a method for each of its routes.

Each method is written once for both blocking and asyncio use (see `_modes`). Extra keyword
arguments are sent to the server as request fields.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from sessions.client._errors import InvalidRequest
from sessions.client._functions import Function, Functions
from sessions.client._modes import Asynchronous, Blocking, operation
from sessions.client._paths import fetch_pages, message_path, replace_surrogates, segment
from sessions.client._pictures import with_pictures
from sessions.client._records import Json, Message, Reply
from sessions.client._streams import AsyncStream, Stream
from sessions.client._tool_loop import ToolLoop
from sessions.client._transport import Key
from sessions.client._turn import Turn

if TYPE_CHECKING:
    from sessions.client._client import BaseClient

C = TypeVar("C")  # The conversation class, blocking or asyncio.
S = TypeVar("S")  # The stream class.

_MAX_ROUNDS = 5


class BaseConversation(Generic[C, S]):
    """The methods that `Conversation` and `AsyncConversation` share."""

    def __init__(self, client: "BaseClient[C, S, Any]", uuid: str | int) -> None:
        if uuid is None or uuid == "":
            raise InvalidRequest("uuid should be a non-empty string or an integer.")
        self.uuid = replace_surrogates(str(uuid))
        self._client = client
        self._transport = client._transport
        self._path = f"/sessions/{segment(self.uuid)}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.uuid!r}>"

    @operation
    async def say(
        self,
        /,
        query: str | None = None,
        *,
        functions: Iterable[Function] = (),
        max_rounds: int = _MAX_ROUNDS,
        idempotency_key: Key = None,
        **fields: Any,
    ) -> Reply:
        """Send a user message and return the reply. Without `query`, answer appended messages.

        `images` takes pictures, as paths or bytes.
        The model may call `functions`, for up to `max_rounds` rounds, before it has to answer.
        A call that repeats an `idempotency_key` stores nothing, and gets the first call's result.
        """
        return await self._chat(query, fields, idempotency_key, functions, max_rounds).collect()

    def stream(
        self,
        /,
        query: str | None = None,
        *,
        functions: Iterable[Function] = (),
        max_rounds: int = _MAX_ROUNDS,
        idempotency_key: Key = None,
        **fields: Any,
    ) -> S:
        """Like `say`, but stream the reply."""
        return self._client._stream(
            self._chat(query, fields, idempotency_key, functions, max_rounds)
        )

    @operation
    async def regenerate(self, /, *, idempotency_key: Key = None, **fields: Any) -> Reply:
        """Replace the last reply. The old reply stays until the new one is complete."""
        return await self._turn(f"{self._path}/regenerate", fields, idempotency_key).collect()

    def stream_regenerate(self, /, *, idempotency_key: Key = None, **fields: Any) -> S:
        """Like `regenerate`, but stream the reply."""
        return self._client._stream(self._turn(f"{self._path}/regenerate", fields, idempotency_key))

    @operation
    async def continue_reply(self, /, *, idempotency_key: Key = None, **fields: Any) -> Reply:
        """Extend the last reply in place. `text` is the new text, and `content` the whole reply."""
        return await self._turn(f"{self._path}/continue", fields, idempotency_key).collect()

    def stream_continue(self, /, *, idempotency_key: Key = None, **fields: Any) -> S:
        """Like `continue_reply`, but stream the new text."""
        return self._client._stream(self._turn(f"{self._path}/continue", fields, idempotency_key))

    @operation
    async def append(
        self, *messages: str | Mapping[str, Any], idempotency_key: Key = None
    ) -> list[Message]:
        """Store messages atomically, without generating. A string is a user message."""
        given = [
            {"role": "user", "content": m} if isinstance(m, str) else with_pictures(m)
            for m in messages
        ]
        stored = await self._call("POST", "/messages", {"messages": given}, idempotency_key)
        return [Message._from_json(each) for each in stored["messages"]]

    @operation
    async def edit(self, /, message_id: int, content: str | None = None, **fields: Any) -> Message:
        """Change a message's content, `metadata` or `pinned`."""
        body = fields | {"content": content}
        return Message._from_json(await self._call("PATCH", message_path(message_id), body))

    @operation
    async def remove(self, message_id: int) -> None:
        """Remove one message."""
        await self._call("DELETE", message_path(message_id))

    @operation
    async def undo(self, *, if_last: int | None = None, if_updated: str | None = None) -> list[int]:
        """Remove the last reply with its query, or else the last message. Returns their ids.

        Raises `Conflict` unless `if_last` is the last message's id, and `if_updated` the
        conversation's `updated`. Regenerating and continuing take these fields too.
        """
        body = {"if_last": if_last, "if_updated": if_updated}
        return list((await self._call("POST", "/undo", body))["removed"])

    @operation
    async def update(self, /, **fields: Any) -> None:
        """Change only the given `settings`, `memory`, affixes or `system`. `unset` clears some."""
        await self._call("PATCH", "", fields)

    @operation
    async def fork(self, uuid: str | int | None = None, *, at: int | None = None) -> C:
        """Copy the conversation, up to and including the message with the id `at` if given."""
        copy = await self._call("POST", "/fork", {"uuid": uuid, "at": at})
        return self._client.conversation(copy["uuid"])

    @operation
    async def cancel(self) -> bool:
        """Cancel the running turn, whoever started it. Returns whether a turn was running."""
        return bool((await self._call("POST", "/cancel", {}))["cancelled"])

    @operation
    async def messages(self) -> list[Message]:
        """All messages, oldest first."""
        found = await fetch_pages(self._transport, f"{self._path}/messages", "messages", None)
        return [Message._from_json(each) for each in found]

    @operation
    async def message(self, message_id: int) -> Message:
        """One message, such as one of a reply's `recalled`."""
        return Message._from_json(await self._call("GET", message_path(message_id)))

    @operation
    async def search(self, text: str, *, limit: int | None = 100) -> list[Message]:
        """The messages that are relevant to `text`, best first. A `limit` of None gives all."""
        if not text.strip():  # For a blank search, the server would list every message.
            return []
        path, query = f"{self._path}/messages", replace_surrogates(text)
        found = await fetch_pages(self._transport, path, "messages", limit, q=query)
        return [Message._from_json(each) for each in found]

    @operation
    async def summary(self) -> str:
        """The rolling summary of the messages before the context window, or "" if there is none."""
        return str((await self._call("GET", "/summary"))["text"])

    @operation
    async def set_summary(self, text: str) -> None:
        """Replace the rolling summary, from the next turn on."""
        await self._call("PUT", "/summary", {"text": text})

    @operation
    async def clear_summary(self) -> None:
        """Remove the rolling summary."""
        await self._call("DELETE", "/summary")

    @operation
    async def info(self) -> Json:
        """The format, the settings, the times and the newest messages."""
        return await self._call("GET", "")

    @operation
    async def prompt(self, /, query: str | None = "", **fields: Any) -> Json:
        """The prompt that `say` would send to the model. Nothing is stored."""
        return await self._call("POST", "/prompt", with_pictures(fields) | {"query": query})

    @operation
    async def delete(self) -> None:
        """Delete the whole conversation."""
        await self._call("DELETE", "")

    async def _call(
        self, method: str, route: str, body: Json | None = None, key: Key = None
    ) -> Json:
        return await self._transport.call(method, self._path + route, body, key)

    def _chat(
        self, query: str | None, fields: Json, key: Key, functions: Iterable[Function], rounds: int
    ) -> Turn | ToolLoop:
        fields = with_pictures(fields) | {"uuid": self.uuid, "query": query}
        start = partial(self._turn, "/chat")
        callable_ones = Functions(functions, is_blocking=isinstance(self, Blocking))
        if not callable_ones.tools:
            return start(fields, key)
        return ToolLoop(self._transport, self._path, start, fields, key, callable_ones, rounds)

    def _turn(self, target: str, body: Json, key: Key) -> Turn:
        return Turn(self._transport, target, body, f"{self._path}/cancel", key)


class Conversation(BaseConversation["Conversation", Stream], Blocking):
    """A conversation on the server, from `Client.open`."""


class AsyncConversation(BaseConversation["AsyncConversation", AsyncStream], Asynchronous):
    """A conversation on the server, from `AsyncClient.open`."""
