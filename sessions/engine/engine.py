"""The engine: one thread that owns the back end and steps all running jobs together."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue

from sessions.backends import autotune, hardware
from sessions.backends.base import Backend, Chunk, Logits
from sessions.config.settings import EngineSettings
from sessions.engine.base import CacheOwner, EventStream, ModelInfo, PrefixHint, Request, stopping
from sessions.engine.kv_cache.prefetch import Prefetcher
from sessions.engine.kv_cache.slots import Slot, Slots
from sessions.engine.kv_cache.tiers import CacheTiers
from sessions.engine.scheduler import Scheduler
from sessions.engine.sequence import Sequence
from sessions.errors import SessionsError

log = logging.getLogger(__name__)

_QUIET_SECONDS = 0.03  # Before reading ahead: a bot's next request often follows at once.


@dataclass
class _Forget:
    cache_owner: CacheOwner
    done: threading.Event = field(default_factory=threading.Event)


class LocalEngine:
    def __init__(
        self,
        load: Callable[[], Backend],
        settings: EngineSettings,
        state_folder: Path | None = None,
    ) -> None:
        """Returns once the model can generate, or raises what `load` raised.

        `load` runs on the engine's thread too: one compute call from another thread gives OpenMP
        a second team of threads, which slows every later step by a third.
        """
        self._settings, self._state_folder = settings, state_folder
        self._inbox: SimpleQueue[Sequence | _Forget | None] = SimpleQueue()
        self._inbox_lock = threading.Lock()
        self._deadline = math.inf
        self._ended = False
        self.failure: Exception | None = None
        self.outage: str | None = None
        self._quiet_from, self._working_since = 0.0, math.inf
        self._waiting: deque[Sequence] = deque()
        self._running: dict[Sequence, Slot] = {}
        loaded: Future[ModelInfo] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(load, loaded), name="engine", daemon=True
        )
        self._thread.start()
        self.model = loaded.result()

    @property
    def accepting(self) -> bool:
        return self._deadline == math.inf

    @property
    def generating(self) -> int:
        return len(self._running)

    def is_stuck(self, seconds: float) -> bool:
        return time.monotonic() - self._working_since > seconds

    def submit(self, request: Request) -> EventStream:
        if not self.accepting:  # Before the jobs are made, which can take long.
            raise stopping()
        stream = EventStream(request.params.n)
        leader = Sequence(request, self.model, stream)
        others = (
            Sequence(request, self.model, stream, leader, n) for n in range(1, request.params.n)
        )
        if not all(map(self._post, [leader, *others])):
            raise stopping()
        return stream

    def prefetch(self, cache_owner: CacheOwner, hint: PrefixHint) -> None:
        if self._settings.read_ahead:
            self._ahead.prefetch(cache_owner, hint)
            self._post(None)

    def forget(self, cache_owner: CacheOwner) -> None:
        if self._post(order := _Forget(cache_owner)):
            order.done.wait()

    def stop(self, grace_seconds: float = 0) -> None:
        self._deadline = min(self._deadline, time.monotonic() + grace_seconds)
        self._inbox.put(None)

    def close(self) -> None:
        self.stop()
        self.wait()

    def wait(self, seconds: float | None = None) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _post(self, message: Sequence | _Forget | None) -> bool:
        with self._inbox_lock:
            if not self._ended:
                self._inbox.put(message)
            return not self._ended

    def _run(self, load: Callable[[], Backend], loaded: Future[ModelInfo]) -> None:
        try:
            loaded.set_result(self._start(load()))
        except BaseException as error:
            loaded.set_exception(error)
            return
        try:
            while self.accepting or (self._running and time.monotonic() < self._deadline):
                self._work()
        except Exception as error:
            self.failure = error
        self._end()

    def _start(self, backend: Backend) -> ModelInfo:
        self._backend, settings = backend, self._settings
        rewinds = _warm_up(backend)
        machine = settings.threads or hardware.usable_cores()
        chunk = settings.chunk or autotune.best_chunk(backend, settings.cache_folder, machine)
        chunk = min(chunk, backend.batch_size)
        self._slots = Slots(backend, CacheTiers(settings, self._state_folder), rewinds=rewinds)
        self._ahead = Prefetcher(backend, self._slots, chunk)
        self._scheduler = Scheduler(
            backend.batch_size, backend.slots, chunk, drafting=settings.draft and rewinds
        )
        return ModelInfo(
            kind=backend.kind,
            tokenizer=backend.tokenizer,
            context=backend.context,
            adapters=backend.adapters,
        )

    def _work(self) -> None:
        """Requests come first, then saving what a crash would lose, then reading ahead."""
        next_save = self._slots.next_save
        if self._running or self._waiting:
            self._collect(0)
        else:
            wake = min(next_save, self._quiet_from if self._ahead else math.inf)
            self._working_since = math.inf
            self._collect(wake - time.monotonic())
        self._working_since = time.monotonic()
        self._admit()
        now = time.monotonic()
        if self._running:
            self._step()
            self._quiet_from = time.monotonic() + _QUIET_SECONDS
        if next_save <= now:
            self._slots.save_one_idle()
        elif self._ahead and self._quiet_from <= now:
            self._ahead.step()

    def _end(self) -> None:
        with self._inbox_lock:
            self._ended, self._deadline = True, 0
        self._collect(0)
        for sequence in (*self._running, *self._waiting):
            if not sequence.done:
                sequence.fail(stopping())
        self._retire()
        if not self.failure:
            self._slots.close()
        self._backend.close()

    def _collect(self, seconds: float) -> None:
        """Take what has arrived, waiting at most so long for the first of it."""
        while seconds > 0 or not self._inbox.empty():
            try:
                message = self._inbox.get(timeout=seconds if 0 < seconds < math.inf else None)
            except Empty:
                return
            seconds, self._quiet_from = 0, time.monotonic() + _QUIET_SECONDS
            if isinstance(message, Sequence):
                self._waiting.append(message)
                self._ahead.drop(message.request.cache_owner)
            elif message:
                try:
                    self._forget(message.cache_owner)
                finally:
                    message.done.set()

    def _forget(self, cache_owner: CacheOwner) -> None:
        self._ahead.drop(cache_owner)
        for sequence in self._running:
            if sequence.request.cache_owner == cache_owner:
                sequence.finish("cancelled")
        self._retire()
        self._slots.forget(cache_owner.user)

    def _admit(self) -> None:
        """Free the slots that nobody waits on, and give free slots out in order of arrival."""
        for sequence in [sequence for sequence in self._running if sequence.unwanted]:
            sequence.finish("cancelled")
        self._retire()
        for sequence in [sequence for sequence in self._waiting if sequence.called_off]:
            sequence.finish("cancelled")
            self._waiting.remove(sequence)
        for sequence in list(self._waiting) if self._slots.free or not self.accepting else ():
            if not self.accepting:
                sequence.fail(stopping())
            elif not (self._slots.free and sequence.may_start):
                continue
            elif sequence.unwanted:
                sequence.finish("cancelled")
            else:
                sequence.start()
                wanted = sequence.tokens[:1] if sequence.is_scoring else sequence.tokens
                self._running[sequence] = slot = self._slots.claim(
                    wanted, sequence.adapter, sequence.request.cache_owner
                )
                sequence.cached_tokens, sequence.tier = len(slot.tokens), slot.filled_from
            self._waiting.remove(sequence)

    def _step(self) -> None:
        step = self._scheduler.next_step(self._running)
        try:
            outputs = self._backend.forward(list(step.values()), next(iter(step)).adapter)
        except Exception as error:
            self._recover(list(step), error)
            # If even this fails, as after a CUDA fault, only a new process can go on.
            slot = self._running[next(iter(step))]
            self._backend.forward([Chunk(slot.index, [0])])
            self._slots.cut(slot, 0)
        else:
            for (sequence, chunk), logits in zip(step.items(), outputs, strict=True):
                try:
                    self._advance(sequence, chunk, logits)
                except Exception as error:
                    self._recover([sequence], error)
        self._retire()

    def _advance(self, sequence: Sequence, chunk: Chunk, logits: Logits) -> None:
        slot = self._running[sequence]
        slot.tokens += chunk.tokens
        if sequence.is_scoring:
            sequence.score(len(slot.tokens) - len(chunk.tokens), logits)
        elif chunk.outputs:
            sequence.suspect = False
            sequence.advance(logits, draft=chunk.tokens[len(chunk.tokens) - chunk.outputs + 1 :])
            if len(slot.tokens) >= len(sequence.tokens):  # Part of the draft was wrong.
                self._slots.cut(slot, len(sequence.tokens) - 1)
                if not slot.tokens:  # Past its sliding window, a model may no longer rewind.
                    self._scheduler.drafting = False

    def _recover(self, sequences: list[Sequence], error: Exception) -> None:
        """A failing job fails alone: those that failed together start over, one at a time."""
        for sequence in sequences:
            self._slots.cut(self._running[sequence], 0)
            sequence.suspect = True
        if len(sequences) > 1:
            log.warning("A step failed (%s), so its requests are retried one by one.", error)
        elif isinstance(error, SessionsError):
            sequences[0].fail(error)
        else:
            log.error("Generation failed.", exc_info=error)
            sequences[0].fail(SessionsError(f"Generation failed: {error}. Nothing was stored."))

    def _retire(self) -> None:
        for sequence in [sequence for sequence in self._running if sequence.done]:
            self._slots.release(self._running.pop(sequence))


def _warm_up(backend: Backend) -> bool:
    """Proves that the model runs before anyone is told so, and says whether it can rewind."""
    sizes = []
    for _ in range(2):
        backend.forward([Chunk(0, [0])])
        sizes.append(backend.save(0).nbytes)
    rewinds = backend.rewind(0, 1) == 1
    backend.rewind(0, 0)
    slot_bytes = sizes[0] + (sizes[1] - sizes[0]) * (backend.context - 1)
    log.info(
        "Context: %d tokens in each of %d slots, which takes about %d MB.",
        backend.context,
        backend.slots,
        slot_bytes * backend.slots / 1e6,
    )
    return rewinds
