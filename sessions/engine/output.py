"""Turning one completion's tokens into events, for the local and the upstream engine."""

import math
import time
from typing import Any

from sessions.engine.base import Delta, EventStream, Finished, FinishReason, Request, TokenLogprob
from sessions.engine.constraints.grammar import stop_grammars
from sessions.engine.stops import Detokenizer, StopGate, StopPattern
from sessions.tokenizer import Tokenizer

Ending = tuple[FinishReason, str | None]
"""Why a completion ends, and the text that matched a stop condition."""


class Output:
    """Detokenizes a completion, checks its stop conditions and emits its events."""

    def __init__(
        self,
        stream: EventStream,
        request: Request,
        tokenizer: Tokenizer,
        index: int,
        skip_bytes: int = 0,
    ) -> None:
        self._stream = stream
        self._request = request
        params = request.params
        self._index = index
        self._tokenizer = tokenizer
        stop_strings = [stop for stop in params.stop if isinstance(stop, str)]
        self._stop_tokens = {stop for stop in params.stop if isinstance(stop, int)}
        self._detokenizer = Detokenizer(tokenizer, stop_strings, skip_bytes)
        patterns = stop_grammars(params)
        self._gate = StopGate(stop_strings, StopPattern(*patterns) if patterns else None)
        self.ids: list[int] = []
        self.logprobs: list[TokenLogprob] = []
        self._text: list[str] = []
        self._pieces_sent = 0
        self._ids_sent = 0
        self._logprobs_sent = 0
        self._sent_at = -math.inf
        self._submitted_at = self.started_at = time.perf_counter()
        self._first_text_seconds: float | None = None

    @property
    def has_text(self) -> bool:
        return bool(self._text)

    def for_retry(self) -> "Output":
        """An empty copy that keeps the submission time."""
        output = Output(self._stream, self._request, self._tokenizer, self._index)
        output._submitted_at = self._submitted_at
        return output

    def add(self, token: int) -> Ending | None:
        """Take a sampled token. Returns the ending if it meets a stop condition."""
        self.ids.append(token)
        if token in self._tokenizer.end_tokens:
            return "eos", None
        if token in self._stop_tokens:
            return "stop", self._tokenizer.text_of(token)
        self._emit(self._gate.feed(self._detokenizer.feed(token)))
        if self._gate.stopped_at is not None:
            return "stop", self._gate.stopped_at
        return None

    def finish(self, reason: FinishReason, stop_text: str | None, **counts: Any) -> None:
        """Emit the held-back text and `Finished`. `counts` are further fields of that event."""
        self._emit(self._gate.held)
        self._send_delta()
        self._stream.put(
            Finished(
                text="".join(self._text),
                tokens=len(self.ids),
                reason=reason,
                stop_text=stop_text,
                seconds=time.perf_counter() - self.started_at,
                first_text_seconds=self._first_text_seconds,
                index=self._index,
                ids=self.ids,
                logprobs=self.logprobs,
                **counts,
            )
        )

    def _emit(self, text: str) -> None:
        if not text:
            return
        if not self._text:
            self._first_text_seconds = time.perf_counter() - self._submitted_at
        self._text.append(text)
        if time.perf_counter() - self._sent_at >= self._request.delta_seconds:
            self._send_delta()

    def _send_delta(self) -> None:
        if not self._request.params.stream or self._pieces_sent == len(self._text):
            return
        text = "".join(self._text[self._pieces_sent :])
        ids = self.ids[self._ids_sent :]
        logprobs = self.logprobs[self._logprobs_sent :]
        self._pieces_sent = len(self._text)
        self._ids_sent = len(self.ids)
        self._logprobs_sent = len(self.logprobs)
        self._sent_at = time.perf_counter()
        self._stream.put(Delta(text, self._index, ids, logprobs))
