"""The model's Jinja chat template, run in a sandbox with the helpers that transformers provides."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property, partial
from itertools import groupby, takewhile
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sessions.conversation.prompt.affix_template import prompt_text
from sessions.conversation.prompt.think_syntax import find_think_syntax, think_variables
from sessions.conversation.reasoning import with_reasoning_apart
from sessions.conversation.records import Json, Message
from sessions.conversation.tools.detect_syntax import detect_syntax
from sessions.conversation.tools.syntax import CallSyntax, escaped, has_tools, in_plain_words
from sessions.errors import InvalidRequest
from sessions.sampling_params import DEFAULT_PARAMS, SamplingParams
from sessions.tokenizer import Tokenizer
from sessions.validation import whole_characters

Turn = dict[str, Any]
"""A message in the form that chat templates take."""

_PROBE_VARIABLES: Json = {"strftime_now": datetime(2000, 1, 1).strftime}


class JinjaTemplate:
    """Renders a conversation with a chat template, adapting messages to what it supports."""

    stops: tuple[str, ...] = ()

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        """Raises ValueError if the template cannot render even a plain exchange."""
        self._tokenizer = tokenizer
        self._think_syntax = find_think_syntax(tokenizer)
        self._think_variables = cache(self._find_think_variables)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise
        user = _turn("user", "a")
        reply = _turn("assistant", "b")
        try:
            self._template = environment.from_string(source)
            self._render_with_fallback([user, reply, user], _PROBE_VARIABLES)
        except Exception as error:
            raise ValueError(str(error)) from None
        # Probe for system message support. Some templates raise an error on a system message,
        # some drop it silently, and some keep only the last of several.
        first = _turn("system", "The first probe")
        second = _turn("system", "The second probe")
        self._supports_system = self._renders_every_message([first, user])
        self._supports_several_system = self._renders_every_message([first, second, user])
        opening = [first] if self._supports_system else []
        self._supports_later_system = self._renders_every_message(
            [*opening, user, reply, second, user]
        )

    @property
    def syntax(self) -> CallSyntax:
        """How tool calls are written: in the template's own syntax, or else in the generic one."""
        return self._native_syntax or CallSyntax().escaped(self._tokenizer.escape)

    @property
    def tool_syntax_name(self) -> str:
        """A short name for the syntax of tool calls, or "generic" if it is not the model's own."""
        return "JSON" if self._native_syntax else "generic"

    def render(
        self,
        messages: Sequence[Message],
        date: str,
        tools: Sequence[Json] = (),
        params: SamplingParams = DEFAULT_PARAMS,
    ) -> str:
        """`date` is what the template sees as now. `params` supply its variables."""
        variables = {
            **self._think_variables(params.think),
            **escaped(params.template_vars, self._tokenizer.escape),
            "strftime_now": datetime.fromisoformat(date).strftime,
        }
        if self._think_syntax:
            messages = [with_reasoning_apart(message) for message in messages]
        if (tools or has_tools(messages)) and self._native_syntax:
            # Some templates fail on a tool without a description or parameters.
            padded_tools = [_with_all_tool_fields(tool) for tool in tools]
            for declared in (tools, padded_tools):
                with suppress(Exception):
                    return self._render_with_tools(self._to_turns(messages), variables, declared)
            # Others fail on parallel calls or on some call ids: give them past calls as text.
            with suppress(Exception):
                plain = in_plain_words(messages, (), self.syntax)
                return self._render_with_fallback(self._to_turns(plain), variables, padded_tools)
        try:
            plain = in_plain_words(messages, tools, self.syntax)
            return self._render_with_fallback(self._to_turns(plain), variables)
        except Exception as error:
            advice = "Check template_vars, or give" if params.template_vars else "Give"
            raise InvalidRequest(
                f"The model's chat template refuses this conversation: {error}. "
                f"{advice} the conversation a named template instead."
            ) from None

    @cached_property
    def _native_syntax(self) -> CallSyntax | None:
        """The template's own tool call syntax, if it has one that can be detected."""

        def render(
            messages: Sequence[Message], tools: Sequence[Json], add_generation_prompt: bool
        ) -> str:
            return self._render(
                self._to_turns(messages), _PROBE_VARIABLES, tools, add_generation_prompt
            )

        end_texts = [self._tokenizer.text_of(token) for token in self._tokenizer.end_tokens]
        return detect_syntax(render, end_texts)

    def _to_turns(self, messages: Sequence[Message]) -> list[Turn]:
        escape = self._tokenizer.escape
        turns: list[Turn] = []
        tool_name_by_call_id: dict[str, str] = {}
        for message in messages:
            turn = _turn(message.role, escape(prompt_text(message)))
            if message.reasoning and message.role == "assistant":
                turn["reasoning_content"] = escape(message.reasoning)
            if message.tool_calls:
                for call in message.tool_calls:
                    tool_name_by_call_id[call["id"]] = call["function"]["name"]
                calls = [_with_parsed_arguments(call) for call in message.tool_calls]
                turn["tool_calls"] = escaped(calls, escape)
            elif message.role == "tool":
                call_id = message.tool_call_id or ""
                name = tool_name_by_call_id.get(call_id, "")
                turn |= escaped({"tool_call_id": call_id, "name": name}, escape)
            if message.content or message.role != "system":
                turns.append(turn)
        return self._place_system_messages(turns)

    def _render_with_tools(self, turns: list[Turn], variables: Json, tools: Sequence[Json]) -> str:
        text = self._render(turns, variables, tools)
        # Mistral's templates write the system text only into a final user turn, so it is lost
        # when the conversation ends with a tool result.
        first = turns[0]
        lost_system = first["role"] == "system" and first["content"].strip() not in text
        if lost_system and turns[-1]["role"] == "tool":
            return self._render(_leading_system_as_user(turns), variables, tools)
        return text

    def _render_with_fallback(
        self, turns: list[Turn], variables: Json, tools: Sequence[Json] = ()
    ) -> str:
        """Render the turns as they are, or in strict alternation if the template fails on them."""
        try:
            return self._render(turns, variables, tools)
        except Exception:
            return self._render(_strictly_alternating(turns), variables, tools)

    def _place_system_messages(self, turns: list[Turn]) -> list[Turn]:
        """Merge system messages, or make them user messages, where the template lacks support."""
        system, rest = _split_leading_system(turns)
        if not self._supports_later_system:
            rest = _system_to_user(rest)
        if not self._supports_system:
            return _leading_system_as_user(system + rest)
        if not self._supports_several_system:
            system = _merge_same_role(system)
        return system + rest

    def _renders_every_message(self, turns: list[Turn]) -> bool:
        try:
            text = self._render(turns, _PROBE_VARIABLES)
        except Exception:
            return False
        return all(turn["content"] in text for turn in turns)

    def _render(
        self,
        turns: list[Turn],
        variables: Json,
        tools: Sequence[Json] = (),
        add_generation_prompt: bool = True,
    ) -> str:
        render = partial(
            self._template.render,
            variables,
            tools=escaped(tools, self._tokenizer.escape) or None,
            documents=None,
            add_generation_prompt=add_generation_prompt,
            bos_token=self._tokenizer.text_of(self._tokenizer.bos),
            eos_token=self._tokenizer.text_of(self._tokenizer.eos),
        )
        if any(turn.get("reasoning_content") for turn in turns):
            with suppress(Exception):  # gpt-oss refuses a call that has both text and a thought.
                return render(messages=[*map(self._with_reasoning_fields, turns)])
            turns = [turn | {"reasoning_content": ""} for turn in turns]
        return render(messages=turns)

    def _with_reasoning_fields(self, turn: Turn) -> Turn:
        """Offer a thought under each name that templates read. The template may ignore it."""
        if not (thought := turn.get("reasoning_content")):
            return turn
        if self._think_syntax and self._think_syntax.is_content_part:
            text = {"type": "text", "text": turn["content"]}
            return turn | {"content": [{"type": "thinking", "thinking": thought}, text]}
        return turn | {"reasoning": thought, "thinking": thought}

    def _find_think_variables(self, think: bool | str | None) -> Json:
        """A template that refuses an effort level gets only the switch."""
        variables = think_variables(think)
        if isinstance(think, str):
            try:
                self._render([_turn("user", "a")], {**_PROBE_VARIABLES, **variables})
            except Exception:
                return think_variables(True)
        return variables


def _turn(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def _with_parsed_arguments(call: Json) -> Json:
    """A tool call with its arguments as an object, which templates expect, not as JSON text."""
    function = dict(call["function"])
    with suppress(ValueError, RecursionError):
        text = function["arguments"]
        function["arguments"] = whole_characters(json.loads(text), text)
    return {**call, "function": function}


def _with_all_tool_fields(tool: Json) -> Json:
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return {**tool, "function": defaults | tool["function"]}


def _split_leading_system(turns: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    system = list(takewhile(lambda turn: turn["role"] == "system", turns))
    return system, turns[len(system) :]


def _system_to_user(turns: list[Turn]) -> list[Turn]:
    return [_turn("user", turn["content"]) if turn["role"] == "system" else turn for turn in turns]


def _leading_system_as_user(turns: list[Turn]) -> list[Turn]:
    """Make the leading system messages a user turn, merged with a user turn that follows."""
    system, rest = _split_leading_system(turns)
    return _merge_same_role(_system_to_user(system) + rest[:1]) + rest[1:]


def _merge_same_role(turns: list[Turn]) -> list[Turn]:
    """Join consecutive turns that have the same role."""
    runs = (list(run) for _, run in groupby(turns, key=lambda turn: turn["role"]))
    return [run[-1] | {"content": "\n\n".join(turn["content"] for turn in run)} for run in runs]


def _strictly_alternating(turns: list[Turn]) -> list[Turn]:
    """Reshape the turns for the strictest templates.

    The result has at most one system message. User and assistant then alternate, starting with the
    user. Every assistant turn has some text and a `reasoning_content` field.
    """
    turns = [turn for turn in turns if turn["role"] != "assistant" or turn["content"].strip()]
    system, rest = _split_leading_system(turns)
    rest = _system_to_user(rest)
    if rest and rest[0]["role"] == "assistant":
        rest.insert(0, _turn("user", ""))
    merged = _merge_same_role(system + rest)
    for turn in merged:
        if turn["role"] == "assistant":
            turn.setdefault("reasoning_content", "")
    return merged


class _GenerationTag(Extension):
    """Accepts and ignores `{% generation %}`, which only marks text for training."""

    tags = {"generation"}  # noqa: RUF012 - as Jinja declares it

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson` filter, which escapes HTML characters."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
