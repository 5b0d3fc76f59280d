"""An index of saved KV caches, for longest-prefix lookup and LRU eviction."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple, TypeVar

from sessions.engine.held import ALL, Held
from sessions.engine.kv_cache.checkpoints import States
from sessions.engine.kv_cache.key import CacheKey

# An entry's last tokens, such as a stop string, may be missing from the next turn's prompt.
_DISPENSABLE_TAIL = 32
_MAX_CONVERSATIONS = 16
_KEY = attrgetter("key")

Revisions = Mapping[str, str | None]
"""The conversations that used all tokens of a KV cache, by `CacheOwner.conversation`.

The value is the conversation's revision at that time, or None if it has since lost part of them.
The mapping is replaced, never changed, so that tiers and threads can share it.
"""


def with_revision(conversations: Revisions, conversation: str, revision: str | None) -> Revisions:
    """Track at most 16 for each KV cache. An untracked one may lose it early, costing a prefill."""
    if conversation in conversations or len(conversations) < _MAX_CONVERSATIONS:
        return {**conversations, conversation: revision}
    return conversations


def without(conversations: Revisions, conversation: str) -> Revisions:
    return {each: revision for each, revision in conversations.items() if each != conversation}


def may_be_on_disk(conversations: Revisions) -> bool:
    """Whether some conversation still holds all the text, so that the KV cache may be on disk."""
    return any(revision is not None for revision in conversations.values())


class Snapshot(NamedTuple):
    """The data of a KV cache that was copied out of a slot."""

    state: memoryview
    """As the back end serialised it."""
    checkpoints: States

    @property
    def size(self) -> int:
        return self.state.nbytes + sum(each.nbytes for each in self.checkpoints.values())


@dataclass(eq=False)
class CacheEntry:
    """A KV cache that was copied out of a slot, into RAM or a file."""

    key: CacheKey
    size: int
    """In bytes."""
    conversations: Revisions = field(default_factory=dict)
    last_used: float = 0.0
    prefetched: bool = False
    """Whether it came from prefetch, and no request has used it yet."""
    data: Snapshot | None = None
    """None if the data is only on disk."""
    checkpoints: Sequence[int] = ()
    """The positions of its checkpoints. The first is where the next prompt should diverge."""
    held: Held = ALL


class _Checkpoint(NamedTuple):
    """An entry, under the key of the tokens up to one of its checkpoints."""

    key: CacheKey
    entry: CacheEntry


_Keyed = TypeVar("_Keyed", CacheEntry, _Checkpoint)


class PrefixIndex:
    """The entries of one tier, sorted by key, with a capacity in bytes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._sorted: list[CacheEntry] = []
        self._checkpoints: list[_Checkpoint] = []
        """Also sorted by key."""
        self._entries: set[CacheEntry] = set()
        self._by_conversation: dict[str, set[CacheEntry]] = {}

    def __iter__(self) -> Iterator[CacheEntry]:
        """Least recently used first. Entries may be removed during the iteration."""
        return iter(sorted(self._sorted, key=attrgetter("last_used")))

    def __contains__(self, entry: CacheEntry) -> bool:
        return entry in self._entries

    def add(self, entry: CacheEntry) -> None:
        insort(self._sorted, entry, key=_KEY)
        for checkpoint in _checkpoints_of(entry):
            insort(self._checkpoints, checkpoint, key=_KEY)
        self._entries.add(entry)
        self._list(entry)
        self.size += entry.size

    def remove(self, entry: CacheEntry) -> None:
        _remove_sorted(self._sorted, entry)
        for checkpoint in _checkpoints_of(entry):
            _remove_sorted(self._checkpoints, checkpoint)
        self._entries.remove(entry)
        self._unlist(entry)
        self.size -= entry.size

    def used_by(self, conversation: str) -> list[CacheEntry]:
        return list(self._by_conversation.get(conversation, ()))

    def set_conversations(self, entry: CacheEntry, conversations: Revisions) -> None:
        self._unlist(entry)
        entry.conversations = conversations
        self._list(entry)

    def nearest(self, key: CacheKey) -> list[CacheEntry]:
        """Up to four candidates for reuse.

        They include the entry with the longest common prefix. For a model that cannot rewind, they
        also include the longest entry that is wholly a prefix of `key`, and the entry with the
        latest checkpoint within `key`.
        """
        position = bisect_left(self._sorted, key, key=_KEY)
        candidates = self._sorted[max(position - 1, 0) : position + 1]
        if whole := _longest_prefix(self._sorted, key):
            candidates.append(whole)
        if checkpoint := _longest_prefix(self._checkpoints, key):
            candidates.append(checkpoint.entry)
        return candidates

    def superseded_by(self, new: CacheEntry) -> list[CacheEntry]:
        """The entries from earlier turns of the same conversations, which `new` extends."""

        def is_superseded(old: CacheEntry) -> bool:
            holders = {each for each, revision in old.conversations.items() if revision is not None}
            if any(new.conversations.get(each) is None for each in holders):
                return False
            if new.prefetched and not old.prefetched:
                return False
            length = old.checkpoints[0] if old.checkpoints else old.key.length
            return old.key.common_prefix(new.key) > max(length - _DISPENSABLE_TAIL, length // 2)

        related = {old for conversation in new.conversations for old in self.used_by(conversation)}
        return [old for old in related if is_superseded(old)]

    def victims_for(self, new: CacheEntry, min_bytes: int = 0) -> list[CacheEntry] | None:
        """The entries to evict so that `new` fits, or None if that takes a more recent one."""
        excess = max(self.size + new.size - self.capacity, min_bytes)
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

    def _list(self, entry: CacheEntry) -> None:
        for conversation in entry.conversations:
            self._by_conversation.setdefault(conversation, set()).add(entry)

    def _unlist(self, entry: CacheEntry) -> None:
        for conversation in entry.conversations:
            self._by_conversation[conversation].remove(entry)
            if not self._by_conversation[conversation]:
                del self._by_conversation[conversation]


def _checkpoints_of(entry: CacheEntry) -> Iterator[_Checkpoint]:
    for position in entry.checkpoints:
        yield _Checkpoint(CacheKey(entry.key.namespace, entry.key.packed[:position]), entry)


def _remove_sorted(items: list[_Keyed], item: _Keyed) -> None:
    del items[items.index(item, bisect_left(items, item.key, key=_KEY))]


def _longest_prefix(items: list[_Keyed], key: CacheKey) -> _Keyed | None:
    """Among `items`, which are sorted by key, the longest whose whole key is a prefix of `key`."""
    position = bisect_right(items, key, key=_KEY)
    while position > 0:
        previous = items[position - 1]
        shared = previous.key.common_prefix(key)
        if shared == 0:
            break
        if shared == previous.key.length:
            return previous
        # Skip the items that extend the shared part: none of them is a prefix of `key`.
        first_extension = CacheKey(key.namespace, key.packed[:shared] + "\0")
        position = bisect_left(items, first_extension, hi=position - 1, key=_KEY)
    return None
