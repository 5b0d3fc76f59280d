"""One completion on the upstream, with its retries."""

import logging
import math
import time
from dataclasses import replace

from sessions.config.settings import UpstreamSettings
from sessions.engine.base import EventStream, ModelInfo, Request
from sessions.engine.output import Ending, Output
from sessions.errors import SessionsError, Unsupported, UpstreamFailed
from sessions.upstream import greedy
from sessions.upstream.base import Report
from sessions.upstream.deferral import ConstraintCheck
from sessions.upstream.handshake import Handshake
from sessions.upstream.http import Outage, UpstreamConnection

log = logging.getLogger(__name__)

_FIRST_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 1.0


class UpstreamRequest:
    """Streams one of a request's `n` completions from the upstream into its `EventStream`."""

    def __init__(
        self,
        request: Request,
        index: int,
        stream: EventStream,
        model: ModelInfo,
        settings: UpstreamSettings,
    ) -> None:
        max_length = request.max_tokens(model)
        self.request = replace(request, params=request.params.replace(max_length=max_length))
        self.connection = UpstreamConnection(settings, request.cache_owner.conversation)
        self._probe_connection = UpstreamConnection(settings, request.cache_owner.conversation)
        self._tokenizer = model.tokenizer
        self._index = index
        self._stream = stream
        self._retry_seconds = settings.upstream_retry
        self._output = Output(stream, request, model.tokenizer, index)
        self._report = Report()
        self._abort_error: SessionsError | None = None

    def abort(self, error: SessionsError | None = None) -> None:
        """Fail with `error`, or without one finish as `cancelled`. Any thread may call this."""
        self._abort_error = self._abort_error or error
        self.connection.abort()
        self._probe_connection.abort()

    def run(self, handshake: Handshake) -> None:
        """Block until the completion has ended. Errors go to the event stream."""
        try:
            ending = self._generate_with_retries(handshake)
            cached = min(self._report.cached_tokens, len(self.request.prompt))
            self._output.finish(*ending, cached_tokens=cached)
        except UpstreamFailed as error:
            self._stream.put(UpstreamFailed(f"{error} Nothing was stored."))
        except SessionsError as error:
            self._stream.put(error)
        except Exception:
            log.exception("Generation failed.")
            self._stream.put(SessionsError("Generation failed. Nothing was stored."))

    def _generate_with_retries(self, handshake: Handshake) -> Ending:
        """Retry after an outage, with back-off, as long as no text has been emitted."""
        deadline = math.inf
        backoff = _FIRST_BACKOFF_SECONDS
        aborted = self.connection.aborted
        while not aborted.is_set():
            try:
                return self._generate(handshake)
            except Outage:
                if aborted.is_set():
                    break
                handshake.invalidate()
                deadline = min(deadline, time.monotonic() + self._retry_seconds)
                if self._output.has_text or time.monotonic() >= deadline:
                    raise
            self._output = self._output.for_retry()
            self._report = Report()
            aborted.wait(backoff)
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
        if self._abort_error:
            raise self._abort_error
        return "cancelled", None

    def _generate(self, handshake: Handshake) -> Ending:
        api = handshake.api(self.connection)
        request, params = self.request, self.request.params
        is_greedy = greedy.is_requested(params)
        if is_greedy:
            request = replace(request, params=greedy.upstream_params(params, api.max_top_logprobs))
        body = api.body(request, self._index)
        check = None
        if params.constraint and api.may_defer_constraints:
            check = ConstraintCheck(api, self._probe_connection, request, self._tokenizer)
        try:
            with self.connection.events(api.path, body) as events:
                for token, scores in api.read(events, request, self._report):
                    if check:
                        check.add(token)
                    if is_greedy:
                        scores = greedy.apply_bias(scores, params)
                    self._output.logprobs += scores
                    if ending := self._output.add(token):
                        if ending[0] == "stop":  # The upstream may still be generating.
                            self.connection.hang_up()
                        return ending
                    self.connection.may_coalesce = self._output.has_text
        except Unsupported as error:
            # `api.body` has checked everything but the constraint, so that is the likely cause.
            if not params.constraint:
                raise
            raise Unsupported(f"{params.constraint}: {error}", field=params.constraint) from None
        if self._report.reason is None:
            raise Outage("The upstream broke off the reply.")
        return self._report.reason, None
