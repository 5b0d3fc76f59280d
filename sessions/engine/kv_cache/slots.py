"""The back end's slots: which one a prompt gets, and moving state between them and the tiers.

A slot's `tokens` are always exactly what the back end has computed in it, under its `key`.
Reuse saves time and is never needed for a correct result.
"""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from sessions.backends.base import Backend
from sessions.engine.base import CacheOwner
from sessions.engine.kv_cache.prefix_index import (
    KEY_LENGTH,
    CacheEntry,
    add_user,
    shared_tokens,
    spell,
)
from sessions.engine.kv_cache.tiers import WORTH_WRITING, CacheTiers
from sessions.hashing import digest

log = logging.getLogger(__name__)

IDLE_SECONDS = 1.0
"""How long a slot rests before its state is saved."""

_COPIED_PER_COMPUTED = 64  # Tokens of state that are copied in about the time that one is computed.
_FEWEST_KEPT = 8
_SPECULATIVE_AGE_SECONDS = 600  # What was only read ahead counts as last used this long ago.
_SHUTDOWN_SECONDS = 5


@dataclass(eq=False)
class Slot:
    index: int
    tokens: list[int] = field(default_factory=list)
    key: str = " " * KEY_LENGTH
    users: set[str] = field(default_factory=set)
    used: float = 0.0
    prefetched: bool = False
    save_at: float = math.inf
    filled_from: str = "slot"

    @property
    def label(self) -> str:
        return self.key + spell(self.tokens)


class Slots:
    def __init__(self, backend: Backend, states: CacheTiers, *, rewinds: bool) -> None:
        self._backend, self._states, self._rewinds = backend, states, rewinds
        self._all = [Slot(index) for index in range(backend.slots)]
        self.free = list(self._all)
        """The empty ones first, then the least recently used."""

    def claim(self, prompt: Sequence[int], adapter: str, cache_owner: CacheOwner) -> Slot:
        """A free slot that holds the longest known prefix of `prompt`, short of its last token."""
        label = self._label(prompt[:-1], adapter, cache_owner)
        self._states.mark_used(label, cache_owner.user, by_request=True)
        shared = {slot: self._usable(slot.label, label) for slot in self._all}
        slot = self._continuing(shared, cache_owner.user, may_cut=True) or self.free[0]
        self._fill(slot, label, shared)
        slot.users, slot.prefetched = {cache_owner.user}, False
        self.free.remove(slot)
        return slot

    def release(self, slot: Slot) -> None:
        self.free.insert(len(self.free) if slot.tokens else 0, slot)
        slot.used = time.time()
        self.changed(slot)

    def prepare(
        self, prefix: Sequence[int], adapter: str, cache_owner: CacheOwner, *, beside: bool
    ) -> Slot | None:
        """A free slot in which to read `prefix` ahead, or None if it is held or there is none.

        With `beside`, the conversation's present state is still needed.
        """
        label = self._label(prefix, adapter, cache_owner)
        self._states.mark_used(label, cache_owner.user, by_request=False)
        shared = {each: self._usable(each.label, label) for each in self._all}
        if holder := next((each for each in self._all if shared[each] == len(prefix)), None):
            if len(holder.tokens) == len(prefix):
                add_user(holder.users, cache_owner.user)
            return None
        in_ram = filter(self._states.in_ram, self._states.nearest(label))
        if any(self._usable(entry.label, label) == len(prefix) for entry in in_ram):
            return None
        own = self._continuing(shared, cache_owner.user, may_cut=not beside)
        slot = (
            own
            if own and (own.prefetched or cache_owner.user in own.users)
            else self._spare(beside)
        )
        if slot is None:
            return None
        self._fill(slot, label, shared)
        if slot is not own:
            slot.prefetched, slot.used = True, time.time() - _SPECULATIVE_AGE_SECONDS
            self.free.remove(slot)
            self.free.append(slot)
        slot.users = {cache_owner.user}
        self.changed(slot)
        return slot

    def cut(self, slot: Slot, keep: int) -> None:
        del slot.tokens[self._backend.rewind(slot.index, keep) :]

    def changed(self, slot: Slot) -> None:
        worth_it = self._states.has_disk and len(slot.tokens) >= WORTH_WRITING
        slot.save_at = time.monotonic() + IDLE_SECONDS if worth_it else math.inf

    def forget(self, user: str) -> None:
        for slot in list(self.free):
            if slot.users == {user}:
                self.cut(slot, 0)
                self.free.remove(slot)
                self.release(slot)
            slot.users.discard(user)
        self._states.forget(user)

    @property
    def next_save(self) -> float:
        return min([self._states.retry_at, *(slot.save_at for slot in self.free)])

    def save_one_idle(self) -> None:
        """Call when `next_save` has come."""
        now = time.monotonic()
        if self._states.retry_at <= now:
            self._states.write_held_back()
            for each in self.free:
                self.changed(each)
        elif slot := next((slot for slot in self.free if slot.save_at <= now), None):
            slot.save_at = math.inf
            if self._states.missing(slot.label, len(slot.tokens), on_disk=True) >= WORTH_WRITING:
                self._stash(slot)

    def close(self) -> None:
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        for slot in reversed(self.free if self._states.has_disk else []):
            unsaved = self._states.missing(slot.label, len(slot.tokens), on_disk=True)
            if unsaved and time.monotonic() < deadline and (entry := self._copy_out(slot)):
                self._states.write_at_shutdown(entry)
        self._states.close(deadline)

    def _label(self, tokens: Sequence[int], adapter: str, cache_owner: CacheOwner) -> str:
        return digest(cache_owner.owner, self._backend.fingerprint(adapter)) + spell(tokens)

    def _continuing(self, shared: dict[Slot, int], user: str, *, may_cut: bool) -> Slot | None:
        """The free slot that a prompt goes on from. Sharing a persona with it is not that."""

        def goes_on(slot: Slot) -> bool:
            lost = len(slot.tokens) - shared[slot]
            is_own = may_cut and slot.users == {user}
            return shared[slot] > 0 and (not lost or (is_own and lost <= shared[slot]))

        return max(filter(goes_on, self.free), key=shared.__getitem__, default=None)

    def _spare(self, beside: bool) -> Slot | None:
        """The coldest slot, if taking it loses no state that a request has used."""
        # The last one was just prepared for this conversation's present state.
        coldest = sorted(self.free[:-1] if beside else self.free, key=lambda slot: slot.used)
        for slot in [slot for slot in self.free if not slot.tokens] + (coldest or self.free):
            if not slot.tokens or slot.prefetched or self._is_safe(slot):
                return slot
        return None

    def _is_safe(self, slot: Slot) -> bool:
        if self._states.has_ram and self._is_worth_keeping(slot, 0):
            self._stash(slot)
        return self._states.has_ram and not self._is_worth_keeping(slot, 0)

    def _usable(self, held: str, label: str) -> int:
        """A model that cannot rewind can use only a whole prefix."""
        shared = shared_tokens(held, label)
        return shared if self._rewinds or KEY_LENGTH + shared == len(held) else 0

    def _fill(self, slot: Slot, label: str, shared: dict[Slot, int]) -> None:
        """Leave in `slot` the longest prefix of `label` that is worth fetching."""
        worth: dict[Slot | CacheEntry, float] = {slot: shared[slot]}
        slot.filled_from = "slot"
        for entry in self._states.nearest(label):
            # Putting state back is quicker than taking it out, and quickest from RAM.
            speed = _COPIED_PER_COMPUTED * (8 if self._states.in_ram(entry) else 2)
            worth[entry] = self._usable(entry.label, label) - entry.length / speed
        for other in self._all:
            worth.setdefault(other, shared[other] - len(other.tokens) / _COPIED_PER_COMPUTED)
        if self._is_worth_keeping(slot, shared[slot]):
            self._stash(slot)
        # State that was saved past a sliding window may turn out not to rewind.
        for origin in sorted(worth, key=worth.__getitem__, reverse=True):
            if origin is not slot and worth[origin] > 0:
                self._fetch(slot, origin)
            self.cut(slot, shared_tokens(slot.label, label))
            if slot.tokens:
                break
        slot.key = label[:KEY_LENGTH]

    def _is_worth_keeping(self, slot: Slot, staying: int) -> bool:
        """Whether a copy costs less than computing again what would be lost."""
        length = len(slot.tokens)
        least = max(length / _COPIED_PER_COMPUTED, _FEWEST_KEPT)
        has_tier = self._states.has_ram or self._states.has_disk
        return (
            has_tier
            and length - staying > least
            and self._states.missing(slot.label, length) > least
        )

    def _fetch(self, slot: Slot, origin: Slot | CacheEntry) -> None:
        entry = origin if isinstance(origin, CacheEntry) else self._stash(origin)
        if entry is None or (state := self._states.read(entry)) is None:
            return
        try:
            self._backend.load(slot.index, state)
        except Exception as error:
            log.warning("Saved attention state was refused (%s), and is computed again.", error)
            self._states.discard(entry)
            self.cut(slot, 0)
        else:
            slot.key, slot.tokens = entry.label[:KEY_LENGTH], [*map(ord, entry.label[KEY_LENGTH:])]
            if origin is entry:
                slot.filled_from = "disk" if entry.state is None else "ram"

    def _stash(self, slot: Slot) -> CacheEntry | None:
        if entry := self._copy_out(slot):
            self._states.keep(entry)
        return entry

    def _copy_out(self, slot: Slot) -> CacheEntry | None:
        try:
            state = self._backend.save(slot.index)
        except Exception as error:
            log.warning("Attention state could not be saved: %r", error)
            return None
        return CacheEntry(
            slot.label, state.nbytes, set(slot.users), slot.used, slot.prefetched, state
        )
