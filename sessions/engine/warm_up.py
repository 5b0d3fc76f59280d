"""The first forward passes, which show that a model runs and what kind of KV cache it has."""

import logging
import math
from typing import NamedTuple

from sessions.backends.base import Backend, Chunk

log = logging.getLogger(__name__)


class CacheShape(NamedTuple):
    rewindable_length: float = math.inf
    """The length up to which a KV cache rewinds to any position.

    That is infinite with full attention, the window's size with a sliding window, and 0 with
    recurrent state.
    """
    fixed_bytes: int = 0
    """Of recurrent state, or of full sliding windows."""
    bytes_per_token: int = 0

    def size(self, tokens: int) -> int:
        return self.fixed_bytes + self.bytes_per_token * tokens


def warm_up(backend: Backend) -> CacheShape:
    sizes = []
    window_sizes = []
    for _ in range(2):
        backend.forward([Chunk(0, [0])])
        sizes.append(backend.save(0).nbytes)
        window_sizes.append(backend.checkpoint(0).nbytes if backend.sliding_window else 0)
    can_rewind = backend.rewind(0, 1) == 1
    backend.rewind(0, 0)
    growth, window_growth = sizes[1] - sizes[0], window_sizes[1] - window_sizes[0]
    capacity = backend.capacity
    shape = CacheShape(
        (backend.sliding_window or math.inf) if can_rewind else 0,
        sizes[0] - growth + window_growth * min(backend.sliding_window, capacity.context),
        growth - window_growth,
    )
    size = shape.fixed_bytes * backend.slots + shape.bytes_per_token * capacity.total
    log.info("KV cache: about %d MB for %s.", size / 1e6, capacity.describe(backend.slots))
    return shape
