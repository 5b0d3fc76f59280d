"""The clients and conversations, with a method for each route of the native API.

Each method is written once for both blocking and asyncio use (see `_modes`). Extra keyword
arguments are sent to the server as request fields.
"""

from collections.abc import Callable, Mapping
from typing import Any, Generic, Self, TypeVar
from urllib.parse import quote, urlencode

from sessions.client._errors import InvalidRequest
from sessions.client._modes import Asynchronous, Blocking, operation
from sessions.client._paths import fetch_pages, message_path, replace_surrogates
from sessions.client._records import Json, Message, Reply, Summary
from sessions.client._streams import AsyncStream, Stream
from sessions.client._transport import AsyncioTransport, BlockingTransport, Endpoint, Transport
from sessions.client._turn import Turn

C = TypeVar("C")  # The conversation class, blocking or asyncio.
S = TypeVar("S")  # The stream class.


class BaseConversation(Generic[C, S]):
    """The methods that `Conversation` and `AsyncConversation` share."""

    def __init__(self, client: "BaseClient[C, S]", uuid: str | int) -> None:
        if uuid is None or uuid == "":
            raise InvalidRequest("uuid should be a non-empty string or an integer.")
        self.uuid = replace_surrogates(str(uuid))
        self._client = client
        self._transport = client._transport
        # Escape dots too: a uuid of . or .. would be resolved as a relative path.
        self._path = "/sessions/" + quote(self.uuid, safe="").replace(".", "%2E")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.uuid!r}>"

    @operation
    async def say(self, /, query: str | None = None, **fields: Any) -> Reply:
        """Send a user message and return the reply. Without `query`, answer appended messages."""
        return await self._chat(query, fields).collect()

    def stream(self, /, query: str | None = None, **fields: Any) -> S:
        """Like `say`, but stream the reply."""
        return self._client._stream(self._chat(query, fields))

    @operation
    async def regenerate(self, /, **fields: Any) -> Reply:
        """Replace the last reply. The old reply stays until the new one is complete."""
        return await self._turn(f"{self._path}/regenerate", fields).collect()

    def stream_regenerate(self, /, **fields: Any) -> S:
        """Like `regenerate`, but stream the reply."""
        return self._client._stream(self._turn(f"{self._path}/regenerate", fields))

    @operation
    async def continue_reply(self, /, **fields: Any) -> Reply:
        """Extend the last reply in place. `text` is the new text, and `content` the whole reply."""
        return await self._turn(f"{self._path}/continue", fields).collect()

    def stream_continue(self, /, **fields: Any) -> S:
        """Like `continue_reply`, but stream the new text."""
        return self._client._stream(self._turn(f"{self._path}/continue", fields))

    @operation
    async def append(self, *messages: str | Mapping[str, Any]) -> list[Message]:
        """Store messages atomically, without generating. A string is a user message."""
        given = [{"role": "user", "content": m} if isinstance(m, str) else {**m} for m in messages]
        stored = await self._call("POST", "/messages", {"messages": given})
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
        return await self._call("POST", "/prompt", fields | {"query": query})

    @operation
    async def delete(self) -> None:
        """Delete the whole conversation."""
        await self._call("DELETE", "")

    async def _call(self, method: str, route: str, body: Json | None = None) -> Json:
        return await self._transport.call(method, self._path + route, body)

    def _chat(self, query: str | None, fields: Json) -> Turn:
        return self._turn("/chat", fields | {"uuid": self.uuid, "query": query})

    def _turn(self, target: str, body: Json) -> Turn:
        return Turn(self._transport, target, body, f"{self._path}/cancel")


class BaseClient(Generic[C, S]):
    """The methods that `Client` and `AsyncClient` share."""

    _transport_class: type[BlockingTransport] | type[AsyncioTransport]
    _conversation: Callable[[Any, str | int], C]
    _stream: Callable[[Turn], S]

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        retry_for: float = 60,
        timeout: float = 300,
    ) -> None:
        """`url` and `key` default to SESSIONS_URL and SESSIONS_KEY.

        A call is retried for `retry_for` seconds from its first failure. An attempt fails once
        the server has sent nothing for `timeout` seconds.
        """
        endpoint = Endpoint(url, key, retry_for, timeout)
        try:
            self._transport: Transport = self._transport_class(endpoint)
        except (ImportError, OSError, ValueError) as error:
            problem = f"A proxy or certificate variable cannot be used: {error}"
            raise InvalidRequest(problem) from error

    @operation
    async def open(
        self, /, uuid: str | int | None = None, system: str | None = None, **fields: Any
    ) -> C:
        """Create or resume the conversation `uuid`. `system` is its system prompt."""
        body = {"uuid": uuid, "resume": True} | fields
        if system is not None:
            system_message = {"role": "system", "content": system}
            body["messages"] = [system_message, *(fields.get("messages") or ())]
        return self.conversation((await self._transport.call("PUT", "/prompt", body))["uuid"])

    def conversation(self, uuid: str | int) -> C:
        """A handle on an existing conversation. This sends no request."""
        return self._conversation(self, uuid)

    @operation
    async def recent(self, *, limit: int | None = 100) -> list[Summary]:
        """The conversations, last used first. A `limit` of None gives all."""
        found = await fetch_pages(self._transport, "/sessions", "sessions", limit)
        return [Summary._from_json(each) for each in found]

    @operation
    async def search(
        self, words: str, *, limit: int | None = 100, everywhere: bool = False
    ) -> list[Summary]:
        """The conversations that have all `words` in one message.

        With `everywhere`, their names, speakers and tool calls are searched too.
        """
        if not words.strip():  # For a blank search, the server would list every conversation.
            return []
        query = {"q": replace_surrogates(words), "everywhere": "true" if everywhere else "false"}
        found = await fetch_pages(self._transport, "/sessions", "sessions", limit, **query)
        return [Summary._from_json(each) for each in found]

    @operation
    async def erase_speaker(self, name: str) -> int:
        """Remove `name`'s messages and the replies to them everywhere. Returns how many in all."""
        query = urlencode({"name": replace_surrogates(name)})
        return int((await self._transport.call("DELETE", f"/messages?{query}"))["messages_removed"])

    @operation
    async def complete(self, /, query: str, **fields: Any) -> Reply:
        """Continue raw text, and store nothing."""
        return await self._completion(query, fields).collect()

    def stream_complete(self, /, query: str, **fields: Any) -> S:
        """Like `complete`, but stream the text."""
        return self._stream(self._completion(query, fields))

    @operation
    async def model(self) -> Json:
        """The model's name, context length, adapters and defaults."""
        return await self._transport.call("GET", "/model")

    @operation
    async def models(self) -> list[Json]:
        """The offered models and adapters, each with its `id` and `status`."""
        return list((await self._transport.call("GET", "/v1/models"))["data"])

    @operation
    async def load_model(self, name: str) -> None:
        """Returns once the model is loaded."""
        await self._transport.call("POST", "/models/load", {"model": name})

    @operation
    async def unload_model(self, name: str) -> None:
        """Returns once the model's running requests have ended, and its memory is free."""
        await self._transport.call("POST", "/models/unload", {"model": name})

    @operation
    async def templates(self) -> list[Json]:
        """The named prompt formats."""
        return list((await self._transport.call("GET", "/templates"))["templates"])

    @operation
    async def health(self) -> Json:
        """Returns once the server can generate."""
        return await self._transport.call("GET", "/health")

    @operation
    async def close(self) -> None:
        """Close the connections."""
        await self._transport.close()

    def _completion(self, query: str, fields: Json) -> Turn:
        return Turn(self._transport, "/complete", fields | {"query": query}, None)


class Conversation(BaseConversation["Conversation", Stream], Blocking):
    """A conversation on the server, from `Client.open`."""


class AsyncConversation(BaseConversation["AsyncConversation", AsyncStream], Asynchronous):
    """A conversation on the server, from `AsyncClient.open`."""


class Client(BaseClient[Conversation, Stream], Blocking):
    """A blocking client. Threads may share one."""

    _transport_class = BlockingTransport
    _conversation = Conversation
    _stream = Stream

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(BaseClient[AsyncConversation, AsyncStream], Asynchronous):
    """`Client` for asyncio. The tasks of one event loop may share one."""

    _transport_class = AsyncioTransport
    _conversation = AsyncConversation
    _stream = AsyncStream

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
