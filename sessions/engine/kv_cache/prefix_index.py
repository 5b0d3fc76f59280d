"""Saved states, found by the longest prefix that their tokens share with a prompt."""

from array import array
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

KEY_LENGTH = 32
_NEARLY_ALL = 32  # Tokens at a state's end, such as a stop string, that the next prompt may lack.
_MOST_USERS = 16
_LABEL = attrgetter("label")


def spell(tokens: Sequence[int]) -> str:
    """One character for each token, so that searching and comparing run at the speed of text."""
    return array("I", tokens).tobytes().decode("utf-32-le", "surrogatepass")


def shared_tokens(a: str, b: str) -> int:
    """For two labels. A label is a key, which names the owner and the model, and then tokens."""
    lengths = range(KEY_LENGTH + 1, min(len(a), len(b)) + 1)
    return bisect_left(lengths, True, key=lambda length: not a.startswith(b[:length]))


def add_user(users: set[str], user: str) -> None:
    """Beyond a few, a state is only deleted sooner than it need be."""
    if len(users) < _MOST_USERS:
        users.add(user)


@dataclass(eq=False)
class CacheEntry:
    label: str
    size: int
    users: set[str] = field(default_factory=set)
    """The conversations that used all of it. Requests outside any are the user ""."""
    used: float = 0.0
    """The time of its last use, which orders eviction."""
    prefetched: bool = False
    """Read ahead, and not yet used by a request."""
    state: memoryview | None = None

    @property
    def length(self) -> int:
        return len(self.label) - KEY_LENGTH


class PrefixIndex:
    """One tier's entries, within a cap on their bytes."""

    def __init__(self, cap: int) -> None:
        self.cap, self.size = cap, 0
        self._by_label: list[CacheEntry] = []
        self._entries: set[CacheEntry] = set()

    def __iter__(self) -> Iterator[CacheEntry]:
        """Coldest first. Entries may be removed meanwhile."""
        return iter(sorted(self._by_label, key=attrgetter("used")))

    def __contains__(self, entry: CacheEntry) -> bool:
        return entry in self._entries

    def add(self, entry: CacheEntry) -> None:
        insort(self._by_label, entry, key=_LABEL)
        self._entries.add(entry)
        self.size += entry.size

    def remove(self, entry: CacheEntry) -> None:
        self._by_label.remove(entry)
        self._entries.remove(entry)
        self.size -= entry.size

    def nearest(self, label: str) -> list[CacheEntry]:
        """One of these shares the most with `label`, and one is its longest whole prefix."""
        at = bisect_left(self._by_label, label, key=_LABEL)
        found = self._by_label[max(at - 1, 0) : at + 1]
        while at and (shared := shared_tokens(self._by_label[at - 1].label, label)):
            if shared == self._by_label[at - 1].length:
                return [*found, self._by_label[at - 1]]
            at = bisect_left(
                self._by_label, label[: KEY_LENGTH + shared] + "\0", hi=at - 1, key=_LABEL
            )
        return found

    def outdated_by(self, new: CacheEntry) -> list[CacheEntry]:
        """The earlier states of the same conversations, which `new` goes on from."""
        return [
            old
            for old in self._by_label
            if old.users <= new.users
            and (old.prefetched or not new.prefetched)
            and shared_tokens(old.label, new.label) > max(old.length - _NEARLY_ALL, old.length // 2)
        ]

    def victims_for(self, new: CacheEntry) -> list[CacheEntry] | None:
        """What must go to make room, or None if that would take anything used more recently."""
        victims, size = [], self.size + new.size
        colder = (entry for entry in self if entry.used < new.used)
        for entry in dict.fromkeys([*self.outdated_by(new), *colder]) if size > self.cap else ():
            victims.append(entry)
            if (size := size - entry.size) <= self.cap:
                break
        return victims if size <= self.cap else None
