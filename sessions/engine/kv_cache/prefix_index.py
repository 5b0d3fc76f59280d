"""An index of saved KV caches, for longest-prefix lookup and LRU eviction."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from sessions.engine.kv_cache.key import CacheKey

# An entry's last tokens, such as a stop string, may be missing from the next turn's prompt.
_DISPENSABLE_TAIL = 32
_MAX_CONVERSATIONS = 16
_KEY = attrgetter("key")


def add_conversation(conversations: set[str], conversation: str) -> None:
    """Track at most 16 for each KV cache. An untracked one may lose it early, costing a prefill."""
    if len(conversations) < _MAX_CONVERSATIONS:
        conversations.add(conversation)


@dataclass(eq=False)
class CacheEntry:
    """A KV cache that was copied out of a slot, into RAM or a file."""

    key: CacheKey
    size: int
    """In bytes."""
    conversations: set[str] = field(default_factory=set)
    """The `CacheOwner.user` of each conversation that used the whole entry."""
    last_used: float = 0.0
    prefetched: bool = False
    """Whether it came from prefetch, and no request has used it yet."""
    data: memoryview | None = None
    """The back end's serialised KV cache, or None if that is only on disk."""


class PrefixIndex:
    """The entries of one tier, sorted by key, with a capacity in bytes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._sorted: list[CacheEntry] = []
        self._entries: set[CacheEntry] = set()

    def __iter__(self) -> Iterator[CacheEntry]:
        """Least recently used first. Entries may be removed during the iteration."""
        return iter(sorted(self._sorted, key=attrgetter("last_used")))

    def __contains__(self, entry: CacheEntry) -> bool:
        return entry in self._entries

    def add(self, entry: CacheEntry) -> None:
        insort(self._sorted, entry, key=_KEY)
        self._entries.add(entry)
        self.size += entry.size

    def remove(self, entry: CacheEntry) -> None:
        self._sorted.remove(entry)
        self._entries.remove(entry)
        self.size -= entry.size

    def nearest(self, key: CacheKey) -> list[CacheEntry]:
        """Up to three candidates for reuse.

        They include the entry with the longest common prefix, and the longest entry that is
        wholly a prefix of `key`. A model that cannot rewind can use only the latter.
        """
        position = bisect_left(self._sorted, key, key=_KEY)
        neighbours = self._sorted[max(position - 1, 0) : position + 1]
        while position > 0:
            previous = self._sorted[position - 1]
            shared = previous.key.common_prefix(key)
            if shared == 0:
                break
            if shared == previous.key.length:
                return [*neighbours, previous]
            # Skip the entries that extend the shared part: none of them is a prefix of `key`.
            first_extension = CacheKey(key.namespace, key.packed[:shared] + "\0")
            position = bisect_left(self._sorted, first_extension, hi=position - 1, key=_KEY)
        return neighbours

    def superseded_by(self, new: CacheEntry) -> list[CacheEntry]:
        """The entries from earlier turns of the same conversations, which `new` extends."""

        def is_superseded(old: CacheEntry) -> bool:
            if not old.conversations <= new.conversations:
                return False
            if new.prefetched and not old.prefetched:
                return False
            length = old.key.length
            return old.key.common_prefix(new.key) > max(length - _DISPENSABLE_TAIL, length // 2)

        return [old for old in self._sorted if is_superseded(old)]

    def victims_for(self, new: CacheEntry) -> list[CacheEntry] | None:
        """The entries to evict so that `new` fits, or None if that takes a more recent one."""
        excess = self.size + new.size - self.capacity
        if excess <= 0:
            return []
        older = [entry for entry in self if entry.last_used < new.last_used]
        victims = []
        for entry in dict.fromkeys([*self.superseded_by(new), *older]):
            victims.append(entry)
            excess -= entry.size
            if excess <= 0:
                return victims
        return None
