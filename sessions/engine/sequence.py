"""One completion inside the engine: its tokens so far, and when it ends."""

import time
from collections import abc

from sessions.backends.base import Logits
from sessions.engine.base import EventStream, FinishReason, ModelInfo, Request
from sessions.engine.constraints import matcher
from sessions.engine.constraints.grammar import constraint_grammar
from sessions.engine.output import Output
from sessions.engine.sampling import logprobs
from sessions.engine.sampling.filters import Candidates
from sessions.engine.sampling.sampler import Sampler
from sessions.engine.speculative import PromptLookup
from sessions.errors import InvalidRequest, SessionsError

_MOST_ECHOED_LOGPROBS = 1_000_000  # Each is an object in memory, and then in the reply.


class Sequence:
    def __init__(
        self,
        request: Request,
        model: ModelInfo,
        stream: EventStream,
        leader: "Sequence | None" = None,
        index: int = 0,
    ) -> None:
        """Of `n` completions the first is the `leader`, which reads the prompt for all."""
        params, tokenizer = request.params, model.tokenizer
        self.request, self.stream, self._leader = request, stream, leader
        self.adapter = params.lora
        self.cached_tokens, self.tier = 0, "slot"
        self.done = False
        self.suspect = False
        """It was in a step that failed, and runs alone until it has shown that it works."""

        healed = matcher.healable(tokenizer, request.prompt) if params.token_healing else b""
        self.tokens = list(request.prompt[:-1] if healed else request.prompt)
        """The prompt, then what was sampled."""
        self._prompt_length = len(self.tokens)
        self._limit = params.limit(model.context - len(request.prompt))
        self._tokenizer = tokenizer
        self._sampler = Sampler(params, tokenizer, self.tokens, request.entropy, index)
        self._constraint, self._first_allowed = None, None
        if grammar := constraint_grammar(params):
            field = str(params.constraint)
            self._constraint = matcher.Constraint(grammar, field, tokenizer, healed)
        elif healed:
            self._first_allowed = matcher.starting_with(tokenizer, healed)
        self._drafter = PromptLookup()
        self._output = Output(stream, params, tokenizer, index, skip=len(healed))
        self._scores_prompt = params.echo and params.logprobs is not None
        if self._scores_prompt:
            count = len(request.prompt) * (1 + (params.logprobs or 0)) * params.n
            if count > _MOST_ECHOED_LOGPROBS:
                raise InvalidRequest(
                    f"echo would give {count} logprobs, and the limit is {_MOST_ECHOED_LOGPROBS}. "
                    "Lower logprobs or n.",
                    field="logprobs",
                )
            self._output.logprobs.append(logprobs.unscored(self.tokens[0], tokenizer))

    @property
    def sampled(self) -> int:
        return len(self._output.ids)

    @property
    def is_scoring(self) -> bool:
        """It needs the logits of its prompt, and so no cached state."""
        return self._scores_prompt and len(self._output.logprobs) < self._prompt_length

    @property
    def may_start(self) -> bool:
        return self._leader is None or self._leader.sampled > 0 or self._leader.done

    @property
    def called_off(self) -> bool:
        """Quick enough to ask of every waiting job at every step."""
        return self.request.cancellation.reason is not None

    @property
    def unwanted(self) -> bool:
        return self.request.cancellation.poll() is not None

    def start(self) -> None:
        self._output.started = time.perf_counter()
        if self._leader and self._scores_prompt:
            self._output.logprobs = self._leader._output.logprobs[: self._prompt_length]

    def draft(self, most: int) -> abc.Sequence[int]:
        most = min(most, self._limit - self.sampled - 1)
        forced = self._constraint.forced if self._constraint else ()
        return forced[:most] or self._drafter.propose(self.tokens, most)

    def score(self, start: int, logits: Logits) -> None:
        """`logits` are those of the prompt from the position `start` on."""
        following = self.tokens[start + 1 : start + 1 + len(logits)]
        count = self.request.params.logprobs or 0
        scored = logprobs.score_prompt(following, logits, count, self._tokenizer)
        self._output.logprobs[start + 1 :] = scored

    def advance(self, logits: Logits, draft: abc.Sequence[int]) -> None:
        """Sample from the first row, and from each next one while the draft had the same token."""
        accepted = 0
        self._sample(logits[0])
        while accepted < len(draft) and not self.done and self.tokens[-1] == draft[accepted]:
            accepted += 1
            self._sample(logits[accepted])
        if draft:
            self._drafter.record(len(draft), accepted)

    def _sample(self, logits: Logits) -> None:
        params, constraint = self.request.params, self._constraint
        raw = None if params.logprobs is None else Candidates(logits.copy())
        allowed = constraint.allowed() if constraint else self._first_allowed
        self._first_allowed = None
        candidates = self._sampler.candidates(logits, allowed)
        token = self._sampler.draw(candidates)
        self.tokens.append(token)
        if raw:
            among = candidates if params.post_sampling_probs else raw
            scored = logprobs.score(token, among, params.logprobs or 0, self._tokenizer)
            self._output.logprobs.append(scored)
        ending = self._output.add(token)
        if constraint and not ending:
            constraint.add(token)
            ending = ("eos", None) if constraint.is_complete else None
        if ending:
            self.finish(*ending)
        elif self.sampled >= self._limit:
            self.finish("length")

    def finish(self, reason: FinishReason, stop_text: str | None = None) -> None:
        self.done = True
        self._output.finish(
            reason,
            stop_text,
            cached_tokens=self.cached_tokens,
            tier=self.tier,
            drafted=self._drafter.drafted,
            accepted=self._drafter.accepted,
        )

    def fail(self, error: SessionsError) -> None:
        self.done = True
        self.stream.put(error)
