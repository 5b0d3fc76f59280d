"""Which tokens each of the back end's slots holds, and which slot a prompt should get.

A slot's `tokens` are always exactly what the back end has computed in it, under its `adapter`.
Reuse saves time and is never needed for a correct result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne

from sessions.backends.base import BASE_MODEL, Backend

_COPIED_PER_COMPUTED = 32  # Tokens of state that are copied in the time that one is computed.


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    if len(a) <= len(b) and a == b[: len(a)]:  # The usual case, and several times as quick.
        return len(a)
    return next(compress(count(), map(ne, a, b)), min(len(a), len(b)))


@dataclass(eq=False)
class Slot:
    index: int
    tokens: list[int] = field(default_factory=list)
    adapter: str = BASE_MODEL


class Slots:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.free = [Slot(index) for index in range(backend.slots)]
        """Least recently used first."""

    def claim(self, prompt: Sequence[int], adapter: str) -> Slot:
        """A free slot that holds a prefix of `prompt`, short of its last token."""

        shared = {s: common_prefix(s.tokens, prompt) * (s.adapter == adapter) for s in self.free}
        best = max(self.free, key=shared.__getitem__)
        # A common persona is no reason to destroy another conversation's state: copy it instead.
        slot = best if 2 * shared[best] >= len(best.tokens) else self.free[0]
        if (shared[best] - shared[slot]) * _COPIED_PER_COMPUTED > len(best.tokens):
            self._backend.load(slot.index, self._backend.save(best.index))
            slot.tokens, shared[slot] = list(best.tokens), shared[best]
        self.cut(slot, min(shared[slot], len(prompt) - 1))
        slot.adapter = adapter
        self.free.remove(slot)
        return slot

    def release(self, slot: Slot) -> None:
        self.free.insert(len(self.free) if slot.tokens else 0, slot)

    def cut(self, slot: Slot, keep: int) -> None:
        del slot.tokens[self._backend.rewind(slot.index, keep) :]
