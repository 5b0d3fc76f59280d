"""One completion in several generations: thinking, text, and each tool call's name and arguments.

The model only ever chooses. What stands between its choices is written for it, so a call is valid
whatever the model, and needs no parsing. Each generation starts from the cached state of the last.
"""

from collections.abc import Callable, Collection, Generator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sessions.conversation.events import Generating, Progress
from sessions.conversation.prompt.builder import ChatPrompt, PromptBuilder
from sessions.conversation.reasoning import CLOSING, is_thinking, opens_thinking
from sessions.conversation.records import Json
from sessions.conversation.tools.syntax import CallSyntax, new_call, trigger_strings
from sessions.engine.base import Delta, Finished, FinishReason, ModelInfo, Request
from sessions.engine.generation import SamplingParams

_MOST_CALLS = 16
_SPACE_TOKENS = 4
_FREE: dict[str, Any] = {"json_schema": "", "regex": "", "grammar": "", "choices": ()}
_HIDDEN: dict[str, Any] = _FREE | {
    "stream": False,
    "logprobs": None,
    "stop": (),
    "stop_regex": (),
    "logit_bias": {},
    "ignore_eos": False,
    "repetition_penalty": 1.0,
    "dry_multiplier": 0.0,
}


def thinks_first(plan: ChatPrompt, params: SamplingParams) -> bool:
    """Whether an open think block has to be closed before anything is forced."""
    is_forced = plan.tool_options.must_call or (plan.tool_options.reasoning and params.constraint)
    return bool(is_forced) and opens_thinking(plan.prompt.escaped_text)


class _Over(Exception):
    def __init__(self, reason: FinishReason) -> None:
        self.reason = reason


class ToolCallRunner:
    def __init__(
        self,
        generate: Callable[[Request], Generating],
        builder: PromptBuilder,
        model: ModelInfo,
        plan: ChatPrompt,
        request: Request,
        index: int,
    ) -> None:
        self._generate, self._builder, self._model = generate, builder, model
        self._plan, self._request, self._index = plan, request, index
        self._written = ""
        """All that follows the prompt so far."""
        self._text = ""
        self._parts: list[Finished] = []
        self._calls: list[Json] = []

    def run(self) -> Generator[Progress, None, Finished]:
        try:
            reason = yield from self._phases()
        except _Over as over:
            reason = over.reason
        first, last = self._parts[0], self._parts[-1]
        return replace(
            first,
            text=self._text,
            tokens=sum(part.tokens for part in self._parts),
            reason=reason,
            stop_text=last.stop_text if reason == "stop" else None,
            seconds=sum(part.seconds for part in self._parts),
            index=self._index,
            ids=[token for part in self._parts for token in part.ids],
            logprobs=[scored for part in self._parts for scored in part.logprobs],
            tool_calls=self._calls,
        )

    def _phases(self) -> Generator[Progress, None, FinishReason]:
        plan, params = self._plan, self._request.params
        if thinks_first(plan, params):
            thought = yield from self._speak([CLOSING], **_FREE)
            if thought.stop_text != CLOSING:
                return thought.reason
            yield from self._add_text(f"{CLOSING}\n\n")
        if plan.syntax is None:
            return (yield from self._speak([])).reason
        signs, start = trigger_strings(plan.syntax.opening, plan.tool_options.schemas()), ""
        if not plan.tool_options.must_call and params.constraint:
            if not (sign := (yield from self._goes_on_with(signs))):
                return (yield from self._speak([])).reason
            start = signs[sign]
        elif not plan.tool_options.must_call:
            stops = {gap + sign: (gap, sign) for gap in ("", "\n", "\n\n") for sign in signs}
            said = yield from self._speak([*stops])
            while said.stop_text in stops and is_thinking(plan.prompt.escaped_text, self._text):
                yield from self._add_text(said.stop_text)  # It only thinks of calling.
                said = yield from self._speak([*stops])
            if said.stop_text not in stops:
                return said.reason
            gap, sign = stops[said.stop_text]
            start = signs[sign]
            self._written += gap.removesuffix(_leading_space(plan.syntax.opening))
        yield from self._call_tools(plan.syntax, start)
        return "tool_calls"

    def _call_tools(self, syntax: CallSyntax, start: str) -> Generator[Progress, None, None]:
        """The model has said the `start` of the first name."""
        tool_options, (after, further) = self._plan.tool_options, syntax.after_call
        schemas, escape = tool_options.schemas(), self._model.tokenizer.escape
        self._written += syntax.opening + start
        while True:
            name = yield from self._choose_name(start, list(schemas), syntax.middle)
            self._written += syntax.middle
            arguments = yield from self._fill(json_schema=schemas[name])
            self._written += escape(arguments) + after
            self._calls.append(call := new_call(name, arguments))
            yield from [Delta("", self._index, tool_call=call)] * self._request.params.stream
            if (
                tool_options.only
                or not (tool_options.several and further.strip())
                or len(self._calls) == _MOST_CALLS
            ):
                return
            with suppress(_Over):
                if (yield from self._goes_on_with(trigger_strings(further))):
                    self._written, start = self._written + further, ""
                    continue
            return

    def _choose_name(
        self, name: str, names: list[str], middle: str
    ) -> Generator[Progress, None, str]:
        """In steps, as one name may start another, and what ends a name may be markup."""
        end = middle if middle[0] in "<[" else middle.strip()[0]
        while rests := [n.removeprefix(name) for n in names if n.startswith(name) and n != name]:
            if name in names and (yield from self._goes_on_with(trigger_strings(end))):
                break
            steps = [
                r for r in rests if not any(r != other and r.startswith(other) for other in rests)
            ]
            step = (yield from self._fill(choices=steps)) if len(steps) > 1 else steps[0]
            name, self._written = name + step, self._written + step
        return name

    def _speak(self, stops: list[str], **fields: Any) -> Generator[Progress, None, Finished]:
        stop = [*self._request.params.stop, *stops]
        said = yield from self._part(stop=stop, token_healing=False, **fields)
        self._text += said.text
        self._written += self._model.tokenizer.escape(said.text)
        return said

    def _add_text(self, text: str) -> list[Delta]:
        self._text += text
        self._written += text
        return [Delta(text, self._index)] * self._request.params.stream

    def _fill(self, **constraint: Any) -> Generator[Progress, None, str]:
        filled = yield from self._part(**_HIDDEN | constraint, token_healing=self._model.heals)
        if filled.reason != "eos":
            raise _Over(filled.reason)
        return filled.text

    def _goes_on_with(self, signs: Collection[str]) -> Generator[Progress, None, str | None]:
        """Which of them comes next, if any. The model says just enough to tell."""
        most = max(len(self._model.tokenizer.encode(sign)) for sign in signs) + _SPACE_TOKENS
        tried = yield from self._part(
            most, **_HIDDEN | {"stop": [*signs]}, token_healing=self._model.heals
        )
        return None if tried.text.strip() else tried.stop_text

    def _part(self, most: int = 0, **fields: Any) -> Generator[Progress, None, Finished]:
        request, params = self._request, self._request.params
        prompt = self._builder.continued(self._plan.prompt, self._written)
        room = params.limit(self._model.context - len(request.prompt))
        left = min(
            room - sum(part.tokens for part in self._parts), self._model.context - prompt.size
        )
        if left <= 0:
            raise (
                _Over("length")
                if self._parts
                else prompt.too_long(self._model.context, "Shorten it.")
            )
        number = 1000 * self._index + len(self._parts)  # Each part gets random numbers of its own.
        seed = params.seed if params.seed == -1 else abs(params.seed) + number
        part = replace(params, n=1, max_length=min(left, most or left), seed=seed, **fields)
        entropy = request.entropy and f"{request.entropy} {number}"
        events = self._generate(
            replace(request, prompt=prompt.tokens, params=part, entropy=entropy)
        )
        self._parts.append((yield from events).finished)
        return self._parts[-1]


def _leading_space(text: str) -> str:
    return text.removesuffix(text.lstrip())
