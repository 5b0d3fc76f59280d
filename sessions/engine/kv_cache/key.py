"""The key under which a KV cache is stored and looked up."""

import re
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from sessions.pictures.tiles import FIRST_CELL, LATER_CELL

_CELLS = re.compile(f"[{chr(FIRST_CELL)}-\U0010ffff]+")
_TOKENS_PER_CELL = 100  # With its share of the vision encoder, a cell costs about this many.


def pack_tokens(tokens: Sequence[int]) -> str:
    """One character for each token id, so that searching and comparing run as string operations."""
    return array("I", tokens).tobytes().decode("utf-32-le", "surrogatepass")


class CacheKey(NamedTuple):
    """The tokens of a KV cache, within a namespace. In sorted order, similar keys are adjacent."""

    namespace: str
    """A digest of the API key's name and the model's fingerprint. No reuse crosses namespaces."""
    packed: str
    """The tokens, from `pack_tokens`."""

    @staticmethod
    def of(namespace: str, tokens: Sequence[int]) -> "CacheKey":
        return CacheKey(namespace, pack_tokens(tokens))

    @property
    def length(self) -> int:
        return len(self.packed)

    def work(self, length: int) -> int:
        """What computing its first `length` tokens costs, in tokens of text."""
        return length + _TOKENS_PER_CELL * sum(map(len, _CELLS.findall(self.packed, 0, length)))

    def tokens(self) -> list[int]:
        return [ord(character) for character in self.packed]

    def common_prefix(self, other: "CacheKey") -> int:
        """How many leading tokens both keys share, in whole tiles. 0 across namespaces."""
        if self.namespace != other.namespace:
            return 0
        ours, theirs = self.packed, other.packed
        lengths = range(1, min(len(ours), len(theirs)) + 1)
        shared = bisect_left(lengths, True, key=lambda length: not ours.startswith(theirs[:length]))
        while shared and chr(LATER_CELL) <= max(
            each[shared : shared + 1] for each in (ours, theirs)
        ):
            shared -= 1
        return shared
