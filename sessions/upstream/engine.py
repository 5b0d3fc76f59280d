"""The generator that hands its work to the upstream."""

import logging
import math
import threading
import time
from contextlib import ExitStack

from sessions.config.settings import UpstreamSettings
from sessions.engine.base import CacheOwner, EventStream, ModelInfo, PrefixHint, Request, stopping
from sessions.engine.cancellation import CancelReason
from sessions.errors import RetryableStartError, SessionsError, StartError, UpstreamFailed
from sessions.tokenizer import Tokenizer
from sessions.upstream.handshake import Handshake
from sessions.upstream.http import Outage, UpstreamConnection
from sessions.upstream.prefetch import UpstreamPrefetcher
from sessions.upstream.process import UpstreamProcess
from sessions.upstream.request import UpstreamRequest

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
_HEALTH_PERIOD, _HEALTH_SECONDS = 1, 10
_CHILD_START_SECONDS = 3600  # It may have a model to download.
_OLD_CHILD_SECONDS = 6


class UpstreamEngine:
    """Each completion has a thread. One more looks after them, and one asks for health."""

    def __init__(self, tokenizer: Tokenizer, settings: UpstreamSettings) -> None:
        """Returns once the upstream can generate."""
        self._settings = settings
        self._child: UpstreamProcess | None = None
        with ExitStack() as undo:
            if settings.upstream_command:
                self._wait_for_vacancy()
                self._child = UpstreamProcess(settings)
                undo.callback(self._child.close)
            self._remote = remote = self._meet(tokenizer)
            undo.pop_all()
        self.model = ModelInfo(
            kind="upstream",
            tokenizer=tokenizer,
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
        self._jobs: set[UpstreamRequest] = set()
        self._lock = threading.Lock()
        self._ahead = UpstreamPrefetcher(remote, settings)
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

    def submit(self, request: Request) -> EventStream:
        stream = EventStream(count := request.params.n)
        for job in [
            UpstreamRequest(request, n, stream, self.model, self._settings) for n in range(count)
        ]:
            with self._lock:
                if not self.accepting:
                    request.cancellation.cancel(CancelReason.ABANDONED)
                    raise stopping()
                threading.Thread(target=self._run, args=(job,), daemon=True).start()
                self._jobs.add(job)
        return stream

    def prefetch(self, cache_owner: CacheOwner, hint: PrefixHint) -> None:
        if self._settings.read_ahead:
            self._ahead.prefetch(cache_owner, hint)

    def forget(self, cache_owner: CacheOwner) -> None:
        """What the upstream has cached stays until it is displaced."""
        self._ahead.drop(cache_owner)
        for job in self._running():
            if job.request.cache_owner == cache_owner:
                job.cut()

    def stop(self, grace_seconds: float = 0) -> None:
        self._deadline = min(self._deadline, time.monotonic() + grace_seconds)

    def wait(self, seconds: float | None = None) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def close(self) -> None:
        self.stop()
        self.wait()

    def _running(self) -> list[UpstreamRequest]:
        with self._lock:
            return list(self._jobs)

    def _run(self, job: UpstreamRequest) -> None:
        try:
            with self._ahead.giving_way(job.request.cache_owner, job.link.is_cut):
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
                UpstreamConnection(self._settings, seconds=_HEALTH_SECONDS).check_health()
                self._remote.translation(UpstreamConnection(self._settings))
            except SessionsError as error:
                self._remote.doubt()
                outage = str(error)
            if outage != self.outage and self.accepting:
                log.warning("%s", outage or "The upstream is back.")
            self.outage = outage

    def _meet(self, tokenizer: Tokenizer) -> Handshake:
        settings = self._settings
        patience = _CHILD_START_SECONDS if self._child else settings.upstream_retry
        deadline, has_said = time.monotonic() + patience, False
        while True:
            try:
                UpstreamConnection(settings, seconds=_HEALTH_SECONDS).check_health()
                return Handshake(UpstreamConnection(settings), tokenizer, settings.length)
            except Outage as outage:
                if self._child and (ended := self._child.end_message()):
                    raise RetryableStartError(f"{ended} Its own output is above.") from None
                if time.monotonic() >= deadline:
                    raise RetryableStartError(
                        f"{outage} Start it, or check {settings.upstream}."
                    ) from None
            except SessionsError as error:
                raise StartError(f"At {settings.upstream}: {error}") from None
            if not has_said:
                log.info("Waiting for the upstream at %s.", settings.upstream)
            has_said = True
            time.sleep(2 * _TICK_SECONDS)

    def _wait_for_vacancy(self) -> None:
        """Or another server would be taken for the child. The last run's may still be ending."""
        deadline = time.monotonic() + _OLD_CHILD_SECONDS
        while UpstreamConnection(self._settings).is_answered():
            if time.monotonic() > deadline:
                raise RetryableStartError(
                    f"Something listens at {self._settings.upstream} already. "
                    "Stop it, or leave out --upstream-command."
                )
            time.sleep(2 * _TICK_SECONDS)
