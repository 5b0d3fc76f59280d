"""A queue in which each party is served in turn, however many items it has."""

from collections import deque
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class RoundRobin(Generic[T]):
    """Each party's items are in order of arrival. The caller provides the locking."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[T]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def count(self, party: Hashable) -> int:
        return len(self._queues.get(party, ()))

    def add(self, party: Hashable, item: T) -> None:
        self._queues.setdefault(party, deque()).append(item)

    def first(self) -> tuple[Hashable, T]:
        """The item to serve next, with its party."""
        party, queue = next(iter(self._queues.items()))
        return party, queue[0]

    def served(self, party: Hashable) -> None:
        """Put the party behind all others."""
        if party in self._queues:
            self._queues[party] = self._queues.pop(party)

    def remove(self, party: Hashable, item: T) -> bool:
        """Returns whether the item was there."""
        if item not in self._queues.get(party, ()):
            return False
        self._queues[party].remove(item)
        if not self._queues[party]:
            del self._queues[party]
        return True
