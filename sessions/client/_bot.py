"""A bot on the server, with its rooms and its documents."""

from typing import TYPE_CHECKING, Any, Generic, TypeVar

from sessions.client._conversation import AsyncConversation, C, Conversation
from sessions.client._modes import Asynchronous, Blocking, operation
from sessions.client._paths import segment
from sessions.client._records import Json
from sessions.client._transport import Transport

if TYPE_CHECKING:
    from sessions.client._client import BaseClient

B = TypeVar("B")  # The bot class, blocking or asyncio.


class BaseDocuments:
    """A bot's documents, by their titles."""

    def __init__(self, transport: Transport, bot_path: str) -> None:
        self._transport, self._path = transport, f"{bot_path}/documents"

    @operation
    async def put(self, title: str, text: str) -> None:
        """Add or replace a document, in plain text or Markdown."""
        await self._transport.call("PUT", f"{self._path}/{segment(title)}", {"text": text})

    @operation
    async def get(self, title: str) -> str:
        return str((await self._transport.call("GET", f"{self._path}/{segment(title)}"))["text"])

    @operation
    async def delete(self, title: str) -> None:
        await self._transport.call("DELETE", f"{self._path}/{segment(title)}")

    @operation
    async def list(self) -> list[Json]:
        """Each has its `title`, and the numbers of its `characters` and `passages`."""
        return [*(await self._transport.call("GET", self._path))["documents"]]


class Documents(BaseDocuments, Blocking):
    pass


class AsyncDocuments(BaseDocuments, Asynchronous):
    pass


class BaseBot(Generic[C]):
    """The methods that `Bot` and `AsyncBot` share."""

    def __init__(self, client: "BaseClient[C, Any, Any]", name: str) -> None:
        self.name = name
        self._client, self._transport, self._path = (
            client,
            client._transport,
            f"/bots/{segment(name)}",
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    @operation
    async def room(self, /, uuid: str | int | None = None, **fields: Any) -> C:
        """Create or resume a conversation of this bot. Its own `fields` override the bot's."""
        return await self._client._open(
            uuid, fields.pop("system", None), fields | {"bot": self.name}
        )

    @operation
    async def info(self) -> Json:
        """What was last put, with the numbers of its rooms and documents."""
        return await self._transport.call("GET", self._path)

    @operation
    async def delete(self, *, with_rooms: bool = False) -> None:
        """Delete the bot and its documents. Raises `Conflict` if rooms would be left."""
        await self._transport.call("DELETE", self._path + "?with_rooms=true" * with_rooms)


class Bot(BaseBot[Conversation], Blocking):
    """A bot on the server, from `Client.bot`."""

    @property
    def documents(self) -> Documents:
        return Documents(self._transport, self._path)


class AsyncBot(BaseBot[AsyncConversation], Asynchronous):
    """A bot on the server, from `AsyncClient.bot`."""

    @property
    def documents(self) -> AsyncDocuments:
        return AsyncDocuments(self._transport, self._path)
