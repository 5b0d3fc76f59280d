"""Having the upstream read, while no request runs, what the next prompts start with."""

import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from sessions.config.settings import UpstreamSettings
from sessions.engine.base import CacheOwner, PrefixHint, Request
from sessions.engine.kv_cache.prefetch import HintQueue
from sessions.errors import SessionsError
from sessions.sampling_params import SamplingParams
from sessions.upstream.base import Report
from sessions.upstream.handshake import Handshake
from sessions.upstream.http import UpstreamConnection

log = logging.getLogger(__name__)

_QUIET_SECONDS = 0.03  # A bot's next request often follows at once.


@dataclass
class _Reading:
    cache_owner: CacheOwner
    link: UpstreamConnection
    done: threading.Event = field(default_factory=threading.Event)


class UpstreamPrefetcher(HintQueue[PrefixHint]):
    """A prefix is sent whole, as llama-server would cut what it has cached down to a part."""

    def __init__(self, remote: Handshake, settings: UpstreamSettings) -> None:
        super().__init__()
        self._remote, self._settings = remote, settings
        self._turn_lock = threading.Lock()
        self._reading: _Reading | None = None
        self._requests, self._quiet_from = 0, 0.0

    @contextmanager
    def giving_way(self, cache_owner: CacheOwner, called_off: threading.Event) -> Iterator[None]:
        """Around a request, which waits only if it needs the very slot that is being filled."""
        self.drop(cache_owner)
        with self._turn_lock:
            self._requests += 1
            reading = self._reading
        if reading:
            reading.link.cut(socket.SHUT_WR)
            while reading.cache_owner == cache_owner and not reading.done.wait(_QUIET_SECONDS):
                if called_off.is_set():
                    break
        try:
            yield
        finally:
            with self._turn_lock:
                self._requests -= 1
                self._quiet_from = time.monotonic() + _QUIET_SECONDS

    def start_if_idle(self) -> None:
        with self._turn_lock:
            is_busy = self._requests or self._reading or time.monotonic() < self._quiet_from
            if is_busy or not (newest := self.newest()):
                return
            cache_owner, hint = newest
            self._reading = reading = _Reading(
                cache_owner, UpstreamConnection(self._settings, cache_owner.user)
            )
        threading.Thread(target=self._run, args=(reading, hint), daemon=True).start()

    def close(self) -> None:
        """A forecast reads the store, which is closed next."""
        if reading := self._reading:
            reading.link.cut()
            reading.done.wait()

    def _run(self, reading: _Reading, hint: PrefixHint) -> None:
        try:
            with suppress(SessionsError):  # The next request will be told.
                self._read(reading, hint)
        except Exception:
            log.exception("Reading ahead failed.")
        with self._turn_lock:
            if not reading.link.is_cut.is_set():
                self.settle(reading.cache_owner, hint)
            self._reading = None
        reading.done.set()

    def _read(self, reading: _Reading, hint: PrefixHint) -> None:
        server = self._remote.translation(reading.link)
        for tokens, adapter, later in hint():
            if server.keeps_branches or not later:
                one_token = SamplingParams(max_length=1, repetition_penalty=1, lora=adapter)
                request = Request(tokens, one_token, reading.cache_owner)
                with reading.link.events(server.path, server.body(request, 0)) as events:
                    deque(server.read(events, request, Report()), maxlen=0)
