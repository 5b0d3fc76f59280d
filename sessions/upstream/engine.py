"""The upstream engine: request threads, health checks and shutdown."""

import logging
import threading
import time
from collections.abc import Collection
from contextlib import ExitStack

from sessions.backends.footprint import Usage
from sessions.config.settings import UpstreamSettings
from sessions.engine.base import (
    CacheOwner,
    EventStream,
    ModelInfo,
    PrefixHint,
    Request,
    stopping,
)
from sessions.errors import RetryableStartError, SessionsError, StartError, UpstreamFailed
from sessions.plumbing.shutdown import Shutdown
from sessions.tokenizer import Tokenizer
from sessions.upstream.base import UpstreamApi
from sessions.upstream.deferral import warn_if_deferred
from sessions.upstream.handshake import Handshake
from sessions.upstream.health import HealthProbe
from sessions.upstream.http import Outage, UpstreamConnection
from sessions.upstream.prefetch import UpstreamPrefetcher
from sessions.upstream.process import UpstreamProcess
from sessions.upstream.request import UpstreamRequest

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
_HEALTH_PERIOD_SECONDS = 1
_CHILD_START_SECONDS = 3600  # The server may first have to download a model.
_FREE_PORT_SECONDS = 6


class UpstreamEngine:
    """The `Engine` that generates on vLLM or llama-server.

    Each completion has a thread. A monitor thread polls their cancellations and starts prefetches,
    and a health thread polls the upstream. Nothing queues here: the upstream orders the requests.
    """

    def __init__(self, tokenizer: Tokenizer, settings: UpstreamSettings) -> None:
        """Returns once the upstream can generate."""
        self._settings = settings
        self._health = HealthProbe(settings)
        self._child: UpstreamProcess | None = None
        with ExitStack() as undo:
            if settings.upstream_command:
                self._wait_for_free_port()
                self._child = UpstreamProcess(settings)
                undo.callback(self._child.close)
            self._handshake = handshake = self._connect(tokenizer)
            undo.pop_all()
        self.usage = Usage(uses_cpu=False)
        self.model = ModelInfo(
            kind="upstream",
            tokenizer=tokenizer,
            context=handshake.context,
            adapters=handshake.adapters,
            samples_locally=False,
        )
        adapters = ", ".join(sorted(handshake.adapters)) or "none"
        log.info(
            "Upstream: %s at %s. Context: %d tokens. Adapters: %s.",
            handshake.name,
            settings.upstream,
            handshake.context,
            adapters,
        )
        self.failure: Exception | None = None
        self.outage: str | None = None
        self._shutdown = Shutdown()
        self._completions: set[UpstreamRequest] = set()
        self._lock = threading.Lock()
        self._prefetcher = UpstreamPrefetcher(handshake, settings)
        self._thread = threading.Thread(target=self._monitor, name="upstream", daemon=True)
        self._thread.start()
        threading.Thread(target=self._watch_health, name="health", daemon=True).start()

    @property
    def generating(self) -> int:
        return len(self._completions)

    @property
    def waiting(self) -> int:
        return 0

    @property
    def has_hints(self) -> bool:
        return self._prefetcher.has_hints

    def submit(self, request: Request) -> EventStream:
        stream = EventStream(request.params.n)
        completions = [
            UpstreamRequest(request, index, stream, self.model, self._settings)
            for index in range(request.params.n)
        ]
        with self._lock:
            may_go_on = request.is_continuation and not self._shutdown.is_overdue
            if self._shutdown.has_begun and not may_go_on:
                raise stopping()
            for completion in completions:
                threading.Thread(target=self._run, args=(completion,), daemon=True).start()
                self._completions.add(completion)
        return stream

    def prefetch(self, cache_owner: CacheOwner, hint: PrefixHint) -> None:
        if self._settings.prefetch:
            self._prefetcher.add(cache_owner, hint)

    def forget(self, cache_owner: CacheOwner) -> None:
        """The upstream's own KV cache cannot be deleted, and stays until it is evicted."""
        self._prefetcher.drop(cache_owner)
        for completion in self._running():
            if completion.request.cache_owner == cache_owner:
                completion.abort()

    def cached_revisions(self) -> set[str]:
        return set()

    def erase(self, outdated: Collection[str]) -> None:
        """This engine writes no KV cache files."""

    def stop(self, grace_seconds: float = 0) -> None:
        self._shutdown.begin(grace_seconds)

    def wait(self, seconds: float | None = None) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def close(self, save_seconds: float = 0) -> None:
        self.stop()
        self.wait()

    def _running(self) -> list[UpstreamRequest]:
        with self._lock:
            return list(self._completions)

    def _run(self, completion: UpstreamRequest) -> None:
        try:
            with self._prefetcher.paused(
                completion.request.cache_owner, completion.connection.aborted
            ):
                completion.run(self._handshake)
        finally:
            with self._lock:
                self._completions.remove(completion)

    def _monitor(self) -> None:
        try:
            while not self._shutdown.is_overdue:
                self._tick()
                time.sleep(_TICK_SECONDS)
        except Exception as error:
            self.failure = error
            self._shutdown.begin()
        for completion in self._running():
            completion.abort(stopping())
        self._prefetcher.close()
        if self._child:
            self._child.close()

    def _tick(self) -> None:
        if self._child and (ended := self._child.end_message()):
            raise UpstreamFailed(ended)
        for completion in self._running():
            if completion.request.cancellation.poll():
                completion.abort()
        if not (self._shutdown.has_begun or self.outage):
            self._prefetcher.start_if_idle()

    def _watch_health(self) -> None:
        """The result is only reported: a request is sent whatever the last probe has found."""
        api = self._handshake.first_api
        self._probe_constraints(api)
        while not self.wait(_HEALTH_PERIOD_SECONDS):
            outage = None
            try:
                self._health.check()
                earlier_api = api
                api = self._handshake.api(UpstreamConnection(self._settings))
                if api is not earlier_api:  # It may have restarted with other options.
                    self._probe_constraints(api)
            except SessionsError as error:
                self._handshake.invalidate()
                outage = str(error)
            if outage != self.outage and not self._shutdown.has_begun:
                log.warning("%s", outage or "The upstream is back.")
            self.outage = outage

    def _probe_constraints(self, api: UpstreamApi) -> None:
        """In a thread of its own, because the probe waits in the upstream's queue."""
        if api.may_defer_constraints:
            arguments = (api, UpstreamConnection(self._settings), self.model.tokenizer)
            threading.Thread(target=warn_if_deferred, args=arguments, daemon=True).start()

    def _connect(self, tokenizer: Tokenizer) -> Handshake:
        """Wait for the upstream to be healthy, and check that it serves our model."""
        settings = self._settings
        timeout = _CHILD_START_SECONDS if self._child else settings.upstream_retry
        deadline = time.monotonic() + timeout
        has_logged = False
        while True:
            try:
                self._health.check()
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
            if not has_logged:
                log.info("Waiting for the upstream at %s.", settings.upstream)
            has_logged = True
            time.sleep(2 * _TICK_SECONDS)

    def _wait_for_free_port(self) -> None:
        """Wait until the port is free, so that an old server is not mistaken for our child."""
        deadline = time.monotonic() + _FREE_PORT_SECONDS
        while UpstreamConnection(self._settings).is_listening():
            if time.monotonic() > deadline:
                raise RetryableStartError(
                    f"Something listens at {self._settings.upstream} already. "
                    "Stop it, or leave out --upstream-command."
                )
            time.sleep(2 * _TICK_SECONDS)
