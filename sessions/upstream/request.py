"""One completion that the upstream makes, on a thread of its own."""

import logging
import math
import time
from dataclasses import replace

from sessions.config.settings import UpstreamSettings
from sessions.engine.base import EventStream, ModelInfo, Request
from sessions.engine.output import Ending, Output
from sessions.errors import SessionsError, Unsupported, UpstreamFailed
from sessions.upstream.base import Report
from sessions.upstream.handshake import Handshake
from sessions.upstream.http import Outage, UpstreamConnection

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


class UpstreamRequest:
    def __init__(
        self,
        request: Request,
        index: int,
        stream: EventStream,
        model: ModelInfo,
        settings: UpstreamSettings,
    ) -> None:
        limit = request.params.limit(model.context - len(request.prompt))
        self.request = replace(request, params=request.params.replace(max_length=limit))
        self.link = UpstreamConnection(settings, request.cache_owner.user)
        self._index, self._stream, self._retry_seconds = index, stream, settings.upstream_retry
        self._output = Output(stream, request.params, model.tokenizer, index)
        self._report = Report()
        self._cut_by: SessionsError | None = None

    @property
    def unwanted(self) -> bool:
        return self.request.cancellation.poll() is not None

    def cut(self, error: SessionsError | None = None) -> None:
        """From any thread. It fails with `error`, or else finishes as far as it got."""
        self._cut_by = self._cut_by or error
        self.link.cut()

    def run(self, remote: Handshake) -> None:
        try:
            ending = self._persist(remote)
            cached = min(self._report.cached_tokens, len(self.request.prompt))
            self._output.finish(*ending, cached_tokens=cached)
        except UpstreamFailed as error:
            self._stream.put(UpstreamFailed(f"{error} Nothing was stored."))
        except SessionsError as error:
            self._stream.put(error)
        except Exception:
            log.exception("Generation failed.")
            self._stream.put(SessionsError("Generation failed. Nothing was stored."))

    def _persist(self, remote: Handshake) -> Ending:
        """Tries again for as long as there is no text."""
        deadline, pause = math.inf, _FIRST_PAUSE
        while not self.link.is_cut.is_set():
            try:
                return self._generate(remote)
            except Outage:
                if self.link.is_cut.is_set():
                    break
                remote.doubt()
                deadline = min(deadline, time.monotonic() + self._retry_seconds)
                if self._output.has_text or time.monotonic() >= deadline:
                    raise
            self._output, self._report = self._output.anew(), Report()
            self.link.is_cut.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        if self._cut_by:
            raise self._cut_by
        return "cancelled", None

    def _generate(self, remote: Handshake) -> Ending:
        server, output, params = remote.translation(self.link), self._output, self.request.params
        body = server.body(self.request, self._index)
        try:
            with self.link.events(server.path, body) as events:
                for token, scores in server.read(events, self.request, self._report):
                    output.logprobs += scores
                    if ending := output.add(token):
                        if ending[0] == "stop":
                            self.link.part()
                        return ending
                    self.link.gathers = output.has_text
        except Unsupported as refusal:  # All else was checked here, and a constraint cannot be.
            if not params.constraint:
                raise
            raise Unsupported(f"{params.constraint}: {refusal}", field=params.constraint) from None
        if self._report.reason is None:
            raise Outage("The upstream broke off the reply.")
        return self._report.reason, None
