"""One completion inside the local engine."""

import time
from collections import abc

from sessions.backends.base import Logits
from sessions.engine.base import EventStream, FinishReason, ModelInfo, Request
from sessions.engine.constraints import matcher
from sessions.engine.constraints.grammar import constraint_grammar
from sessions.engine.kv_cache.disk import Reading
from sessions.engine.kv_cache.prefix_index import CacheEntry
from sessions.engine.output import Output
from sessions.engine.sampling import logprobs
from sessions.engine.sampling.filters import Candidates
from sessions.engine.sampling.sampler import Guess, Mask, Sampler
from sessions.errors import SessionsError
from sessions.pictures.tiles import text_tokens


class Sequence:
    """One completion's tokens, sampler, constraint and output.

    A request with `n` completions has `n` sequences. The first, the leader, prefills the prompt.
    The others, its followers, wait and then copy the leader's KV cache.
    """

    def __init__(
        self,
        request: Request,
        model: ModelInfo,
        stream: EventStream,
        leader: "Sequence | None" = None,
        index: int = 0,
    ) -> None:
        params, tokenizer = request.params, model.tokenizer
        self.request = request
        self.adapter = params.lora
        self.arrived = 0.0
        """When the scheduler got it, or an earlier stage of its reply."""
        self.cached_tokens = 0
        self.tier = "slot"
        self.has_started = False
        self.done = False
        self.has_reservation = False
        """Whether a slot is being kept free for it, as the next stage of a reply."""
        self.paused_kv_cache: CacheEntry | None = None
        """While it is paused: its KV cache. This reference outlives an eviction from RAM."""
        self.reading: Reading | None = None
        """While it waits: the file from which its slot is to be filled."""
        self._paused_at = 0.0
        self._stream = stream
        self._leader = leader
        self._tokenizer = tokenizer

        # Token healing removes the prompt's last token and has the model generate its text again.
        healed = matcher.healable_text(tokenizer, request.prompt) if params.token_healing else b""
        self.tokens = list(request.prompt[:-1] if healed else request.prompt)
        """The prompt, followed by the sampled tokens."""
        self._prompt_length = len(self.tokens)
        self._max_sampled = request.max_tokens(model)
        penalised = self.tokens[: request.quotable.start] + self.tokens[request.quotable.stop :]
        self._sampler = Sampler(
            params,
            tokenizer,
            text_tokens(penalised) if request.tiles else penalised,
            request.seed,
            index,
            request.transcript,
        )
        self._constraint: matcher.Constraint | None = None
        self._first_token_mask: Mask | None = None
        if grammar := constraint_grammar(params):
            field = str(params.constraint)
            self._constraint = matcher.Constraint(
                grammar, field, tokenizer, healed, params.may_overrun
            )
        elif healed:
            self._first_token_mask = matcher.tokens_starting_with(tokenizer, healed)
        self._drafted = self._accepted = 0
        self._output = Output(stream, request, tokenizer, index, skip_bytes=len(healed))
        self._scores_prompt = params.echo and params.logprobs is not None
        if self._scores_prompt:
            self._output.logprobs.append(logprobs.unscored(self.tokens[0], tokenizer))

    @property
    def sampled(self) -> int:
        """The number of tokens generated so far."""
        return len(self._output.ids)

    @property
    def tokens_left(self) -> int:
        return self._max_sampled - self.sampled

    @property
    def is_scoring(self) -> bool:
        """Whether it is still computing the prompt's logprobs, for `echo`."""
        return self._scores_prompt and len(self._output.logprobs) < self._prompt_length

    @property
    def is_continuation(self) -> bool:
        """Whether it belongs to a reply that has already started."""
        if (self._leader or self).has_started:
            return True
        return self.request.is_continuation

    @property
    def is_held_up(self) -> bool:
        """Whether it waits for its file, or as a follower for its leader's prefill."""
        if self.reading and not self.reading.done():
            return True
        return self._leader is not None and not (self._leader.sampled or self._leader.done)

    @property
    def max_reused(self) -> int:
        """How many of its tokens may come from a cached prefix. The others' logits are needed."""
        return (len(self._output.logprobs) if self.is_scoring else len(self.tokens)) - 1

    def start(self) -> None:
        """Called on admission, when the sequence gets a slot, also after a pause."""
        if self.has_started:
            self.paused_kv_cache = None
            self._output.started_at += time.perf_counter() - self._paused_at
            return
        self.has_started = True
        self._output.started_at = time.perf_counter()
        if self._leader and self._scores_prompt:
            self._output.logprobs = self._leader._output.logprobs[: self._prompt_length]

    def pause(self, kv_cache: CacheEntry) -> None:
        self.paused_kv_cache = kv_cache
        self._paused_at = time.perf_counter()

    @property
    def forced(self) -> abc.Sequence[int]:
        """The next tokens, as far as the constraint leaves no choice."""
        return self._constraint.forced if self._constraint else ()

    def allowed_prefix(self, draft: list[int]) -> list[int]:
        return self._constraint.allowed_prefix(draft) if self._constraint and draft else draft

    def guess(self, logits: Logits, draft: list[int]) -> Guess | None:
        """What would most likely be sampled after `draft`, if these were the model's logits."""
        guesses = self._sampler.guesses(logits, len(self._tokenizer), is_next=not draft)
        allowed = (g for g in guesses if len(self.allowed_prefix([*draft, g.token])) > len(draft))
        return next(allowed, None)

    def score_prompt(self, start: int, logits: Logits) -> None:
        """Record logprobs from `logits`, whose first row is for the prompt position `start`."""
        next_tokens = self.tokens[start + 1 : start + 1 + len(logits)]
        top_count = self.request.params.logprobs or 0
        scores = logprobs.score_prompt(next_tokens, logits, top_count, self._tokenizer)
        self._output.logprobs[start + 1 :] = scores

    def advance(self, logits: Logits, draft: abc.Sequence[int]) -> None:
        """Sample a token, and one more for each draft token that matches what was sampled."""
        self._drafted += len(draft)
        self._sample(logits[0])
        for token, row in zip(draft, logits[1:], strict=True):
            if self.done or self.tokens[-1] != token:
                break
            self._accepted += 1
            self._sample(row)

    def finish(self, reason: FinishReason, stop_text: str | None = None) -> None:
        self.done = True
        self._output.finish(
            reason,
            stop_text,
            cached_tokens=self.cached_tokens,
            tier=self.tier,
            drafted=self._drafted,
            accepted=self._accepted,
        )

    def fail(self, error: SessionsError) -> None:
        self.done = True
        self._stream.put(error)

    def _sample(self, logits: Logits) -> None:
        params, constraint = self.request.params, self._constraint
        # The sampler overwrites `logits`, so logprobs need a copy.
        raw = None if params.logprobs is None else Candidates(logits.copy())
        allowed = constraint.allowed() if constraint else self._first_token_mask
        self._first_token_mask = None
        candidates = self._sampler.candidates(logits, allowed)
        token = self._sampler.draw(candidates)
        self.tokens.append(token)
        if raw:
            distribution = candidates if params.post_sampling_probs else raw
            score = logprobs.score(token, distribution, params.logprobs or 0, self._tokenizer)
            self._output.logprobs.append(score)
        ending = self._output.add(token)
        if constraint and not ending:
            constraint.add(token)
            if constraint.is_complete:
                ending = ("eos", None)
        if ending:
            self.finish(*ending)
        elif self.sampled >= self._max_sampled:
            self.finish("length")
