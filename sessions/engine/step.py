"""One step of the local engine: schedule, draft, run the forward pass, post-process."""

import logging

from sessions.backends.base import Chunk, Logits
from sessions.engine.kv_cache.slot import Slot
from sessions.engine.kv_cache.slots import Slots
from sessions.engine.scheduler import Batch, Scheduler
from sessions.engine.sequence import Sequence
from sessions.engine.speculative.speculator import Speculator
from sessions.errors import SessionsError

log = logging.getLogger(__name__)


def run_step(slots: Slots, scheduler: Scheduler, speculator: Speculator) -> None:
    """Compute the next batch, if there is one. Raises if the back end can compute nothing more."""
    batch = scheduler.schedule()
    if not batch:
        return
    try:
        with speculator.drafting(batch):
            outputs = slots.append(list(batch.values()), next(iter(batch)).adapter)
    except Exception as error:
        _recover(slots, scheduler, batch, error)
    else:
        for (sequence, chunk), logits in zip(batch.items(), outputs, strict=True):
            _post_process(slots, scheduler.running[sequence], sequence, chunk, logits)
    scheduler.release_finished()


def _post_process(
    slots: Slots, slot: Slot, sequence: Sequence, chunk: Chunk, logits: Logits
) -> None:
    """Score or sample from the logits. An error here fails only this sequence."""
    start = len(slot.tokens) - len(chunk.tokens)
    try:
        if sequence.is_scoring:
            sequence.score_prompt(start, logits)
        elif chunk.outputs:
            draft_start = len(chunk.tokens) - chunk.outputs + 1
            sequence.advance(logits, draft=chunk.tokens[draft_start:])
            last = len(sequence.tokens) - 1
            if len(slot.tokens) > last and slot.tokens[last:] != sequence.tokens[last:]:
                slots.truncate(slot, last)  # The rest of the draft was rejected.
        slots.checkpoint_if_due(slot)
    except Exception as error:
        slots.truncate(slot, 0)
        _fail([sequence], error)


def _recover(slots: Slots, scheduler: Scheduler, batch: Batch, error: Exception) -> None:
    """After a failed forward pass, retry in smaller batches or fail the request at fault."""
    emptied = scheduler.running[next(iter(batch))]
    slots.truncate(emptied, 0)
    try:
        slots.append([Chunk(emptied.index, [0])])
    except Exception:  # Not even one token works, as after a CUDA fault. The engine must end.
        _fail(list(batch), error)
        raise
    slots.truncate(emptied, 0)
    limits = scheduler.limits
    tokens = sum(len(chunk.tokens) for chunk in batch.values())
    is_tile = any(chunk.tile for chunk in batch.values())  # It cannot be made smaller.
    if not is_tile and limits.lower(len(batch), tokens):
        log.warning(
            "A batch failed (sequences: %d, tokens: %d): %s. "
            "Retrying with smaller batches (sequences: %d, tokens: %d).",
            len(batch),
            tokens,
            error,
            limits.sequences,
            limits.tokens,
        )
    else:
        _fail(list(batch), error)
        limits.restore()  # The request was at fault, not the batch size.


def _fail(sequences: list[Sequence], error: Exception) -> None:
    if not isinstance(error, SessionsError):
        log.error("Generation failed.", exc_info=error)
        error = SessionsError(f"Generation failed: {error}. Nothing was stored.")
    for sequence in sequences:
        sequence.fail(error)
