"""One request inside the engine: its tokens so far, and when it ends."""

import time
from collections.abc import Sequence

from sessions.backends.base import Logits
from sessions.engine.drafts import Drafter
from sessions.engine.generator import Delta, Finished, FinishReason, Model, Request, Stream
from sessions.engine.sampling import Sampler
from sessions.engine.stops import Detokenizer, StopGate
from sessions.errors import SessionsError


class Job:
    def __init__(self, request: Request, model: Model) -> None:
        generation = request.generation
        self.request = request
        self.stream = Stream()
        self.adapter = generation.lora
        self.tokens = list(request.prompt)
        """The prompt, then what was sampled."""
        self.cached_tokens, self.tier = 0, "slot"
        self.done = False
        self.suspect = False
        """It was in a step that failed, and runs alone until it has shown that it works."""

        room = model.context - len(request.prompt)
        self._limit = min(generation.max_length, room) if generation.max_length > 0 else room
        self._vocabulary = model.vocabulary
        self._sampler = Sampler(generation, model.vocabulary, request.prompt, request.entropy)
        stop_strings = [stop for stop in generation.stop if isinstance(stop, str)]
        self._stop_tokens = {stop for stop in generation.stop if isinstance(stop, int)}
        self._detokenizer = Detokenizer(model.vocabulary, stop_strings)
        self._gate = StopGate(stop_strings)
        self._text: list[str] = []
        self._drafter = Drafter()
        self._submitted = self._started = time.perf_counter()
        self._first_text_seconds: float | None = None

    @property
    def sampled(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def called_off(self) -> bool:
        """Quick enough to ask of every waiting job at every step."""
        return self.stream.cancelled or self.request.cancelled.is_set()

    @property
    def unwanted(self) -> bool:
        return self.called_off or self.request.abandoned()

    def start(self) -> None:
        self._started = time.perf_counter()

    def draft(self, most: int) -> Sequence[int]:
        return self._drafter.propose(self.tokens, min(most, self._limit - self.sampled - 1))

    def advance(self, logits: Logits, draft: Sequence[int]) -> None:
        """Sample from the first row, and from each next one while the draft had the same token."""
        accepted = 0
        self._sample(logits[0])
        while accepted < len(draft) and not self.done and self.tokens[-1] == draft[accepted]:
            accepted += 1
            self._sample(logits[accepted])
        if draft:
            self._drafter.record(len(draft), accepted)

    def _sample(self, logits: Logits) -> None:
        token = self._sampler.pick(logits)
        self.tokens.append(token)
        if token in self._vocabulary.end_tokens:
            self.finish("eos")
        elif token in self._stop_tokens:
            self.finish("stop", self._vocabulary.text_of(token))
        else:
            self._release(self._gate.feed(self._detokenizer.feed(token)))
            if self._gate.stopped_at is not None:
                self.finish("stop", self._gate.stopped_at)
            elif self.sampled >= self._limit:
                self.finish("length")

    def finish(self, reason: FinishReason, stop_text: str | None = None) -> None:
        self._release(self._gate.held)
        self.done = True
        self.stream.put(
            Finished(
                text="".join(self._text),
                tokens=self.sampled,
                reason=reason,
                stop_text=stop_text,
                cached_tokens=self.cached_tokens,
                seconds=time.perf_counter() - self._started,
                first_text_seconds=self._first_text_seconds,
                tier=self.tier,
                drafted=self._drafter.drafted,
                accepted=self._drafter.accepted,
            )
        )

    def fail(self, error: SessionsError) -> None:
        self.done = True
        self.stream.put(error)

    def _release(self, text: str) -> None:
        if text:
            if not self._text:
                self._first_text_seconds = time.perf_counter() - self._submitted
            self._text.append(text)
            if self.request.generation.stream:
                self.stream.put(Delta(text))
