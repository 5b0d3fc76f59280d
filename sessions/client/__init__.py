"""The Python client, blocking and for asyncio. Only the names in `__all__` are public."""

from sessions.client._bot import AsyncBot, Bot
from sessions.client._client import AsyncClient, Client
from sessions.client._conversation import AsyncConversation, Conversation
from sessions.client._errors import (
    Conflict,
    ContextExceeded,
    Diverged,
    InvalidRequest,
    NotFound,
    SessionsError,
    Unauthorized,
    Unavailable,
)
from sessions.client._records import Delta, Message, Reply, Summary
from sessions.client._streams import AsyncStream, Stream
from sessions.client._warnings import SessionsWarning

__all__ = [
    "AsyncBot",
    "AsyncClient",
    "AsyncConversation",
    "AsyncStream",
    "Bot",
    "Client",
    "Conflict",
    "ContextExceeded",
    "Conversation",
    "Delta",
    "Diverged",
    "InvalidRequest",
    "Message",
    "NotFound",
    "Reply",
    "SessionsError",
    "SessionsWarning",
    "Stream",
    "Summary",
    "Unauthorized",
    "Unavailable",
]
