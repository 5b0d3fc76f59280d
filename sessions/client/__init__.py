"""A client for the service, blocking and for asyncio. `__all__` is the public Python surface."""

from sessions.client._api import AsyncClient, AsyncConversation, Client, Conversation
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
from sessions.client._records import Message, Reply, Summary
from sessions.client._streams import AsyncStream, Stream

__all__ = [
    "AsyncClient",
    "AsyncConversation",
    "AsyncStream",
    "Client",
    "Conflict",
    "ContextExceeded",
    "Conversation",
    "Diverged",
    "InvalidRequest",
    "Message",
    "NotFound",
    "Reply",
    "SessionsError",
    "Stream",
    "Summary",
    "Unauthorized",
    "Unavailable",
]
