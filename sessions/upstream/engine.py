"""The generator that hands its work to the upstream."""

import logging
import math
import threading
import time
from contextlib import ExitStack

from sessions.config.settings import UpstreamSettings
from sessions.engine.base import Forecast, Model, Request, Source, Stream, stopping
from sessions.errors import NotYet, SessionsError, StartError, UpstreamFailed
from sessions.tokenizer import Vocabulary
from sessions.upstream.handshake import Remote
from sessions.upstream.http import Link, Outage
from sessions.upstream.prefetch import ReadAhead
from sessions.upstream.process import Child
from sessions.upstream.request import Job

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
_HEALTH_PERIOD, _HEALTH_SECONDS = 1, 10
_CHILD_START_SECONDS = 3600  # It may have a model to download.
_OLD_CHILD_SECONDS = 6


class Upstream:
    """Each completion has a thread. One more looks after them, and one asks for health."""

    def __init__(self, vocabulary: Vocabulary, settings: UpstreamSettings) -> None:
        """Returns once the upstream can generate."""
        self._settings = settings
        self._child: Child | None = None
        with ExitStack() as undo:
            if settings.upstream_command:
                self._wait_for_vacancy()
                self._child = Child(settings)
                undo.callback(self._child.close)
            self._remote = remote = self._meet(vocabulary)
            undo.pop_all()
        self.model = Model(
            kind="upstream",
            vocabulary=vocabulary,
            context=remote.context,
            adapters=remote.adapters,
            heals=False,
        )
        adapters = ", ".join(sorted(remote.adapters)) or "none"
        facts = remote.name, settings.upstream, remote.context, adapters
        log.info("Upstream: %s at %s. Context: %d tokens. Adapters: %s.", *facts)
        self.failure: Exception | None = None
        self.outage: str | None = None
        self._deadline, self._ticked = math.inf, time.monotonic()
        self._jobs: set[Job] = set()
        self._lock = threading.Lock()
        self._ahead = ReadAhead(remote, settings)
        self._thread = threading.Thread(target=self._supervise, name="upstream", daemon=True)
        self._thread.start()
        threading.Thread(target=self._watch_health, name="health", daemon=True).start()

    @property
    def accepting(self) -> bool:
        return self._deadline == math.inf

    @property
    def generating(self) -> int:
        return len(self._jobs)

    def is_stuck(self, seconds: float) -> bool:
        """An upstream that hangs is an outage, which no restart of this service mends."""
        return time.monotonic() - self._ticked > seconds

    def submit(self, request: Request) -> Stream:
        stream = Stream(count := request.generation.n)
        for job in [Job(request, n, stream, self.model, self._settings) for n in range(count)]:
            with self._lock:
                if not self.accepting:
                    stream.cancel()
                    raise stopping()
                threading.Thread(target=self._run, args=(job,), daemon=True).start()
                self._jobs.add(job)
        return stream

    def expect(self, source: Source, forecast: Forecast) -> None:
        if self._settings.read_ahead:
            self._ahead.expect(source, forecast)

    def forget(self, source: Source) -> None:
        """What the upstream has cached stays until it is displaced."""
        self._ahead.drop(source)
        for job in self._running():
            if job.request.source == source:
                job.cut()

    def stop(self, grace_seconds: float = 0) -> None:
        self._deadline = min(self._deadline, time.monotonic() + grace_seconds)

    def wait(self, seconds: float | None = None) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def close(self) -> None:
        self.stop()
        self.wait()

    def _running(self) -> list[Job]:
        with self._lock:
            return list(self._jobs)

    def _run(self, job: Job) -> None:
        try:
            with self._ahead.giving_way(job.request.source, job.link.is_cut):
                job.run(self._remote)
        finally:
            with self._lock:
                self._jobs.remove(job)

    def _supervise(self) -> None:
        try:
            while self.accepting or (self._running() and time.monotonic() < self._deadline):
                self._tick()
                time.sleep(_TICK_SECONDS)
        except Exception as error:
            self.failure, self._deadline = error, 0
        for job in self._running():
            job.cut(stopping())
        self._ahead.close()
        if self._child:
            self._child.close()

    def _tick(self) -> None:
        self._ticked = time.monotonic()
        if self._child and (ended := self._child.end_message()):
            raise UpstreamFailed(ended)
        for job in self._running():
            if job.unwanted:
                job.cut()
        if self.accepting and not self.outage:
            self._ahead.start_if_idle()

    def _watch_health(self) -> None:
        while not self.wait(_HEALTH_PERIOD):
            outage = None
            try:
                Link(self._settings, seconds=_HEALTH_SECONDS).check_health()
                self._remote.translation(Link(self._settings))
            except SessionsError as error:
                self._remote.doubt()
                outage = str(error)
            if outage != self.outage and self.accepting:
                log.warning("%s", outage or "The upstream is back.")
            self.outage = outage

    def _meet(self, vocabulary: Vocabulary) -> Remote:
        settings = self._settings
        patience = _CHILD_START_SECONDS if self._child else settings.upstream_retry
        deadline, has_said = time.monotonic() + patience, False
        while True:
            try:
                Link(settings, seconds=_HEALTH_SECONDS).check_health()
                return Remote(Link(settings), vocabulary, settings.length)
            except Outage as outage:
                if self._child and (ended := self._child.end_message()):
                    raise NotYet(f"{ended} Its own output is above.") from None
                if time.monotonic() >= deadline:
                    raise NotYet(f"{outage} Start it, or check {settings.upstream}.") from None
            except SessionsError as error:
                raise StartError(f"At {settings.upstream}: {error}") from None
            if not has_said:
                log.info("Waiting for the upstream at %s.", settings.upstream)
            has_said = True
            time.sleep(2 * _TICK_SECONDS)

    def _wait_for_vacancy(self) -> None:
        """Or another server would be taken for the child. The last run's may still be ending."""
        deadline = time.monotonic() + _OLD_CHILD_SECONDS
        while Link(self._settings).is_answered():
            if time.monotonic() > deadline:
                raise NotYet(
                    f"Something listens at {self._settings.upstream} already. "
                    "Stop it, or leave out --upstream-command."
                )
            time.sleep(2 * _TICK_SECONDS)
