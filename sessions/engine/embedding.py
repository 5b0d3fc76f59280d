"""Runs an embedding model on the engine thread, in batches short enough not to stall chat."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from sessions.backends.embedding.base import MAX_BATCH_INPUTS, Embedder, Vectors
from sessions.engine.base import SAVE_SECONDS, stopping
from sessions.engine.thread import EngineThread
from sessions.errors import SessionsError
from sessions.plumbing.round_robin import RoundRobin
from sessions.plumbing.shutdown import Shutdown

BATCH_SECONDS = 0.05
"""The time that a batch aims at. Chat streams pause for this long."""

_FIRST_BATCH_TOKENS = 32
_CHECK_SECONDS = 0.1  # How often a waiting request looks for a disconnect.


@dataclass(eq=False)
class _Job:
    """One request's inputs and results."""

    inputs: Sequence[Sequence[int]]
    vectors: Vectors
    pending: list[int]
    """The indices of the inputs still to compute, longest first, so a batch has little padding."""
    done: threading.Event = field(default_factory=threading.Event)
    error: Exception | None = None


class EmbeddingEngine:
    """A loaded embedding model, which shares the engine thread as a chat model does."""

    failure: Exception | None = None

    def __init__(self, embedder: Embedder, thread: EngineThread) -> None:
        self.embedder = embedder
        self._thread = thread
        self._lock = threading.Lock()
        self._jobs = RoundRobin[_Job]()
        """By API key."""
        self._batch_tokens = min(_FIRST_BATCH_TOKENS, embedder.batch_size)
        self._shutdown = Shutdown()
        self._is_closing = False
        self._has_ended = threading.Event()
        thread.add(self)

    def embed(
        self, inputs: Sequence[Sequence[int]], owner: str, raise_if_dropped: Callable[[], None]
    ) -> Vectors:
        """API keys alternate batch by batch, and so do the requests of one key."""
        vectors = np.empty((len(inputs), self.embedder.dimensions), np.float32)
        job = _Job(inputs, vectors, sorted(range(len(inputs)), key=lambda n: -len(inputs[n])))
        with self._lock:
            self._jobs.add(owner, job)
        self._thread.wake()
        try:
            while not job.done.wait(_CHECK_SECONDS):
                raise_if_dropped()
                if self._shutdown.is_overdue:
                    raise stopping()
        finally:
            with self._lock:
                self._jobs.remove(owner, job)
        if job.error:
            raise job.error
        if not np.isfinite(vectors).all():
            raise SessionsError("The embedding model gave values that are not finite numbers.")
        return vectors

    def stop(self, grace_seconds: float = 0) -> None:
        """Requests that are still running after the grace period fail."""
        self._shutdown.begin(grace_seconds)

    def close(self, save_seconds: float = SAVE_SECONDS) -> None:
        """Free the model after any running batch. There is nothing to save."""
        self.stop()
        self._is_closing = True
        self._thread.wake()
        self._has_ended.wait(max(save_seconds, SAVE_SECONDS))

    # The `Task` protocol.

    @property
    def has_requests(self) -> bool:
        return bool(self._jobs)

    def seconds_until_work(self) -> float:
        return 0 if self._jobs or self._is_closing else math.inf

    def poll(self) -> bool:
        if not self._is_closing:
            return True
        self.embedder.close()
        self._has_ended.set()
        return False

    def step(self, is_shared: bool) -> None:
        with self._lock:
            if not self._jobs:  # The request was dropped just now.
                return
            owner, job = self._jobs.first()
        try:
            self._compute_batch(job)
        except Exception as error:
            job.error = error
        is_done = job.error or not job.pending
        with self._lock:
            if self._jobs.remove(owner, job) and not is_done:
                self._jobs.add(owner, job)
            self._jobs.served(owner)
        if is_done:
            job.done.set()

    def maintain(self, is_idle: bool) -> None:
        pass

    def _compute_batch(self, job: _Job) -> None:
        began = time.monotonic()
        if self._shutdown.is_overdue:
            raise stopping()
        width = len(job.inputs[job.pending[0]])
        count = min(max(self._batch_tokens // width, 1), MAX_BATCH_INPUTS)
        indices = job.pending[:count]
        job.vectors[indices] = self.embedder.embed([job.inputs[index] for index in indices])
        del job.pending[:count]
        self._adapt(len(indices) * width, time.monotonic() - began)

    def _adapt(self, tokens: int, seconds: float) -> None:
        """Move the batch size towards what takes `BATCH_SECONDS`, by at most a factor of two."""
        size = self._batch_tokens
        fitting = int(tokens * BATCH_SECONDS / max(seconds, 1e-6))
        if seconds > BATCH_SECONDS:
            size = max(fitting, size // 2, 1)
        elif fitting > size:  # A short query is mostly overhead, so it never lowers the size.
            size = min(fitting, 2 * size)
        self._batch_tokens = min(size, self.embedder.batch_size)
