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
from sessions.engine.base import Forecast, Request, Source
from sessions.engine.generation import Generation
from sessions.engine.kv_cache.prefetch import Forecasts
from sessions.errors import SessionsError
from sessions.upstream.base import Report
from sessions.upstream.handshake import Remote
from sessions.upstream.http import Link

log = logging.getLogger(__name__)

_QUIET_SECONDS = 0.03  # A bot's next request often follows at once.


@dataclass
class _Reading:
    source: Source
    link: Link
    done: threading.Event = field(default_factory=threading.Event)


class ReadAhead(Forecasts[Forecast]):
    """A prefix is sent whole, as llama-server would cut what it has cached down to a part."""

    def __init__(self, remote: Remote, settings: UpstreamSettings) -> None:
        super().__init__()
        self._remote, self._settings = remote, settings
        self._turn_lock = threading.Lock()
        self._reading: _Reading | None = None
        self._requests, self._quiet_from = 0, 0.0

    @contextmanager
    def giving_way(self, source: Source, called_off: threading.Event) -> Iterator[None]:
        """Around a request, which waits only if it needs the very slot that is being filled."""
        self.drop(source)
        with self._turn_lock:
            self._requests += 1
            reading = self._reading
        if reading:
            reading.link.cut(socket.SHUT_WR)
            while reading.source == source and not reading.done.wait(_QUIET_SECONDS):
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
            source, forecast = newest
            self._reading = reading = _Reading(source, Link(self._settings, source.user))
        threading.Thread(target=self._run, args=(reading, forecast), daemon=True).start()

    def close(self) -> None:
        """A forecast reads the store, which is closed next."""
        if reading := self._reading:
            reading.link.cut()
            reading.done.wait()

    def _run(self, reading: _Reading, forecast: Forecast) -> None:
        try:
            with suppress(SessionsError):  # The next request will be told.
                self._read(reading, forecast)
        except Exception:
            log.exception("Reading ahead failed.")
        with self._turn_lock:
            if not reading.link.is_cut.is_set():
                self.settle(reading.source, forecast)
            self._reading = None
        reading.done.set()

    def _read(self, reading: _Reading, forecast: Forecast) -> None:
        server = self._remote.translation(reading.link)
        for tokens, adapter, later in forecast():
            if server.keeps_branches or not later:
                one_token = Generation(max_length=1, repetition_penalty=1, lora=adapter)
                request = Request(tokens, one_token, reading.source)
                with reading.link.events(server.path, server.body(request, 0)) as events:
                    deque(server.read(events, request, Report()), maxlen=0)
