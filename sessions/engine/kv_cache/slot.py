"""A slot's record, and going back to an earlier position in it.

Invariant: a slot's `tokens` are exactly those whose KV cache the back end holds in that slot, and
each of its checkpoints is for a prefix of them.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from sessions.backends.base import Backend
from sessions.engine.held import ALL, Held
from sessions.engine.kv_cache.checkpoints import Checkpoints, latest
from sessions.engine.kv_cache.key import CacheKey
from sessions.engine.kv_cache.prefix_index import Revisions
from sessions.pictures.tiles import tile_boundary

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Slot:
    """The engine's record of one back-end slot, which holds one sequence's KV cache."""

    index: int
    tokens: list[int] = field(default_factory=list)
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    namespace: str = ""
    owner: str = ""
    """The name of the API key that it is being filled for."""
    conversations: Revisions = field(default_factory=dict)
    held: Held = ALL
    last_used: float = 0.0
    prefetched: bool = False
    save_at: float = math.inf
    filled_from: str = "slot"
    """The tier that supplied the current sequence's cached prefix: `slot`, `ram` or `disk`."""

    @property
    def key(self) -> CacheKey:
        return CacheKey.of(self.namespace, self.tokens)

    @property
    def has_own_text(self) -> bool:
        """Whether it goes on beyond its conversation, with text that was for one turn alone."""
        return 0 < self.held.end < len(self.tokens)

    @property
    def lasting_key(self) -> CacheKey:
        """The key of the tokens that are worth keeping once the slot is needed."""
        length = int(self.held.end) if self.has_own_text else None
        return CacheKey.of(self.namespace, self.tokens[:length])


class Rewinder:
    """Truncates slots, through a checkpoint where the back end cannot, and takes checkpoints."""

    def __init__(self, backend: Backend, slots: Sequence[Slot], max_bytes: int) -> None:
        """`max_bytes` limits the checkpoints of all slots together. With 0, none are taken."""
        self._backend = backend
        self._slots = slots
        self._max_bytes = max_bytes
        self.takes_checkpoints = max_bytes > 0

    def reachable(self, slot: Slot, length: int) -> int:
        """How many tokens would remain after truncating the slot to at most `length`."""
        length = tile_boundary(slot.tokens, length)
        if length >= len(slot.tokens) or length >= self._backend.rewind_limit(slot.index):
            return min(length, len(slot.tokens))
        return latest(slot.checkpoints.states, length)

    def truncate(self, slot: Slot, length: int) -> None:
        """Keep as many tokens as possible, up to `length`."""
        kept = self.reachable(slot, length)
        if 0 < kept < min(len(slot.tokens), self._backend.rewind_limit(slot.index)):
            kept = self._restore(slot, kept)
        else:
            kept = self._backend.rewind(slot.index, kept)
        del slot.tokens[kept:]
        slot.checkpoints.drop_after(kept)

    def checkpoint_if_due(self, slot: Slot) -> None:
        """Call this whenever the slot has grown, and before a prefill starts."""
        if self.takes_checkpoints and slot.checkpoints.is_due(len(slot.tokens)):
            self.checkpoint(slot)

    def checkpoint(self, slot: Slot) -> None:
        if len(slot.tokens) in slot.checkpoints.states:
            return
        try:
            state = self._backend.checkpoint(slot.index)
        except Exception as error:
            log.warning("A checkpoint could not be taken: %r", error)
            state = None
        slot.checkpoints.add(len(slot.tokens), state)
        self.keep_to_limit()

    def keep_to_limit(self) -> None:
        """Drop checkpoints from the slots that have most, least recently used first."""
        while sum(slot.checkpoints.size for slot in self._slots) > self._max_bytes:
            slot = max(self._slots, key=lambda s: (len(s.checkpoints.states), -s.last_used))
            slot.checkpoints.drop_least_important()

    def _restore(self, slot: Slot, position: int) -> int:
        try:
            self._backend.restore(slot.index, position, slot.checkpoints.states[position])
        except Exception as error:
            log.warning("A checkpoint was refused (%s), and the prompt is computed again.", error)
            return self._backend.rewind(slot.index, 0)
        return position
