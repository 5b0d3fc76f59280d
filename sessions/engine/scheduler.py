"""Continuous batching: which sequences get a slot, and which tokens go into the next batch."""

import time
from collections.abc import Callable

from sessions.backends.base import BASE_MODEL, Chunk
from sessions.engine.base import PROMPT_TAIL, CacheOwner, Prefix, stopping
from sessions.engine.batch_limits import BatchLimits
from sessions.engine.fair_share import FairShare
from sessions.engine.kv_cache.slot import Slot
from sessions.engine.kv_cache.slots import Slots
from sessions.engine.reservations import Reservations
from sessions.engine.sequence import Sequence
from sessions.engine.shared_memory import SharedMemory
from sessions.engine.speculative.drafts import MAX_DRAFT
from sessions.pictures.tiles import end_of_text

Batch = dict[Sequence, Chunk]
"""The input of one forward pass. All its sequences use the same LoRA adapter."""

BATCHES_PER_ADAPTER = 16
"""Switching the adapter takes time, so each adapter gets this many batches in a row."""

_MAX_SCORED_CHUNK = 32  # Each scored token produces a row of logits as long as the vocabulary.


class Scheduler:
    """Owns the waiting queue and the running sequences. It never runs the model."""

    def __init__(
        self,
        slots: Slots,
        batch_size: int,
        prefill_chunk: int,
        *,
        time_slice: float,
        paused_bytes: int,
    ) -> None:
        """`prefill_chunk` caps a batch's prompt tokens while other sequences are decoding.

        `paused_bytes` is the memory for the KV caches of paused sequences.
        """
        self.waiting: list[Sequence] = []
        """In order of arrival. A paused sequence goes to the end."""
        self.running: dict[Sequence, Slot] = {}
        self.limits = BatchLimits(slots.count, batch_size)
        self.is_shared = False
        """Whether another model waits for the engine thread."""
        self._slots = slots
        self._prefill_chunk = prefill_chunk
        self._adapter = BASE_MODEL
        self._reservations = Reservations()
        self._fair_share = FairShare(time_slice)
        self._memory = SharedMemory(slots.capacity, time_slice, 1 + MAX_DRAFT)
        self._paused_bytes = paused_bytes
        self._adapter_batches_left = 0
        self._tile_began: float | None = None
        self._next_tile_at = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def prefill_chunk(self) -> int:
        return min(self._prefill_chunk, self.limits.tokens)

    def add(self, sequence: Sequence) -> None:
        last_stage = self._reservations.remove(sequence)
        sequence.has_reservation = last_stage is not None
        sequence.arrived = last_stage.arrived if last_stage else time.monotonic()
        self._enqueue(sequence)

    def schedule(self) -> Batch:
        """Drop cancelled sequences, fill the free slots, and return the next batch, if any."""
        self._drop_cancelled()
        while outgrown := self._memory.outgrown(self.running):
            self._pause(outgrown)
        if self.waiting:
            self._admit()
        if self.waiting and not self._has_slot_to_give:
            self._pause_for_slot()
        if self.waiting:
            self._pause_for_memory()
        self.limits.restore_if_due()
        return self._next_batch() if self.running else {}

    def release_finished(self) -> None:
        """Free the slots of finished sequences. Their KV cache stays in the slot for reuse."""
        self._fair_share.charge(self.running)
        for sequence in [sequence for sequence in self.running if sequence.done]:
            self._slots.release(self.running.pop(sequence))
            self._reservations.add(sequence)

    def cancel_running(self, cache_owner: CacheOwner) -> None:
        """Cancel the conversation's running and paused sequences."""

        def matches(sequence: Sequence) -> bool:
            return sequence.has_started and sequence.request.cache_owner == cache_owner

        for sequence in [*filter(matches, self.running), *self._take_waiting(matches)]:
            sequence.finish("cancelled")
        self.release_finished()

    def refuse_new(self) -> None:
        """At shutdown: fail the waiting sequences, except continuations."""
        for sequence in self._take_waiting(lambda sequence: not sequence.is_continuation):
            sequence.fail(stopping())

    def abort_all(self) -> None:
        """At the end of shutdown: fail every unfinished sequence."""
        for sequence in [*self.running, *self.waiting]:
            if not sequence.done:
                sequence.fail(stopping())
        self.waiting.clear()
        self.release_finished()

    def _take_waiting(self, matches: Callable[[Sequence], bool]) -> list[Sequence]:
        taken = [sequence for sequence in self.waiting if matches(sequence)]
        for sequence in taken:
            self.waiting.remove(sequence)
        return taken

    def _drop_cancelled(self) -> None:
        for sequence in self.running:
            if sequence.request.cancellation.poll():
                sequence.finish("cancelled")
        self.release_finished()
        # Polling costs a system call, so a waiting sequence is polled only on admission.
        for sequence in self._take_waiting(lambda each: bool(each.request.cancellation.reason)):
            sequence.finish("cancelled")

    def _enqueue(self, sequence: Sequence) -> None:
        self._memory.record_wait(sequence)
        self.waiting.append(sequence)

    def _admit(self) -> None:
        for sequence in self._readers():
            if self._slots.free and not sequence.is_held_up:
                if self._memory.fits(sequence, self.running):
                    self._start(sequence)
                sequence.reading = None
        while self._has_slot_to_give and (candidates := self._fitting(self._candidates())):
            sequence = self._fair_share.choose(candidates, self.running)
            if sequence.request.cancellation.poll():
                sequence.finish("cancelled")
                self.waiting.remove(sequence)
            else:
                self._start(sequence)

    def _readers(self) -> list[Sequence]:
        """The waiting sequences for which a slot and memory are kept while their files are read."""
        return [sequence for sequence in self.waiting if sequence.reading]

    @property
    def _has_slot_to_give(self) -> bool:
        return len(self._slots.free) > len(self._readers())

    def _fitting(self, candidates: list[Sequence]) -> list[Sequence]:
        holders = [*self.running, *self._readers(), *self._reservations.stages()]
        return self._memory.fitting(candidates, holders)

    def _candidates(self) -> list[Sequence]:
        """The waiting sequences that may take a slot now."""
        candidates = [s for s in self.waiting if not (s.is_held_up or s.reading)]
        if 0 < len(self._slots.free) - len(self._readers()) <= len(self._reservations.stages()):
            candidates = [s for s in candidates if s.is_continuation and not s.paused_kv_cache]
        paused = {
            sequence: sequence.paused_kv_cache.size
            for sequence in candidates
            if sequence.paused_kv_cache
        }
        if sum(paused.values()) > self._paused_bytes:
            # The memory is used up, so a lane must resume its replies before it starts more.
            lanes = {sequence.request.cache_owner.lane for sequence in paused}
            return [
                s
                for s in candidates
                if s.paused_kv_cache or s.request.cache_owner.lane not in lanes
            ]
        return candidates

    def _pause_for_slot(self) -> None:
        """Give one running sequence's slot to a waiting one, if that is fair."""
        candidates = self._fitting(self._candidates())
        if victim := self._fair_share.to_pause(candidates, self.running):
            self._pause(victim)
            self._start(self._fair_share.choose(candidates, self.running))

    def _pause_for_memory(self) -> None:
        """Give the KV cache memory of running sequences to a waiting one, if that is due."""
        candidates = self._candidates()
        fitting = set(self._fitting(candidates))
        victims = {
            s: self._memory.displaced_by(s, self.running) for s in candidates if s not in fitting
        }
        if due := [sequence for sequence in victims if victims[sequence]]:
            successor = self._fair_share.choose(due, self.running)
            if successor.request.cancellation.poll():
                return
            with self._memory.displacing():
                for victim in victims[successor]:
                    self._pause(victim)
                self._start(successor)

    def _pause(self, sequence: Sequence) -> None:
        self._fair_share.record_slot_change(sequence)
        sequence.pause(self._slots.release_and_keep(self.running.pop(sequence)))
        self._enqueue(sequence)

    def _start(self, sequence: Sequence) -> None:
        """Give a waiting sequence a free slot, unless its file has to be read first."""
        if not (sequence.reading or sequence.paused_kv_cache):
            reused, cache_owner = (
                sequence.tokens[: sequence.max_reused],
                sequence.request.cache_owner,
            )
            sequence.reading = self._slots.start_reading(reused, sequence.adapter, cache_owner)
            if sequence.is_held_up:
                return
        is_resumed, paused_kv_cache = sequence.has_started, sequence.paused_kv_cache
        sequence.start()
        request = sequence.request
        checkpoints = request.checkpoints
        if is_resumed:  # Its tokens now include the reply, so name the end of the real prompt.
            checkpoints = sorted({*checkpoints, max(len(request.prompt) - PROMPT_TAIL, 0)})
        prompt = Prefix(
            sequence.tokens,
            sequence.adapter,
            checkpoints=checkpoints,
            revision=request.revision,
            held=request.held,
        )
        slot = self._slots.claim(
            prompt,
            sequence.max_reused,
            request.cache_owner,
            paused_kv_cache,
            may_truncate=not request.is_background,
        )
        if not is_resumed:
            sequence.cached_tokens = len(slot.tokens)
            sequence.tier = slot.filled_from
        self.running[sequence] = slot
        self.waiting.remove(sequence)
        self._fair_share.record_slot_change(sequence)
        sequence.has_reservation, sequence.reading = False, None

    def _next_batch(self) -> Batch:
        """One token for each decoding sequence, plus prefill chunks. Or else one tile."""
        batch: Batch = {}
        prefilling, at_tile = [], []
        for sequence in self._next_sequences():
            if len(self.running[sequence].tokens) in sequence.request.tiles:
                at_tile.append(sequence)
            elif self._uncomputed(sequence) == 1:
                batch[sequence] = self._chunk(sequence, 1)
            else:
                prefilling.append(sequence)
        if self._is_tile_due(others_wait=bool(batch or prefilling)) and at_tile:
            return self._tile_batch(min(at_tile, key=self._uncomputed))
        if prefilling:
            self._add_prefill(batch, prefilling)
        return batch

    def _is_tile_due(self, *, others_wait: bool) -> bool:
        """After each tile, the other sequences get as much time as that has taken."""
        now = time.monotonic()
        if self._tile_began is not None:
            self._next_tile_at, self._tile_began = 2 * now - self._tile_began, None
        return not others_wait or now >= self._next_tile_at

    def _tile_batch(self, sequence: Sequence) -> Batch:
        slot, self._tile_began = self.running[sequence], time.monotonic()
        tile = sequence.request.tiles[len(slot.tokens)]
        return {sequence: Chunk(slot.index, tile.cells, 0, tile)}

    def _next_sequences(self) -> list[Sequence]:
        adapter = self._next_adapter()
        sequences = [sequence for sequence in self.running if sequence.adapter == adapter]
        if len(sequences) > self.limits.sequences:
            del sequences[self.limits.sequences :]
            for sequence in sequences:  # Round robin: these go to the back of the order.
                self.running[sequence] = self.running.pop(sequence)
        return sequences

    def _next_adapter(self) -> str:
        adapters = sorted({sequence.adapter for sequence in self.running})
        if self._adapter_batches_left <= 0 or self._adapter not in adapters:
            self._adapter = next((name for name in adapters if name > self._adapter), adapters[0])
            self._adapter_batches_left = BATCHES_PER_ADAPTER
        self._adapter_batches_left -= 1
        return self._adapter

    def _add_prefill(self, batch: Batch, prefilling: list[Sequence]) -> None:
        """Chunked prefill: a long prompt must not stall the sequences that are decoding."""
        budget = self.limits.tokens - len(batch)
        if self.is_shared or any(s.sampled or s.request.is_background for s in self.running):
            budget = min(budget, self._prefill_chunk)
        # Shortest first, so that a chat's next turn does not wait behind a long prompt.
        for sequence in sorted(prefilling, key=self._uncomputed):
            if budget <= 0:
                break
            batch[sequence] = self._chunk(sequence, budget)
            budget -= len(batch[sequence].tokens)

    def _uncomputed(self, sequence: Sequence) -> int:
        """The number of the sequence's tokens that are not yet in its KV cache."""
        return len(sequence.tokens) - len(self.running[sequence].tokens)

    def _chunk(self, sequence: Sequence, max_tokens: int) -> Chunk:
        slot = self.running[sequence]
        length = len(sequence.tokens)
        start = len(slot.tokens)
        end = end_of_text(sequence.request.tiles, start, min(start + max_tokens, length))
        end = slot.checkpoints.chunk_end(start, end)
        if sequence.is_scoring:
            end = min(end, start + _MAX_SCORED_CHUNK, length - 1)
            return Chunk(slot.index, sequence.tokens[start:end], outputs=end - start)
        # The batch size affects the logits' rounding. A cached prompt has only its last token
        # computed, so with a seed that token is computed separately the first time too.
        is_seeded = sequence.request.params.seed != -1
        if is_seeded and not sequence.sampled and end == length and end - start > 1:
            end -= 1
        return Chunk(slot.index, sequence.tokens[start:end], outputs=1 if end == length else 0)
