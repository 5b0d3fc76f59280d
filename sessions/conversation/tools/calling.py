"""Generating a reply with tool calls, as several requests to the engine.

The model generates only free text, the tool's name and its arguments, the latter two under
constraints. The server inserts the markup around them, so a call is always valid and needs no
parser. Each step continues from the KV cache of the step before.
"""

from collections.abc import Collection, Generator
from dataclasses import replace
from typing import Any, TypeVar

from sessions.conversation.events import CompletionEvents, Generate
from sessions.conversation.prompt.builder import ChatPrompt, PromptBuilder
from sessions.conversation.reasoning import CLOSING, is_thinking, opens_thinking
from sessions.conversation.records import Json
from sessions.conversation.tools.syntax import CallSyntax, new_call, trigger_strings
from sessions.engine.base import Delta, Finished, FinishReason, ModelInfo, Request, Waiting
from sessions.sampling_params import NO_CONSTRAINT, SamplingParams

T = TypeVar("T")
Steps = Generator[Waiting | Delta, None, T]
"""Passes the engine's events on, and returns what was generated."""

_MAX_CALLS = 16
_WHITE_SPACE_TOKENS = 4
_HIDDEN_STEP: dict[str, Any] = {
    **NO_CONSTRAINT,
    "stream": False,
    "logprobs": None,
    "stop": (),
    "stop_regex": (),
    "logit_bias": {},
    "ignore_eos": False,
    "repetition_penalty": 1.0,
    "dry_multiplier": 0.0,
}
"""The sampling parameters of a step whose text is not part of the answer."""


def thinks_first(chat: ChatPrompt, params: SamplingParams) -> bool:
    """Whether an open think block has to be closed before a constraint can apply."""
    is_forced = chat.tool_options.must_call or (chat.tool_options.reasoning and params.constraint)
    return bool(is_forced) and opens_thinking(chat.prompt.escaped_text)


class _CutShort(Exception):
    """The reply has reached its length limit or was cancelled, in the middle of a call."""

    def __init__(self, reason: FinishReason) -> None:
        self.reason = reason


class ToolCallRunner:
    """Generates one completion in steps: thinking, text, then each call's name and arguments."""

    def __init__(
        self,
        generate: Generate,
        prompts: PromptBuilder,
        model: ModelInfo,
        chat: ChatPrompt,
        request: Request,
        index: int,
    ) -> None:
        self._generate = generate
        self._prompts = prompts
        self._model = model
        self._chat = chat
        self._request = request
        self._index = index
        self._written = ""
        """The escaped text that follows the prompt so far, inserted markup included."""
        self._text = ""
        self._steps: list[Finished] = []
        self._calls: list[Json] = []

    def run(self) -> CompletionEvents:
        try:
            reason = yield from self._reply()
        except _CutShort as cut:
            reason = cut.reason
        first, last = self._steps[0], self._steps[-1]
        yield replace(
            first,
            text=self._text,
            tokens=sum(step.tokens for step in self._steps),
            reason=reason,
            stop_text=last.stop_text if reason == "stop" else None,
            # The first step's prompt may end in inserted markup, which the caller did not send.
            cached_tokens=min(first.cached_tokens, len(self._request.prompt)),
            seconds=sum(step.seconds for step in self._steps),
            index=self._index,
            ids=[token for step in self._steps for token in step.ids],
            logprobs=[logprob for step in self._steps for logprob in step.logprobs],
            tool_calls=self._calls,
        )

    def _reply(self) -> Steps[FinishReason]:
        chat, params = self._chat, self._request.params
        if thinks_first(chat, params):
            thought = yield from self._generate_text([CLOSING], **NO_CONSTRAINT)
            if thought.stop_text != CLOSING:
                return thought.reason
            yield from self._insert_text(f"{CLOSING}\n\n")
        if chat.syntax is None:
            return (yield from self._generate_text([])).reason
        triggers = trigger_strings(chat.syntax.opening, chat.tool_options.schemas())
        name_start = ""
        if not chat.tool_options.must_call and params.constraint:
            if not (trigger := (yield from self._peek(triggers))):
                return (yield from self._generate_text([])).reason
            name_start = triggers[trigger]
        elif not chat.tool_options.must_call:
            stops = {gap + text: (gap, text) for gap in ("", "\n", "\n\n") for text in triggers}
            said = yield from self._generate_text([*stops])
            while said.stop_text in stops and is_thinking(chat.prompt.escaped_text, self._text):
                yield from self._insert_text(said.stop_text)  # A call inside a thought is text.
                said = yield from self._generate_text([*stops])
            if said.stop_text not in stops:
                return said.reason
            gap, trigger = stops[said.stop_text]
            name_start = triggers[trigger]
            self._written += gap.removesuffix(_leading_space(chat.syntax.opening))
        yield from self._call_tools(chat.syntax, name_start)
        return "tool_calls"

    def _call_tools(self, syntax: CallSyntax, name_start: str) -> Steps[None]:
        """The model has already generated `name_start`, the start of the first tool's name."""
        schemas = self._chat.tool_options.schemas()
        after_call, next_call = syntax.after_call
        self._written += syntax.opening + name_start
        while True:
            name = yield from self._generate_name(name_start, list(schemas), syntax.middle)
            self._written += syntax.middle
            arguments = yield from self._generate_constrained(json_schema=schemas[name])
            self._written += self._model.tokenizer.escape(arguments) + after_call
            self._calls.append(call := new_call(name, arguments))
            if self._request.params.stream:
                yield Delta("", self._index, tool_call=call)
            if not (yield from self._wants_another_call(next_call)):
                return
            self._written += next_call
            name_start = ""

    def _wants_another_call(self, next_call: str) -> Steps[bool]:
        options = self._chat.tool_options
        may_call = options.several and not options.only and len(self._calls) < _MAX_CALLS
        if not (may_call and next_call.strip()):
            return False
        try:
            return bool((yield from self._peek(trigger_strings(next_call))))
        except _CutShort:  # The calls so far are whole.
            return False

    def _generate_name(self, name: str, names: list[str], middle: str) -> Steps[str]:
        """Extend `name` in steps, as one name may be a prefix of another."""
        end = middle if middle[0] in "<[" else middle.strip()[0]
        while rests := [n.removeprefix(name) for n in names if n.startswith(name) and n != name]:
            if name in names and (yield from self._peek(trigger_strings(end))):
                break
            shortest = [r for r in rests if not any(r != o and r.startswith(o) for o in rests)]
            if len(shortest) > 1:
                piece = yield from self._generate_constrained(choices=shortest)
            else:
                piece = shortest[0]
            name += piece
            self._written += piece
        return name

    def _generate_text(self, stops: list[str], **changes: Any) -> Steps[Finished]:
        stop = [*self._request.params.stop, *stops]
        said = yield from self._step(stop=stop, token_healing=False, **changes)
        self._text += said.text
        self._written += self._model.tokenizer.escape(said.text)
        return said

    def _insert_text(self, text: str) -> Steps[None]:
        self._text += text
        self._written += text
        if self._request.params.stream:
            yield Delta(text, self._index)

    def _generate_constrained(self, **constraint: Any) -> Steps[str]:
        step = yield from self._step(**_HIDDEN_STEP | constraint, token_healing=self._model.heals)
        if step.reason != "eos":
            raise _CutShort(step.reason)
        return step.text

    def _peek(self, triggers: Collection[str]) -> Steps[str | None]:
        """The trigger string that the model would write next, if any. Its text is discarded."""
        longest = max(len(self._model.tokenizer.encode(trigger)) for trigger in triggers)
        step = yield from self._step(
            longest + _WHITE_SPACE_TOKENS,
            **_HIDDEN_STEP | {"stop": [*triggers]},
            token_healing=self._model.heals,
        )
        return None if step.text.strip() else step.stop_text

    def _step(self, max_tokens: int | None = None, **changes: Any) -> Steps[Finished]:
        """One request to the engine, which continues the prompt and all that is written."""
        request, params, context = self._request, self._request.params, self._model.context
        prompt = self._prompts.continued(self._chat.prompt, self._written)
        used = sum(step.tokens for step in self._steps)
        left = min(params.limit(context - len(request.prompt)) - used, context - prompt.size)
        if left <= 0 and self._steps:
            raise _CutShort("length")
        if left <= 0:
            raise prompt.too_long(context, "Shorten it.")
        number = 1000 * self._index + len(self._steps)  # Each step gets its own random numbers.
        seed = params.seed if params.seed == -1 else abs(params.seed) + number
        max_length = min(left, max_tokens or left)
        step_request = replace(
            request,
            prompt=prompt.tokens,
            params=params.replace(n=1, max_length=max_length, seed=seed, **changes),
            entropy=request.entropy and f"{request.entropy} {number}",
            is_continuation=number > 0,
        )
        for event in self._generate(step_request):
            if isinstance(event, Finished):
                self._steps.append(event)
            elif isinstance(event, Delta):
                yield replace(event, index=self._index)
            else:
                yield event
        return self._steps[-1]


def _leading_space(text: str) -> str:
    return text.removesuffix(text.lstrip())
