"""The first forward passes, which show that a model runs and what kind of KV cache it has."""

import logging
import math

from sessions.backends.base import Backend, Chunk

log = logging.getLogger(__name__)


def warm_up(backend: Backend) -> float:
    """Log the KV cache's size, and return the length up to which it rewinds to any position.

    That is infinite with full attention, the window's size with a sliding window, and 0 with
    recurrent state.
    """
    sizes = []
    window_sizes = []
    for _ in range(2):
        backend.forward([Chunk(0, [0])])
        sizes.append(backend.save(0).nbytes)
        window_sizes.append(backend.checkpoint(0).nbytes if backend.sliding_window else 0)
    can_rewind = backend.rewind(0, 1) == 1
    backend.rewind(0, 0)
    slot_bytes = sizes[0] + (sizes[1] - sizes[0]) * (backend.context - 1)
    beyond_window = max(backend.context - backend.sliding_window, 0)
    slot_bytes -= (window_sizes[1] - window_sizes[0]) * beyond_window
    log.info(
        "Context: %d tokens in each of %d slots, which takes about %d MB.",
        backend.context,
        backend.slots,
        slot_bytes * backend.slots / 1e6,
    )
    if not can_rewind:
        return 0
    return backend.sliding_window or math.inf
