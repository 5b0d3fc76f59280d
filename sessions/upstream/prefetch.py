"""Prefetch on an upstream: while no request runs, send the hinted prefixes to warm its KV cache."""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from sessions.config.settings import UpstreamSettings
from sessions.engine.base import CacheOwner, PrefixHint, Request
from sessions.engine.kv_cache.prefetch import HintQueue
from sessions.errors import SessionsError
from sessions.params.sampling import SamplingParams
from sessions.upstream.base import Report
from sessions.upstream.handshake import Handshake
from sessions.upstream.http import UpstreamConnection

log = logging.getLogger(__name__)

_QUIET_SECONDS = 0.03  # The delay before prefetch, as a bot's next request often follows at once.


@dataclass
class _ActivePrefetch:
    cache_owner: CacheOwner
    connection: UpstreamConnection
    done: threading.Event = field(default_factory=threading.Event)


class UpstreamPrefetcher(HintQueue[PrefixHint]):
    """Runs one prefetch at a time, on its own thread, and aborts it when a request arrives.

    A prefix is sent whole. Given a part of it, llama-server would truncate its cache to that part.
    """

    def __init__(self, handshake: Handshake, settings: UpstreamSettings) -> None:
        super().__init__()
        self._handshake = handshake
        self._settings = settings
        self._activity_lock = threading.Lock()
        self._active: _ActivePrefetch | None = None
        self._open_requests = 0
        self._prefetch_at = 0.0

    @contextmanager
    def paused(self, cache_owner: CacheOwner, aborted: threading.Event) -> Iterator[None]:
        """Suspend prefetch for the duration of a request.

        If the request's own conversation was being prefetched, wait for the upstream to release
        that slot, so that the request gets it. Setting `aborted` ends the wait.
        """
        self.drop(cache_owner)
        with self._activity_lock:
            self._open_requests += 1
            active = self._active
        if active:
            active.connection.abort(socket.SHUT_WR)
            while active.cache_owner == cache_owner and not active.done.wait(_QUIET_SECONDS):
                if aborted.is_set():
                    break
        try:
            yield
        finally:
            with self._activity_lock:
                self._open_requests -= 1
                self._prefetch_at = time.monotonic() + _QUIET_SECONDS

    def start_if_idle(self) -> None:
        with self._activity_lock:
            is_busy = self._open_requests or self._active or time.monotonic() < self._prefetch_at
            if is_busy or not (newest := self.newest()):
                return
            cache_owner, hint = newest
            connection = UpstreamConnection(self._settings, cache_owner.conversation)
            self._active = active = _ActivePrefetch(cache_owner, connection)
        threading.Thread(target=self._run, args=(active, hint), daemon=True).start()

    def close(self) -> None:
        """Abort and wait, because a hint reads the database, which is closed next."""
        if active := self._active:
            active.connection.abort()
            active.done.wait()

    def _run(self, active: _ActivePrefetch, hint: PrefixHint) -> None:
        try:
            with suppress(SessionsError):  # The next request will meet the error and report it.
                self._send_prefixes(active, hint)
        except Exception:
            log.exception("Prefetch failed.")
        with self._activity_lock:
            if not active.connection.aborted.is_set():  # An aborted prefetch is tried again.
                self.update(active.cache_owner, hint, None)
            self._active = None
        active.done.set()

    def _send_prefixes(self, active: _ActivePrefetch, hint: PrefixHint) -> None:
        api = self._handshake.api(active.connection)
        for prefix in hint():
            if prefix.later and not api.caches_branches:
                continue
            one_token = SamplingParams(max_length=1, repetition_penalty=1, lora=prefix.adapter)
            request = Request(prefix.tokens, one_token, active.cache_owner)
            with active.connection.events(api.path, api.body(request, 0)) as events:
                for _ in api.read(events, request, Report()):
                    pass
