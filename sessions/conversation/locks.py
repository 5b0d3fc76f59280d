"""Who may change a conversation next: one request at a time, in order of arrival."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager

from sessions.conversation.store.idempotency import IdempotencyKey
from sessions.engine.base import HEARTBEAT_SECONDS, Waiting
from sessions.errors import Busy, ConversationBusy

Gone = Callable[[], bool]
"""Says, without blocking, whether the client has left."""


class ClientGone(Exception):
    """Nobody is left to answer."""


class Interrupted(Exception):
    """The turn's conversation was deleted."""


class Ticket:
    def __init__(
        self,
        gone: Gone = lambda: False,
        idempotency_key: IdempotencyKey | None = None,
        *,
        generates: bool = False,
    ) -> None:
        self.gone, self.idempotency_key, self.generates = gone, idempotency_key, generates
        self.called, self.left = threading.Event(), threading.Event()
        self.interrupted = False
        """Its conversation was deleted."""
        self.cancelled = threading.Event()
        """Its reply is to end where it is."""

    def wait(self) -> Iterator[Waiting]:
        """Ends when it is this ticket's turn."""
        while not self.called.wait(HEARTBEAT_SECONDS):
            self.check_client()
            yield Waiting()

    def check_client(self) -> None:
        if self.gone():
            raise ClientGone

    def abandoned(self) -> bool:
        return self.interrupted or self.gone()


class TurnQueue:
    def __init__(self, *, per_conversation: int, capacity: int) -> None:
        """`capacity` counts the requests that generate as well as those that wait."""
        self._per_conversation = per_conversation
        self._capacity = capacity
        self._lock = threading.Lock()
        self._lines: dict[Hashable, list[Ticket]] = {}
        self.tickets = 0

    def join(
        self,
        key: Hashable,
        gone: Gone,
        idempotency_key: IdempotencyKey | None = None,
        *,
        generates: bool = True,
    ) -> AbstractContextManager[Ticket]:
        """A keyed request goes on if its client leaves, but no retry behind it does."""
        ticket = Ticket(gone, idempotency_key, generates=generates)

        def place(line: list[Ticket]) -> int:
            if idempotency_key and all(other.idempotency_key != idempotency_key for other in line):
                ticket.gone = lambda: False
            # A client that gave up and sent its request again is not counted twice.
            if line and sum(not other.gone() for other in line) > self._per_conversation:
                raise ConversationBusy(
                    f"{self._per_conversation} requests already wait for this conversation. "
                    "Wait for their replies."
                )
            if self.tickets >= self._capacity and (generates or line):
                raise Busy("Too many requests are waiting. Try again shortly.")
            return len(line)

        return self._holding(key, ticket, place)

    def jump(self, key: Hashable) -> AbstractContextManager[Ticket]:
        """Go to the front, beside the running turn, which holds the next one back."""
        return self._holding(key, Ticket(), lambda line: 0)

    def try_now(self, key: Hashable) -> AbstractContextManager[Ticket]:
        """The ticket is called at once, unless somebody has the turn."""
        return self._holding(key, Ticket(), len)

    def turns(self, key: Hashable) -> list[Ticket]:
        """Those that generate or wait to, the earliest first."""
        with self._lock:
            return [ticket for ticket in self._lines.get(key, []) if ticket.generates]

    @contextmanager
    def _holding(
        self, key: Hashable, ticket: Ticket, place: Callable[[list[Ticket]], int]
    ) -> Iterator[Ticket]:
        with self._lock:
            line = self._lines.get(key, [])
            line.insert(place(line), ticket)
            self._lines[key] = line
            line[0].called.set()
            self.tickets += 1
        try:
            yield ticket
        finally:
            with self._lock:
                line.remove(ticket)
                self.tickets -= 1
                if line:
                    line[0].called.set()
                else:
                    del self._lines[key]
            ticket.left.set()
