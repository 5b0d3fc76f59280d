"""Prefetch: using idle time to prefill what a conversation's next prompt is known to start with."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

from cachetools import FIFOCache

from sessions.backends.base import Chunk
from sessions.engine.base import CacheOwner, Prefix, PrefixHint
from sessions.engine.kv_cache.disk import Reading
from sessions.engine.kv_cache.key import CacheKey
from sessions.engine.kv_cache.slot import Slot
from sessions.engine.kv_cache.slots import Slots
from sessions.pictures.tiles import end_of_text

log = logging.getLogger(__name__)

MAX_HINTS = 16
"""Only the newest hints are kept, however many conversations a script creates."""

Task = TypeVar("Task")


class HintQueue(Generic[Task]):
    """The pending prefetch task of each conversation. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tasks = FIFOCache[CacheOwner, Task](MAX_HINTS)
        """Oldest first."""

    @property
    def has_hints(self) -> bool:
        return bool(self._tasks)

    def add(self, cache_owner: CacheOwner, task: Task) -> None:
        with self._lock:
            self._tasks.pop(cache_owner, None)
            self._tasks[cache_owner] = task

    def drop(self, cache_owner: CacheOwner) -> None:
        with self._lock:
            self._tasks.pop(cache_owner, None)

    def newest(self) -> tuple[CacheOwner, Task] | None:
        with self._lock:
            return [None, *self._tasks.items()][-1]

    def update(self, cache_owner: CacheOwner, task: Task, remaining: Task | None) -> None:
        """Replace `task` with what remains of it, unless it was dropped or replaced meanwhile."""
        with self._lock:
            if self._tasks.get(cache_owner) is not task:
                return
            if remaining:
                self._tasks[cache_owner] = remaining
            else:
                del self._tasks[cache_owner]


class _Progress(NamedTuple):
    """Where the last prefetch step left off."""

    prefix: Prefix
    slot: Slot
    key: CacheKey


class Prefetcher(HintQueue[PrefixHint | list[Prefix]]):
    """Prefills hinted prefixes in free slots, newest hint first and one chunk at a time.

    A task starts as a hint, and becomes a list of prefixes once it is the newest. Evaluating a hint
    reads the database and renders a template, so it runs on a worker thread.
    """

    def __init__(self, slots: Slots, wake_engine: Callable[[], None]) -> None:
        super().__init__()
        self._slots = slots
        self._wake_engine = wake_engine
        self._worker = ThreadPoolExecutor(1, "prefix-hints")
        self._is_evaluating = False
        self._progress: _Progress | None = None
        self._reading: Reading | None = None

    @property
    def can_step(self) -> bool:
        is_reading = self._reading and not self._reading.done()
        return self.has_hints and not (self._is_evaluating or is_reading)

    def step(self, max_tokens: int) -> None:
        """Prefill one chunk, or start evaluating a hint. No slot is reserved between steps."""
        if not (newest := self.newest()):
            return
        cache_owner, task = newest
        if not isinstance(task, list):
            self._is_evaluating = True
            self._worker.submit(self._evaluate, cache_owner, task)
            return
        try:
            if self._waits_for_file(cache_owner, task[0]):
                return
            is_complete = self._prefill_chunk(cache_owner, task[0], max_tokens)
        except Exception:
            log.exception("Prefetch failed.")
            self.update(cache_owner, task, None)
        else:
            if is_complete:
                self.update(cache_owner, task, task[1:])
        self._reading = None

    def drop_unused_file(self) -> None:
        if not self.has_hints:
            self._reading = None

    def close(self) -> None:
        """Wait for a hint that is being evaluated, because the database is closed next."""
        self._worker.shutdown()

    def _evaluate(self, cache_owner: CacheOwner, hint: PrefixHint) -> None:
        try:
            prefixes = list(hint())
        except Exception:
            log.exception("Prefetch failed.")
            prefixes = []
        self.update(cache_owner, hint, prefixes)
        self._is_evaluating = False
        self._wake_engine()

    def _waits_for_file(self, cache_owner: CacheOwner, prefix: Prefix) -> bool:
        if self._slot_in_progress(prefix):
            return False
        self._reading = self._slots.start_reading(prefix.tokens, prefix.adapter, cache_owner)
        if not self._reading or self._reading.done():
            return False
        self._reading.add_done_callback(lambda _: self._wake_engine())
        return True

    def _prefill_chunk(self, cache_owner: CacheOwner, prefix: Prefix, max_tokens: int) -> bool:
        """Returns whether nothing more can be done for this prefix."""
        # Choosing a slot anew at every step could undo the previous step, and so never end.
        slot = self._slot_in_progress(prefix) or self._slots.slot_for_prefetch(prefix, cache_owner)
        if slot is None or len(slot.tokens) == len(prefix.tokens):
            return True
        start = len(slot.tokens)
        end = slot.checkpoints.chunk_end(
            start, end_of_text(prefix.tiles, start, start + max_tokens)
        )
        tile = prefix.tiles.get(start)
        tokens = tile.cells if tile else prefix.tokens[start:end]
        self._slots.append([Chunk(slot.index, tokens, 0, tile)], prefix.adapter)
        # Others held only its start.
        slot.conversations, slot.held = {cache_owner.conversation: prefix.revision}, prefix.held
        self._slots.checkpoint_if_due(slot)
        self._slots.schedule_save(slot)
        self._progress = _Progress(prefix, slot, slot.key)
        return len(slot.tokens) == len(prefix.tokens)

    def _slot_in_progress(self, prefix: Prefix) -> Slot | None:
        """The slot of the last step, if that was for `prefix` and no request has changed it."""
        last = self._progress
        if last and last.prefix is prefix and last.slot.key == last.key:
            return last.slot
        return None
