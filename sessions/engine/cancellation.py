"""The one signal that ends a reply early, shared by every layer that works on the reply."""

import threading
from collections.abc import Callable
from enum import IntEnum

from sessions.errors import ClientDisconnected, ConversationDeleted

DisconnectCheck = Callable[[], bool]
"""Returns whether the client has disconnected. It must not block."""


class CancelReason(IntEnum):
    """Why a reply ends early. A higher reason replaces a lower one."""

    REQUESTED = 1
    """The client asked to stop, and still gets the text so far."""
    ABANDONED = 2
    """Nobody will read the reply: the client has disconnected, or the request has failed."""
    DELETED = 3
    """The reply's conversation was deleted."""


class Cancellation:
    """A request's stop signal, with its reason. Any thread may set or read it."""

    def __init__(self, is_disconnected: DisconnectCheck = lambda: False) -> None:
        self._is_disconnected = is_disconnected
        self._lock = threading.Lock()
        self.reason: CancelReason | None = None
        """The reason known so far. Reading it is free, unlike `poll`."""

    def cancel(self, reason: CancelReason) -> None:
        with self._lock:
            self.reason = max(reason, self.reason or reason)

    def poll(self) -> CancelReason | None:
        """Check the client's connection, which costs a system call, and return the reason."""
        if self._is_disconnected():
            self.cancel(CancelReason.ABANDONED)
        return self.reason

    def raise_if_dropped(self) -> None:
        """Raise if the request's result is no longer wanted, and so must not be stored."""
        reason = self.poll()
        if reason is CancelReason.ABANDONED:
            raise ClientDisconnected
        if reason is CancelReason.DELETED:
            raise ConversationDeleted
