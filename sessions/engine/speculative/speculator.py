"""Adds drafts to a batch, between scheduling and the forward pass."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from sessions.backends.base import Backend, Chunk
from sessions.backends.drafted import DraftedBackend
from sessions.engine.kv_cache.slot import Slot
from sessions.engine.kv_cache.slots import Slots
from sessions.engine.scheduler import Batch, Scheduler
from sessions.engine.speculative.costs import Costs
from sessions.engine.speculative.drafts import MAX_DRAFT, Draft, Drafter, Drafts
from sessions.engine.speculative.lookup import ForcedText, PromptLookup
from sessions.engine.speculative.model_drafter import ModelDrafter


class Speculator:
    """Asks the drafters, and keeps as much of their drafts as is expected to save time."""

    def __init__(
        self, backend: Backend, slots: Slots, scheduler: Scheduler, *, is_on: bool
    ) -> None:
        self._slots, self._scheduler = slots, scheduler
        self._model = ModelDrafter(backend) if isinstance(backend, DraftedBackend) else None
        self._drafters: list[Drafter] = [ForcedText(), PromptLookup()] if is_on else []
        if self._model:
            self._drafters.append(self._model)
        self._costs: dict[int, Costs] = {}

    @contextmanager
    def drafting(self, batch: Batch) -> Iterator[None]:
        """Extend the batch's chunks. The block runs the forward pass, which is timed."""
        is_decoding = all(s.sampled and len(c.tokens) == c.outputs for s, c in batch.items())
        timing = self._add_drafts(batch) if self._drafters and is_decoding else nullcontext()
        with timing:
            yield

    @property
    def lagging_slot(self) -> Slot | None:
        """A free slot in which the draft model has tokens to compute, most recently used first."""
        model = self._model
        return next(filter(model.lags, reversed(self._slots.free)), None) if model else None

    def catch_up(self, slot: Slot) -> None:
        """Prefill one chunk in the draft model. The slot is saved once that has ended."""
        assert self._model
        self._model.catch_up(slot, self._scheduler.prefill_chunk)
        self._slots.schedule_save(slot)

    def _add_drafts(self, batch: Batch) -> AbstractContextManager[None]:
        streams = len(batch)
        if streams not in self._costs or self._costs[streams].is_outdated:
            self._costs[streams] = Costs(streams)
        costs = self._costs[streams]
        if not costs.has_unit:
            return costs.timing_pass(0)
        drafts = self._empty_drafts(batch, costs)
        for drafter in self._drafters:
            drafter.propose(drafts)
        drafts.trim()
        for draft in drafts.all:
            if draft.needs_checkpoint():
                with costs.timing("checkpoint"):
                    self._slots.checkpoint(draft.slot)
                if len(draft.slot.tokens) not in draft.slot.checkpoints.states:  # It has no room.
                    draft.truncate(int(draft.rollback))
            tokens = [*batch[draft.sequence].tokens, *draft.tokens]
            batch[draft.sequence] = Chunk(draft.slot.index, tokens, outputs=len(tokens))
        count = sum(len(draft.tokens) for draft in drafts.all)
        expected = streams + sum(sum(draft.chances) for draft in drafts.all)
        costs.record_step(expected, 1 + costs.of_drafts(count) + drafts.spent)
        return costs.timing_pass(count)

    def _empty_drafts(self, batch: Batch, costs: Costs) -> Drafts:
        # A draft never evicts a KV cache, and the draft model has no more room than the target.
        room = min(self._scheduler.limits.tokens, self._slots.free_tokens) // len(batch) - 1
        room = min(room, costs.most_tokens // len(batch))
        drafts = []
        for sequence in batch:
            slot = self._scheduler.running[sequence]
            rollback = self._slots.rollback(slot)
            most = MAX_DRAFT if self._slots.takes_checkpoints else min(MAX_DRAFT, rollback)
            max_tokens = max(min(int(most), room, sequence.tokens_left - 1), 0)
            drafts.append(Draft(sequence, slot, max_tokens, rollback))
        return Drafts(drafts, costs, any(draft.rollback < MAX_DRAFT for draft in drafts))
