"""The engine: one thread that owns the back end and steps all running jobs together."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from sessions.backends.base import Backend, Chunk
from sessions.engine.generator import Model, Request, Stream
from sessions.engine.job import Job
from sessions.engine.scheduler import Scheduler
from sessions.engine.slots import Slot, Slots
from sessions.errors import Busy, SessionsError

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, load: Callable[[], Backend]) -> None:
        """Returns once the model can generate, or raises what `load` raised.

        `load` runs on the engine's thread too: one compute call from another thread gives OpenMP
        a second team of threads, which slows every later step by a third.
        """
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()
        self._inbox_lock = threading.Lock()
        self._deadline = math.inf
        self._failure: Exception | None = None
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

    def submit(self, request: Request) -> Stream:
        job = Job(request, self.model)
        with self._inbox_lock:
            if not self.accepting:
                raise _stopping()
            self._inbox.put(job)
        return job.stream

    def stop(self, grace_seconds: float = 0) -> None:
        """Take no more work, and fail what has not finished after `grace_seconds`."""
        self._deadline = min(self._deadline, time.monotonic() + grace_seconds)
        self._inbox.put(None)

    def close(self) -> None:
        self.stop()
        self.wait()

    def wait(self) -> Exception | None:
        """Returns when the engine has ended, with the cause if it was not asked to."""
        self._thread.join()
        return self._failure

    def _run(self, load: Callable[[], Backend], loaded: Future[Model]) -> None:
        try:
            self._backend = backend = load()
            self._slots = Slots(backend)
            self._scheduler = Scheduler(backend.batch_size)
            _warm_up(backend)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(
            Model(
                kind=backend.kind,
                vocabulary=backend.vocabulary,
                context=backend.context,
                adapters=backend.adapters,
            )
        )
        try:
            while self.accepting or (self._running and time.monotonic() < self._deadline):
                self._collect(wait=not (self._running or self._waiting))
                self._admit()
                if self._running:
                    self._step()
        except Exception as error:
            self._failure = error
        finally:
            with self._inbox_lock:
                self.stop()
            self._collect(wait=False)
            for job in (*self._running, *self._waiting):
                job.fail(_stopping())
            backend.close()

    def _collect(self, *, wait: bool) -> None:
        while wait or not self._inbox.empty():
            wait = False
            if job := self._inbox.get():
                self._waiting.append(job)

    def _admit(self) -> None:
        """Free the slots that nobody waits on, and give free slots out in order of arrival."""
        for job in [job for job in self._running if job.unwanted]:
            job.finish("cancelled")
        self._retire()
        self._waiting = deque(job for job in self._waiting if not job.stream.cancelled)
        while self._waiting and (self._slots.free or not self.accepting):
            job = self._waiting[0]
            if not self.accepting:
                job.fail(_stopping())
            elif job.unwanted:
                job.finish("cancelled")
            else:
                self._running[job] = slot = self._slots.claim(job.tokens, job.adapter)
                job.start(cached_tokens=len(slot.tokens))
            self._waiting.popleft()

    def _step(self) -> None:
        step = self._scheduler.next_step(self._running)
        try:
            outputs = self._backend.forward(list(step.values()), next(iter(step)).adapter)
        except Exception as error:
            self._recover(list(step), error)
        else:
            for (job, chunk), logits in zip(step.items(), outputs, strict=True):
                self._running[job].tokens += chunk.tokens
                try:
                    for row in logits:
                        job.suspect = False
                        job.advance(row)
                except Exception as error:
                    self._recover([job], error)
        self._retire()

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


def _warm_up(backend: Backend) -> None:
    """Pages the weights in, and proves that the model runs before anyone is told so."""
    sizes = []
    for _ in range(2):
        backend.forward([Chunk(0, [0])])
        sizes.append(backend.save(0).nbytes)
    backend.rewind(0, 0)
    slot_bytes = sizes[0] + (sizes[1] - sizes[0]) * (backend.context - 1)
    log.info(
        "Context: %d tokens in each of %d slots, which takes about %d MB.",
        backend.context,
        backend.slots,
        slot_bytes * backend.slots / 1e6,
    )


def _stopping() -> Busy:
    return Busy("The service is stopping. Nothing was stored; send the request again shortly.")
