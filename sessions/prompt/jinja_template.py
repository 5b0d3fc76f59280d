"""Rendering a conversation with the model's Jinja chat template."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property, partial

from sessions.errors import InvalidRequest
from sessions.params.sampling import DEFAULT_PARAMS, SamplingParams
from sessions.prompt.jinja_sandbox import compile_template, template_value
from sessions.prompt.role_markers import RoleMarkers
from sessions.prompt.speakers import prompt_text
from sessions.prompt.template_messages import (
    Entry,
    leading_system_as_user,
    merge_same_role,
    new_entry,
    split_leading_system,
    strictly_alternating,
    system_to_user,
)
from sessions.prompt.think_syntax import THINK, find_think_syntax, think_variables
from sessions.prompt.thought import with_reasoning_apart
from sessions.prompt.tools.support import ToolSupport, find_tool_support
from sessions.prompt.tools.syntax import (
    CallSyntax,
    describe_tools,
    has_tools,
    in_plain_words,
    parse_json,
)
from sessions.records import Json, Message
from sessions.tokenizer import Tokenizer

_PROBE_VARIABLES: Json = {"strftime_now": datetime(2000, 1, 1).strftime}
_PROBE_TEXT = "The probe"


class JinjaTemplate:
    """Renders a conversation with a chat template, adapting messages to what it supports."""

    stops: tuple[str, ...] = ()

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        """Raises ValueError if the template cannot render even a plain exchange."""
        self._source = source
        self._tokenizer = tokenizer
        self._think_syntax = find_think_syntax(tokenizer)
        self._think_variables = cache(self._find_think_variables)
        user = new_entry("user", "a")
        reply = new_entry("assistant", "b")
        try:
            self._template = compile_template(source)
            # transformers passes None for no tools, but some templates loop over it.
            self._no_tools: list[Json] | None = None
            self._needs_reasoning_field = self._needs_parts = False
            probe = [new_entry("user", _PROBE_TEXT)]
            if not self._renders_every_message(probe):
                self._needs_parts = True  # SmolVLM's template shows no content that is a string.
                if not self._renders_every_message(probe):
                    self._no_tools, self._needs_parts = [], False
            # K2 Horizon's template refuses a reply that lacks the field.
            self._needs_reasoning_field = not self._renders_every_message([user, reply, user])
            self._render_with_fallback([user, reply, user], _PROBE_VARIABLES)
        except Exception as error:
            raise ValueError(str(error)) from None
        # Probe for system message support. Some templates raise an error on a system message,
        # some drop it silently, and some keep only the last of several.
        first = new_entry("system", "The first probe")
        second = new_entry("system", "The second probe")
        self._supports_system = self._renders_every_message([first, user])
        self._supports_several_system = self._renders_every_message([first, second, user])
        opening = [first] if self._supports_system else []
        self._supports_later_system = self._renders_every_message(
            [*opening, user, reply, second, user]
        )
        separators = self._separators()
        self.markers = RoleMarkers(separators, tokenizer)
        self.labels_replies = "".join(separators).rstrip().endswith(":")

    @property
    def syntax(self) -> CallSyntax:
        """How tool calls are written: in the template's own syntax, or else in the generic one."""
        support = self._tool_support
        return support.syntax if support else CallSyntax().escaped(self._tokenizer.escape)

    @property
    def tool_syntax_name(self) -> str:
        """A short name for the syntax of tool calls, or "generic" if it is not the model's own."""
        return self.syntax.name if self._tool_support else "generic"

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
            **template_value(params.template_vars, self._tokenizer.escape),
            "strftime_now": datetime.fromisoformat(date).strftime,
        }
        if self._think_syntax:
            messages = [with_reasoning_apart(message) for message in messages]
        try:
            if (tools or has_tools(messages)) and (support := self._tool_support):
                return self._render_natively(support, messages, variables, tools)
            plain = in_plain_words(messages, tools, CallSyntax())
            return self._render_with_fallback(self._to_entries(plain), variables)
        except Exception as error:
            advice = "Check template_vars, or give" if params.template_vars else "Give"
            raise InvalidRequest(
                f"The model's chat template refuses this conversation: {error}. "
                f"{advice} the conversation a named template instead."
            ) from None

    @cached_property
    def _tool_support(self) -> ToolSupport | None:
        def render(
            messages: Sequence[Message], tools: Sequence[Json], add_generation_prompt: bool
        ) -> str:
            return self._render(
                self._to_entries(messages), _PROBE_VARIABLES, tools, add_generation_prompt
            )

        end_texts = [self._tokenizer.text_of(token) for token in self._tokenizer.end_tokens]
        think = self._think_syntax or THINK
        return find_tool_support(self._source, render, end_texts, [think.opening, think.closing])

    def _render_natively(
        self,
        support: ToolSupport,
        messages: Sequence[Message],
        variables: Json,
        tools: Sequence[Json],
    ) -> str:
        """Render calls and results in the model's own syntax."""
        written_in = None if support.renders_calls else support.syntax
        entries = self._to_entries(support.adapt(messages), written_in)
        if support.renders_tools:
            for declared in (tools, [*map(_with_all_tool_fields, tools)]):
                with suppress(Exception):
                    return self._render_keeping_system(entries, variables, declared)
        if tools:  # The template ignores the tools, or fails on one of their schemas.
            escaped_tools = template_value(tools, self._tokenizer.escape)
            description = describe_tools(escaped_tools, support.syntax, tags_results=False)
            system, rest = split_leading_system(entries)
            system = merge_same_role([*system, new_entry("system", description)])
            entries = self._place_system_messages(system + rest)
        return self._render_keeping_system(entries, variables, ())

    def _to_entries(
        self, messages: Sequence[Message], calls_written_in: CallSyntax | None = None
    ) -> list[Entry]:
        """With `calls_written_in`, tool calls become part of their message's text."""
        escape = self._tokenizer.escape
        entries: list[Entry] = []
        tool_name_by_call_id: dict[str, str] = {}
        for message in messages:
            text = self.markers.defuse(prompt_text(message), message.role)
            entry = new_entry(message.role, escape(text))
            if message.reasoning and message.role == "assistant":
                entry["reasoning_content"] = escape(message.reasoning)
            if calls := message.tool_calls:
                tool_name_by_call_id |= {call["id"]: call["function"]["name"] for call in calls}
                if calls_written_in:
                    texts = [entry["content"], calls_written_in.write(calls, escape)]
                    entry["content"] = "\n".join(filter(None, texts))
                else:
                    parsed = [_with_parsed_arguments(call) for call in calls]
                    entry["tool_calls"] = template_value(parsed, escape)
            elif message.role == "tool":
                call_id = message.tool_call_id or ""
                name = tool_name_by_call_id.get(call_id, "")
                entry |= {"tool_call_id": escape(call_id), "name": escape(name)}
            if message.content or message.role != "system":
                entries.append(entry)
        return self._place_system_messages(entries)

    def _render_keeping_system(
        self, entries: list[Entry], variables: Json, tools: Sequence[Json]
    ) -> str:
        text = self._render_with_fallback(entries, variables, tools)
        # Mistral's templates write the system text only into a final user entry, so it is lost
        # when the conversation ends with a tool result.
        if entries and entries[0]["role"] == "system" and entries[-1]["role"] == "tool":
            is_lost = not _shows(text, entries[0])
            if is_lost:
                return self._render_with_fallback(leading_system_as_user(entries), variables, tools)
        return text

    def _render_with_fallback(
        self, entries: list[Entry], variables: Json, tools: Sequence[Json] = ()
    ) -> str:
        """Render the entries as they are, or in strict alternation if the template fails."""
        with suppress(Exception):
            text = self._render(entries, variables, tools)
            # Some templates write the system text only into a user entry.
            if len(entries) != 1 or entries[0]["role"] != "system" or _shows(text, entries[0]):
                return text
        return self._render(strictly_alternating(entries), variables, tools)

    def _separators(self) -> list[str]:
        """What the template writes between the texts of an exchange, and after them."""
        roles = ["user", "assistant", "user"]
        if self._supports_later_system:
            roles.insert(2, "system")
        with suppress(Exception):
            text = self._render_with_fallback(
                [new_entry(role, _PROBE_TEXT) for role in roles], _PROBE_VARIABLES
            )
            return text.split(_PROBE_TEXT)[1:]
        return []

    def _place_system_messages(self, entries: list[Entry]) -> list[Entry]:
        """Merge system messages, or make them user messages, where the template lacks support."""
        system, rest = split_leading_system(entries)
        if not self._supports_later_system:
            rest = system_to_user(rest)
        if not self._supports_system:
            return leading_system_as_user(system + rest)
        if not self._supports_several_system:
            system = merge_same_role(system)
        return system + rest

    def _renders_every_message(self, entries: list[Entry]) -> bool:
        try:
            text = self._render(entries, _PROBE_VARIABLES)
        except Exception:
            return False
        return all(entry["content"] in text for entry in entries)

    def _render(
        self,
        entries: list[Entry],
        variables: Json,
        tools: Sequence[Json] = (),
        add_generation_prompt: bool = True,
    ) -> str:
        render = partial(
            self._template.render,
            variables,
            tools=template_value(tools, self._tokenizer.escape) or self._no_tools,
            documents=None,
            add_generation_prompt=add_generation_prompt,
            bos_token=self._tokenizer.text_of(self._tokenizer.bos),
            eos_token=self._tokenizer.text_of(self._tokenizer.eos),
        )
        if self._needs_parts:
            entries = [e | {"content": [{"type": "text", "text": e["content"]}]} for e in entries]
        if self._needs_reasoning_field:
            entries = [{"reasoning_content": ""} | entry for entry in entries]
        if any(entry.get("reasoning_content") for entry in entries):
            with suppress(Exception):  # gpt-oss refuses a call that has both text and a thought.
                return render(messages=[*map(self._with_reasoning_fields, entries)])
            entries = [entry | {"reasoning_content": ""} for entry in entries]
        return render(messages=entries)

    def _with_reasoning_fields(self, entry: Entry) -> Entry:
        """Offer a thought under each name that templates read. The template may ignore it."""
        if not (thought := entry.get("reasoning_content")):
            return entry
        if self._think_syntax and self._think_syntax.is_content_part:
            text = {"type": "text", "text": entry["content"]}
            return entry | {"content": [{"type": "thinking", "thinking": thought}, text]}
        return entry | {"reasoning": thought, "thinking": thought}

    def _find_think_variables(self, think: bool | str | None) -> Json:
        """A template that refuses an effort level gets only the switch."""
        variables = think_variables(think)
        if isinstance(think, str):
            try:
                self._render([new_entry("user", "a")], {**_PROBE_VARIABLES, **variables})
            except Exception:
                return think_variables(True)
        return variables


def _shows(text: str, entry: Entry) -> bool:
    return entry["content"].strip() in text


def _with_parsed_arguments(call: Json) -> Json:
    """A tool call with its arguments as an object, which templates expect, not as JSON text."""
    function = call["function"]
    return {**call, "function": function | {"arguments": parse_json(function["arguments"])}}


def _with_all_tool_fields(tool: Json) -> Json:
    """Some templates fail on a tool that lacks a description or parameters."""
    function = {"description": "", **tool["function"]}
    function["parameters"] = {"type": "object", "properties": {}, **function.get("parameters", {})}
    return {**tool, "function": function}
