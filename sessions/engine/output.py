"""One completion's way out: from tokens to events, up to its stop."""

import time
from typing import Any

from sessions.engine.base import Delta, EventStream, Finished, FinishReason, TokenLogprob
from sessions.engine.constraints.grammar import stop_grammars
from sessions.engine.stops import Detokenizer, StopGate, StopPattern
from sessions.sampling_params import SamplingParams
from sessions.tokenizer import Tokenizer

Ending = tuple[FinishReason, str | None]
"""The reason, and the text of the stop."""


class Output:
    def __init__(
        self,
        stream: EventStream,
        params: SamplingParams,
        tokenizer: Tokenizer,
        index: int,
        skip: int = 0,
    ) -> None:
        self._stream, self._params, self._index = stream, params, index
        self._tokenizer = tokenizer
        strings = [stop for stop in params.stop if isinstance(stop, str)]
        self._stop_tokens = {stop for stop in params.stop if isinstance(stop, int)}
        self._detokenizer = Detokenizer(tokenizer, strings, skip)
        patterns = stop_grammars(params)
        self._gate = StopGate(strings, StopPattern(*patterns) if patterns else None)
        self.ids: list[int] = []
        self.logprobs: list[TokenLogprob] = []
        self._text: list[str] = []
        self._ids_sent = self._logprobs_sent = 0
        self._submitted = self.started = time.perf_counter()
        self._first_text_seconds: float | None = None

    @property
    def has_text(self) -> bool:
        return bool(self._text)

    def anew(self) -> "Output":
        """For another try, with the clock still running."""
        output = Output(self._stream, self._params, self._tokenizer, self._index)
        output._submitted = self._submitted
        return output

    def add(self, token: int) -> Ending | None:
        self.ids.append(token)
        if token in self._tokenizer.end_tokens:
            return "eos", None
        if token in self._stop_tokens:
            return "stop", self._tokenizer.text_of(token)
        self._release(self._gate.feed(self._detokenizer.feed(token)))
        return None if self._gate.stopped_at is None else ("stop", self._gate.stopped_at)

    def finish(self, reason: FinishReason, stop_text: str | None, **counts: Any) -> None:
        self._release(self._gate.held)
        self._stream.put(
            Finished(
                text="".join(self._text),
                tokens=len(self.ids),
                reason=reason,
                stop_text=stop_text,
                seconds=time.perf_counter() - self.started,
                first_text_seconds=self._first_text_seconds,
                index=self._index,
                ids=self.ids,
                logprobs=self.logprobs,
                **counts,
            )
        )

    def _release(self, text: str) -> None:
        if not text:
            return
        if not self._text:
            self._first_text_seconds = time.perf_counter() - self._submitted
        self._text.append(text)
        if self._params.stream:
            ids, logprobs = self.ids[self._ids_sent :], self.logprobs[self._logprobs_sent :]
            self._ids_sent, self._logprobs_sent = len(self.ids), len(self.logprobs)
            self._stream.put(Delta(text, self._index, ids, logprobs))
