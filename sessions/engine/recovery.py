"""What the engine does when a forward pass or a sequence fails."""

import logging

from sessions.backends.base import Backend, Chunk
from sessions.engine.kv_cache.slots import Slots
from sessions.engine.scheduler import Batch, Scheduler
from sessions.engine.sequence import Sequence
from sessions.errors import SessionsError

log = logging.getLogger(__name__)


def recover(
    backend: Backend, slots: Slots, scheduler: Scheduler, batch: Batch, error: Exception
) -> None:
    """After a failed forward pass, retry in smaller batches or fail the request at fault."""
    used = [scheduler.running[sequence] for sequence in batch]
    for slot in used:
        slots.truncate(slot, 0)
    try:
        backend.forward([Chunk(used[0].index, [0])])
    except Exception:  # Not even one token works, as after a CUDA fault. The process must end.
        fail(list(batch), error)
        raise
    slots.truncate(used[0], 0)
    limits = scheduler.limits
    tokens = sum(len(chunk.tokens) for chunk in batch.values())
    if limits.lower(len(batch), tokens):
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
        fail(list(batch), error)
        limits.restore()  # The request was at fault, not the batch size.


def fail(sequences: list[Sequence], error: Exception) -> None:
    if not isinstance(error, SessionsError):
        log.error("Generation failed.", exc_info=error)
        error = SessionsError(f"Generation failed: {error}. Nothing was stored.")
    for sequence in sequences:
        sequence.fail(error)
