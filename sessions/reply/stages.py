"""Generating one completion in several requests to the engine.

Between the stages, the server inserts markup and changes the stop strings or the constraint. Each
stage continues from the KV cache of the stage before, on the local engine and on an upstream alike.
"""

from collections.abc import Collection, Generator, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from sessions.engine.base import Delta, Finished, FinishReason, Request, Waiting
from sessions.params.sampling import NO_CONSTRAINT
from sessions.pictures.tiles import text_tokens
from sessions.prompt.builder import PromptBuilder
from sessions.prompt.context_window import Prompt
from sessions.records import Json
from sessions.reply.answer_start import AnswerStart
from sessions.reply.events import Submit

T = TypeVar("T")
Stages = Generator[Waiting | Delta, None, T]
"""Passes the engine's events on, and returns what was generated."""

_WHITE_SPACE_TOKENS = 4
_HIDDEN_STAGE: dict[str, Any] = {
    **NO_CONSTRAINT,
    "stream": False,
    "logprobs": None,
    "stop": (),
    "stop_regex": (),
    "logit_bias": {},
    "ignore_eos": False,
    "repetition_penalty": 1.0,
    "dry_multiplier": 0.0,
    "self_repeat_penalty": 0.0,
}
"""The sampling parameters of a stage whose text is not part of the reply's text."""


class CutShort(Exception):
    """The reply has reached its length limit or was cancelled, and no further stage can run."""

    def __init__(self, reason: FinishReason) -> None:
        self.reason = reason


class StageWriter:
    """Keeps one completion's text, tool calls and token budget across its stages."""

    def __init__(
        self,
        submit: Submit,
        prompts: PromptBuilder,
        prompt: Prompt,
        request: Request,
        index: int,
    ) -> None:
        self._submit = submit
        self._prompts = prompts
        self._model = model = prompts.model
        self._prompt = prompt
        self._request = request
        self._index = index
        self.params = request.params
        self.tokenizer = model.tokenizer
        self.limit = request.max_tokens(model)
        """The most tokens that all stages may sample together."""
        self.written = ""
        """The escaped text that follows the prompt so far, inserted markup included."""
        self.text = ""
        """The completion's text so far."""
        self.calls: list[Json] = []
        self.answer_start: AnswerStart | None = None
        """Filters the deltas, while the answer is being generated."""
        self._stages: list[Finished] = []
        self._last_prompt: Sequence[int] = prompt.tokens
        self._sampled_as: tuple[Sequence[int], Sequence[int]] = ((), ())

    @property
    def tokens_left(self) -> int:
        return self.limit - sum(stage.tokens for stage in self._stages)

    def show(self, text: str) -> Stages[None]:
        """Add text to the completion that the model did not generate in this form."""
        self.text += text
        if text and self.params.stream:
            yield from self._send(Delta(text, self._index))

    def add_call(self, call: Json) -> Stages[None]:
        self.calls.append(call)
        if self.params.stream:
            yield Delta("", self._index, tool_call=call)

    def generate_text(
        self, max_tokens: int | None = None, *, heal: bool = False, **changes: Any
    ) -> Stages[Finished]:
        """Generate more of the completion's text. A stop string that ends it is not written."""
        stage = yield from self._stage(max_tokens, heal, **changes)
        self.text += stage.text
        self.written += self.tokenizer.escape(stage.text)
        return stage

    def generate_constrained(self, **constraint: Any) -> Stages[str]:
        """Generate text that is neither shown nor written, such as a tool call's arguments."""
        stage = yield from self._stage(None, True, **_HIDDEN_STAGE | constraint)
        if stage.reason != "eos":
            raise CutShort(stage.reason)
        return stage.text

    def generate_tokens(
        self, after: Sequence[int], stops: Sequence[str], max_tokens: int | None
    ) -> Stages[Finished]:
        """Continue from the unwritten tokens `after`. Nothing is shown or written."""
        changes = _HIDDEN_STAGE | {"stop": stops}
        return (yield from self._stage(max_tokens, False, after=after, **changes))

    def peek(self, triggers: Collection[str]) -> Stages[str | None]:
        """The trigger string that the model would write next, if any. Its text is discarded."""
        longest = max(len(self.tokenizer.encode(trigger)) for trigger in triggers)
        changes: dict[str, Any] = _HIDDEN_STAGE | {"stop": [*triggers]}
        stage = yield from self._stage(longest + _WHITE_SPACE_TOKENS, True, **changes)
        return None if stage.text.strip() else stage.stop_text

    def glance(self, triggers: Collection[str]) -> Stages[str]:
        """What the model would write next, up to the first token that decides on the triggers.

        Unlike `peek`, it costs a single token if the model begins no trigger.
        """
        tokens: list[int] = []
        while True:
            stage = yield from self.generate_tokens(tokens, (), 1)
            tokens += stage.ids
            written = self.tokenizer.decode(tokens)
            text = written.lstrip()
            is_open = any(each != text and each.startswith(text) for each in triggers)
            is_only_space = not text and len(tokens) >= _WHITE_SPACE_TOKENS
            if stage.reason != "length" or is_only_space or not is_open:
                return written

    def keep_sampled_tokens(self) -> None:
        """Let later prompts keep the last stage's tokens as they were sampled.

        Tokenizing a long text again can give other tokens, and all from there on would then be
        prefilled a second time.
        """
        if not self._stages:
            return
        stage = self._stages[-1]
        ids = stage.ids[:-1] if stage.reason == "eos" else stage.ids
        if stage.stop_text and not self.tokenizer.decode(ids).endswith(stage.stop_text):
            return
        encoded = list(self._prompts.continued(self._prompt, self.written).tokens)
        for prompt in (self._last_prompt, self._last_prompt[:-1]):  # Healing removes a token.
            sampled = [*prompt, *ids]
            if self._plain_text(sampled) == self._plain_text(encoded):
                # Leave out a common ending, whose last token may merge with the text that follows.
                while sampled and encoded and sampled[-1] == encoded[-1]:
                    del sampled[-1], encoded[-1]
                self._sampled_as = (encoded, sampled)
                return

    def finished(self, reason: FinishReason) -> Finished:
        """The completion as a whole."""
        stages = self._stages
        first = stages[0]
        return replace(
            first,
            text=self.text,
            tokens=sum(stage.tokens for stage in stages),
            reason=reason,
            stop_text=stages[-1].stop_text if reason == "stop" else None,
            # The first stage's prompt may end in inserted markup, which the caller did not send.
            cached_tokens=min(first.cached_tokens, self._prompt.size),
            seconds=sum(stage.seconds for stage in stages),
            first_text_seconds=self._first_text_seconds(),
            drafted=sum(stage.drafted for stage in stages),
            accepted=sum(stage.accepted for stage in stages),
            index=self._index,
            ids=[token for stage in stages for token in stage.ids],
            logprobs=[logprob for stage in stages for logprob in stage.logprobs],
            tool_calls=self.calls,
        )

    def _send(self, delta: Delta) -> Iterable[Delta]:
        return self.answer_start.feed(delta) if self.answer_start else [delta]

    def _plain_text(self, tokens: Sequence[int]) -> str:
        """Without control tokens and broken characters, which a stage's text leaves out."""
        pieces, control = self.tokenizer.pieces, self.tokenizer.control
        return b"".join(pieces[t] for t in text_tokens(tokens) if t not in control).decode(
            errors="ignore"
        )

    def _first_text_seconds(self) -> float | None:
        before = 0.0
        for stage in self._stages:
            if stage.first_text_seconds is not None:
                return before + stage.first_text_seconds
            before += stage.seconds
        return None

    def _stage(
        self, max_tokens: int | None, heal: bool, *, after: Sequence[int] = (), **changes: Any
    ) -> Stages[Finished]:
        """One request to the engine, which continues the prompt and all that is written."""
        prompt = self._next_prompt()
        if after:
            prompt = replace(prompt, tokens=[*prompt.tokens, *after])
        left = min(self.tokens_left, self._request.context - prompt.size)
        if left <= 0 and self._stages:
            raise CutShort("length")
        if left <= 0:
            raise prompt.too_long(self._request.context, "Shorten it.")
        if self._stages and self._stages[-1].ids[-1:] == prompt.tokens[-1:]:
            heal = False  # The model chose that token, and removing it would rewind the KV cache.
        number = 1000 * self._index + len(self._stages)  # Each stage gets its own random numbers.
        params = self.params.replace(
            n=1,
            max_length=min(left, max_tokens or left),
            seed=self.params.seed if self.params.seed == -1 else abs(self.params.seed) + number,
            token_healing=heal and self._model.samples_locally,
            **changes,
        )
        random_seed = self._request.random_seed
        request = replace(
            self._request,
            prompt=prompt.tokens,
            params=params,
            random_seed=None if random_seed is None else random_seed + number,
            is_continuation=number > 0,
        )
        self._last_prompt = prompt.tokens
        for event in self._submit(request):
            if isinstance(event, Finished):
                self._stages.append(event)
            elif isinstance(event, Delta):
                yield from self._send(replace(event, index=self._index))
            else:
                yield event
        return self._stages[-1]

    def _next_prompt(self) -> Prompt:
        if not self.written:
            return self._prompt
        prompt = self._prompts.continued(self._prompt, self.written)
        encoded, sampled = self._sampled_as
        if encoded and prompt.tokens[: len(encoded)] == encoded:
            return replace(prompt, tokens=[*sampled, *prompt.tokens[len(encoded) :]])
        return prompt
