"""Who may change a conversation next: one request at a time, in order of arrival."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from sessions.engine.generator import HEARTBEAT_SECONDS, Waiting
from sessions.errors import Busy, ConversationBusy


class ClientGone(Exception):
    """Nobody is left to answer."""


class Ticket:
    def __init__(self, gone: Callable[[], bool], once: Hashable = None) -> None:
        self.gone, self.once = gone, once
        self.called = threading.Event()
        self.interrupted = False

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

    @contextmanager
    def join(
        self,
        key: Hashable,
        gone: Callable[[], bool],
        once: Hashable = None,
        *,
        generates: bool = True,
    ) -> Iterator[Ticket]:
        """A request with `once` goes on if its client leaves, but no retry behind it does."""
        with self._lock:
            line = self._lines.get(key, [])
            is_first_try = once is not None and all(other.once != once for other in line)
            ticket = Ticket((lambda: False) if is_first_try else gone, once)
            # A client that gave up and sent its request again is not counted twice.
            if line and sum(not other.gone() for other in line) > self._per_conversation:
                raise ConversationBusy(
                    f"{self._per_conversation} requests already wait for this conversation. "
                    "Wait for their replies."
                )
            if self.tickets >= self._capacity and (generates or line):
                raise Busy("Too many requests are waiting. Try again shortly.")
            self._enter(key, ticket, len(line))
        try:
            yield ticket
        finally:
            self._leave(key, ticket)

    @contextmanager
    def interrupt(self, key: Hashable) -> Iterator[Callable[[], None]]:
        """Hold the next turn back meanwhile. Gives a function that ends the running one."""

        def end_running_turn() -> None:
            for turn in running:
                turn.interrupted = True

        ticket = Ticket(lambda: False)
        with self._lock:
            running = self._lines.get(key, [])[:1]
            self._enter(key, ticket, 0)
        try:
            yield end_running_turn
        finally:
            self._leave(key, ticket)

    @contextmanager
    def unless_in_use(self, key: Hashable) -> Iterator[bool]:
        """Take the turn, if nobody has it or waits for it."""
        ticket = Ticket(lambda: False)
        with self._lock:
            self._enter(key, ticket, len(self._lines.get(key, [])))
        try:
            yield ticket.called.is_set()
        finally:
            self._leave(key, ticket)

    def _enter(self, key: Hashable, ticket: Ticket, place: int) -> None:
        line = self._lines.setdefault(key, [])
        line.insert(place, ticket)
        line[0].called.set()
        self.tickets += 1

    def _leave(self, key: Hashable, ticket: Ticket) -> None:
        with self._lock:
            line = self._lines[key]
            line.remove(ticket)
            self.tickets -= 1
            if line:
                line[0].called.set()
            else:
                del self._lines[key]
