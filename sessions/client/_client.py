"""The blocking and the asyncio client, with the routes that concern no single conversation."""

from collections.abc import Callable
from typing import Any, Generic, Self
from urllib.parse import urlencode

from sessions.client._bot import AsyncBot, B, Bot
from sessions.client._conversation import AsyncConversation, C, Conversation, S
from sessions.client._errors import InvalidRequest
from sessions.client._modes import Asynchronous, Blocking, operation
from sessions.client._paths import fetch_pages, replace_surrogates, segment
from sessions.client._records import Json, Reply, Summary
from sessions.client._streams import AsyncStream, Stream
from sessions.client._tool_loop import ToolLoop
from sessions.client._transport import AsyncioTransport, BlockingTransport, Endpoint, Transport
from sessions.client._turn import Turn


class BaseClient(Generic[C, S, B]):
    """The methods that `Client` and `AsyncClient` share."""

    _transport_class: type[BlockingTransport] | type[AsyncioTransport]
    _conversation: Callable[[Any, str | int], C]
    _stream: Callable[[Turn | ToolLoop], S]
    _bot: Callable[[Any, str], B]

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
        return await self._open(uuid, system, fields)

    @operation
    async def bot(self, /, name: str, system: str | None = None, **fields: Any) -> B:
        """Create a bot, or replace all but its documents. With only a name, get an existing one."""
        body = None if system is None and not fields else fields | {"system": system}
        await self._transport.call("GET" if body is None else "PUT", f"/bots/{segment(name)}", body)
        return self._bot(self, name)

    @operation
    async def bots(self) -> list[Json]:
        """The API key's bots, each with its `name`."""
        return list((await self._transport.call("GET", "/bots"))["bots"])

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
    async def erase_speaker(self, name: str = "", *, speaker: str | int = "") -> int:
        """Remove a person's messages and the replies to them everywhere. Returns how many."""
        given = {"name": name, "speaker": speaker}
        query = urlencode({key: replace_surrogates(str(value)) for key, value in given.items()})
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

    async def _open(self, uuid: str | int | None, system: str | None, fields: Json) -> C:
        body = {"uuid": uuid, "resume": True} | fields
        if system is not None:
            system_message = {"role": "system", "content": system}
            body["messages"] = [system_message, *(fields.get("messages") or ())]
        return self.conversation((await self._transport.call("PUT", "/prompt", body))["uuid"])

    def _completion(self, query: str, fields: Json) -> Turn:
        return Turn(self._transport, "/complete", fields | {"query": query}, None)


class Client(BaseClient[Conversation, Stream, Bot], Blocking):
    """A blocking client. Threads may share one."""

    _transport_class = BlockingTransport
    _conversation = Conversation
    _stream = Stream
    _bot = Bot

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(BaseClient[AsyncConversation, AsyncStream, AsyncBot], Asynchronous):
    """`Client` for asyncio. The tasks of one event loop may share one."""

    _transport_class = AsyncioTransport
    _conversation = AsyncConversation
    _stream = AsyncStream
    _bot = AsyncBot

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
