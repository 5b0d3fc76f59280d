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
from sessions.engine.base import Forecast, Model, Request, Source, Stream, stopping
from sessions.engine.kv_cache.prefetch import ReadAhead
from sessions.engine.kv_cache.slots import Slot, Slots
from sessions.engine.kv_cache.tiers import States
from sessions.engine.scheduler import Scheduler
from sessions.engine.sequence import Job
from sessions.errors import SessionsError

log = logging.getLogger(__name__)

_QUIET_SECONDS = 0.03  # Before reading ahead: a bot's next request often follows at once.


@dataclass
class _Forget:
    source: Source
    done: threading.Event = field(default_factory=threading.Event)


class Engine:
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
        self._inbox: SimpleQueue[Job | _Forget | None] = SimpleQueue()
        self._inbox_lock = threading.Lock()
        self._deadline = math.inf
        self._ended = False
        self.failure: Exception | None = None
        self.outage: str | None = None
        self._quiet_from, self._working_since = 0.0, math.inf
        self._waiting: deque[Job] = deque()
        self._running: dict[Job, Slot] = {}
        loaded: Future[Model] = Future()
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

    def submit(self, request: Request) -> Stream:
        if not self.accepting:  # Before the jobs are made, which can take long.
            raise stopping()
        stream = Stream(request.generation.n)
        leader = Job(request, self.model, stream)
        others = (
            Job(request, self.model, stream, leader, n) for n in range(1, request.generation.n)
        )
        if not all(map(self._post, [leader, *others])):
            raise stopping()
        return stream

    def expect(self, source: Source, forecast: Forecast) -> None:
        if self._settings.read_ahead:
            self._ahead.expect(source, forecast)
            self._post(None)

    def forget(self, source: Source) -> None:
        if self._post(order := _Forget(source)):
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

    def _post(self, message: Job | _Forget | None) -> bool:
        with self._inbox_lock:
            if not self._ended:
                self._inbox.put(message)
            return not self._ended

    def _run(self, load: Callable[[], Backend], loaded: Future[Model]) -> None:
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

    def _start(self, backend: Backend) -> Model:
        self._backend, settings = backend, self._settings
        rewinds = _warm_up(backend)
        machine = settings.threads or hardware.usable_cores()
        chunk = settings.chunk or autotune.best_chunk(backend, settings.cache_folder, machine)
        chunk = min(chunk, backend.batch_size)
        self._slots = Slots(backend, States(settings, self._state_folder), rewinds=rewinds)
        self._ahead = ReadAhead(backend, self._slots, chunk)
        self._scheduler = Scheduler(
            backend.batch_size, backend.slots, chunk, drafting=settings.draft and rewinds
        )
        return Model(
            kind=backend.kind,
            vocabulary=backend.vocabulary,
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
        for job in (*self._running, *self._waiting):
            if not job.done:
                job.fail(stopping())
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
            if isinstance(message, Job):
                self._waiting.append(message)
                self._ahead.drop(message.request.source)
            elif message:
                try:
                    self._forget(message.source)
                finally:
                    message.done.set()

    def _forget(self, source: Source) -> None:
        self._ahead.drop(source)
        for job in self._running:
            if job.request.source == source:
                job.finish("cancelled")
        self._retire()
        self._slots.forget(source.user)

    def _admit(self) -> None:
        """Free the slots that nobody waits on, and give free slots out in order of arrival."""
        for job in [job for job in self._running if job.unwanted]:
            job.finish("cancelled")
        self._retire()
        for job in [job for job in self._waiting if job.called_off]:
            job.finish("cancelled")
            self._waiting.remove(job)
        for job in list(self._waiting) if self._slots.free or not self.accepting else ():
            if not self.accepting:
                job.fail(stopping())
            elif not (self._slots.free and job.may_start):
                continue
            elif job.unwanted:
                job.finish("cancelled")
            else:
                job.start()
                wanted = job.tokens[:1] if job.is_scoring else job.tokens
                self._running[job] = slot = self._slots.claim(
                    wanted, job.adapter, job.request.source
                )
                job.cached_tokens, job.tier = len(slot.tokens), slot.filled_from
            self._waiting.remove(job)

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
            for (job, chunk), logits in zip(step.items(), outputs, strict=True):
                try:
                    self._advance(job, chunk, logits)
                except Exception as error:
                    self._recover([job], error)
        self._retire()

    def _advance(self, job: Job, chunk: Chunk, logits: Logits) -> None:
        slot = self._running[job]
        slot.tokens += chunk.tokens
        if job.is_scoring:
            job.score(len(slot.tokens) - len(chunk.tokens), logits)
        elif chunk.outputs:
            job.suspect = False
            job.advance(logits, draft=chunk.tokens[len(chunk.tokens) - chunk.outputs + 1 :])
            if len(slot.tokens) >= len(job.tokens):  # Part of the draft was wrong.
                self._slots.cut(slot, len(job.tokens) - 1)
                if not slot.tokens:  # Past its sliding window, a model may no longer rewind.
                    self._scheduler.drafting = False

    def _recover(self, jobs: list[Job], error: Exception) -> None:
        """A failing job fails alone: those that failed together start over, one at a time."""
        for job in jobs:
            self._slots.cut(self._running[job], 0)
            job.suspect = True
        if len(jobs) > 1:
            log.warning("A step failed (%s), so its requests are retried one by one.", error)
        elif isinstance(error, SessionsError):
            jobs[0].fail(error)
        else:
            log.error("Generation failed.", exc_info=error)
            jobs[0].fail(SessionsError(f"Generation failed: {error}. Nothing was stored."))

    def _retire(self) -> None:
        for job in [job for job in self._running if job.done]:
            self._slots.release(self._running.pop(job))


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
