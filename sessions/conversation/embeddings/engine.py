"""Runs an embedding model on the engine thread, in batches short enough not to stall chat."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sessions.backends.embedding.base import MAX_BATCH_INPUTS, Embedder, Vectors
from sessions.conversation.store.fair_lock import FairLock
from sessions.engine.base import stopping
from sessions.engine.thread import EngineThread
from sessions.errors import SessionsError

BATCH_SECONDS = 0.05
"""The time that a batch aims at. Chat streams pause for this long."""

_FIRST_BATCH_TOKENS = 32
_LONGEST_WAIT_SECONDS = 600


class EmbeddingEngine:
    """A loaded embedding model, as the registry holds it. Any thread may use it."""

    failure: Exception | None = None

    def __init__(self, embedder: Embedder, thread: EngineThread) -> None:
        self.embedder = embedder
        self._thread = thread
        self._turns = FairLock("The embedding model is busy. Try again shortly.")
        self._batch_tokens = min(_FIRST_BATCH_TOKENS, embedder.batch_size)
        self._stop_at = math.inf

    def embed(
        self, inputs: Sequence[Sequence[int]], owner: str, raise_if_dropped: Callable[[], None]
    ) -> Vectors:
        """API keys take turns, one batch each, and so do the requests of one key."""
        vectors = np.empty((len(inputs), self.embedder.dimensions), np.float32)
        # Inputs of similar length need little padding. The longest come first.
        pending = sorted(range(len(inputs)), key=lambda index: -len(inputs[index]))
        while pending:
            with self._turns.held(owner, time.monotonic() + _LONGEST_WAIT_SECONDS):
                raise_if_dropped()
                count = min(max(self._batch_tokens // len(inputs[pending[0]]), 1), MAX_BATCH_INPUTS)
                batch = [inputs[index] for index in pending[:count]]
                vectors[pending[:count]] = self._thread.call(partial(self._compute, batch))
            del pending[:count]
        if not np.isfinite(vectors).all():
            raise SessionsError("The embedding model gave values that are not finite numbers.")
        return vectors

    def stop(self, grace_seconds: float = 0) -> None:
        """Running requests fail at their first batch after the grace period."""
        self._stop_at = min(self._stop_at, time.monotonic() + grace_seconds)

    def close(self, save_seconds: float = 0) -> None:
        """Free the model, after any batch that is being computed."""
        self.stop()
        with self._turns.held("", time.monotonic() + _LONGEST_WAIT_SECONDS):
            self.embedder.close()

    def _compute(self, batch: list[Sequence[int]]) -> Vectors:
        began = time.monotonic()
        if began >= self._stop_at:
            raise stopping()
        vectors = self.embedder.embed(batch)
        self._adapt(len(batch) * len(batch[0]), time.monotonic() - began)
        return vectors

    def _adapt(self, tokens: int, seconds: float) -> None:
        """Move the batch size towards what takes `BATCH_SECONDS`, by at most a factor of two."""
        size = self._batch_tokens
        fitting = int(tokens * BATCH_SECONDS / max(seconds, 1e-6))
        if seconds > BATCH_SECONDS:
            size = max(fitting, size // 2, 1)
        elif fitting > size:  # A short query is mostly overhead, so it never lowers the size.
            size = min(fitting, 2 * size)
        self._batch_tokens = min(size, self.embedder.batch_size)
