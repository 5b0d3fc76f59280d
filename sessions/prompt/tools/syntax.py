"""Tool calling: which tools a reply may call, and how a prompt writes calls and results."""

import json
import os
import random
import re
import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Self

from sessions.engine.constraints.grammar import MAX_COMPILE_SECONDS, compiled
from sessions.errors import InvalidRequest
from sessions.params.validation import whole_characters
from sessions.prompt.tools.literals import PLAIN_QUOTES
from sessions.prompt.tools.parameters import ParameterSyntax
from sessions.records import Json, Message
from sessions.tokenizer import ESCAPE_MARK

# Placeholders in a `CallSyntax`. They are lone surrogates, which cannot occur in valid text.
NAME, ID, NEXT_ID, INDEX, NEXT_INDEX = map(chr, range(0xD801, 0xD806))

MAX_CALLS = 16
"""The most calls in one reply."""

_RESULT_OPENING, _RESULT_CLOSING = "<tool_response>", "</tool_response>"

_OTHER_PROPERTIES = {
    *("additionalProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf"),
    *("if", "dependentSchemas", "dependencies"),
}
"""Schema keywords that can allow or require properties which `properties` does not list."""


@dataclass(frozen=True, kw_only=True)
class ToolOptions:
    """Which tools a reply may call."""

    tools: Sequence[Json] | None = None
    """None stands for the conversation's tools."""
    must_call: bool = False
    only: str | None = None
    """The name of the one tool that may be called."""
    allowed: frozenset[str] | None = None
    """The names of the tools that may be called. The others stay in the prompt, and so cached."""
    several: bool = True
    """A reply may hold more than one call."""

    @property
    def forbids_calls(self) -> bool:
        return self.allowed == frozenset()

    def with_declared(self, declared: Sequence[Json]) -> Self:
        """Use the conversation's tools, `declared`, unless the request brought its own."""
        options = replace(self, tools=declared) if self.tools is None else self
        unknown = {*(options.allowed or ()), options.only} - {*options.names(), None}
        if unknown or (options.must_call and not options.schemas()):
            named = f" ({min(map(str, unknown))})" if unknown else ""
            problem = f"asks for a tool that is not declared{named}. Add it to tools."
            raise InvalidRequest.about("tool_choice", problem)
        return options

    def compile(self) -> None:
        """Compile and cache the grammar of each tool's arguments, or raise `InvalidRequest`."""
        seconds = 0.0
        for name, schema in self.schemas().items():
            try:
                seconds += compiled("json_schema", schema).seconds
            except InvalidRequest as error:
                message = f"The parameters of {name} {error.problem}"
                raise InvalidRequest(message, field="tools") from None
            if seconds > MAX_COMPILE_SECONDS:
                problem = f"take over {MAX_COMPILE_SECONDS} s to compile. Simplify their schemas."
                raise InvalidRequest.about("tools", problem)

    def names(self) -> list[str]:
        """The names of the tools that the prompt shows."""
        return [tool["function"]["name"] for tool in self.tools or ()]

    def schemas(self) -> dict[str, Json]:
        """The JSON Schema of the arguments of each tool that may be called."""
        functions = (tool["function"] for tool in self.tools or ())
        return {f["name"]: _schema(f) for f in functions if self._may_call(f["name"])}

    def _may_call(self, name: str) -> bool:
        return self.only in (None, name) and (self.allowed is None or name in self.allowed)


def _schema(function: Json) -> Json:
    schema = {**function.get("parameters", {"properties": {}}), "type": "object"}
    properties, required = schema.get("properties"), schema.get("required")
    if isinstance(properties, dict) and _OTHER_PROPERTIES.isdisjoint(schema):
        schema["additionalProperties"] = False  # Or a small model invents properties without end.
        if isinstance(required, list):  # A required property may be undeclared.
            undeclared = [key for key in map(str, required) if key not in properties]
            schema["properties"] = properties | dict.fromkeys(undeclared, True)
    return schema if function.get("strict") else leniently(schema)


def leniently(schema: Json) -> Json:
    """Mark a schema so that keywords which cannot be enforced are skipped, not refused."""
    return {"x-guidance": {"lenient": True}, **schema}


def new_call_id() -> str:
    """Nine letters and digits, as Mistral's templates take no other kind of id."""
    return "".join(random.choices(string.ascii_letters + string.digits, k=9))


def new_call(name: str, arguments: str, id: str | None = None) -> Json:
    id = id or new_call_id()
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass(frozen=True)
class CallSyntax:
    """How a model writes a tool call: `opening` NAME `middle` ARGUMENTS `closing`.

    `between` stands between one call's arguments and the next name. It is None if the template
    allows only one call in a message. The markup may hold placeholders, which `fill` replaces.
    """

    opening: str = '<tool_call>\n{"name": "'
    middle: str = '", "arguments": '
    between: str | None = '}\n</tool_call>\n<tool_call>\n{"name": "'
    closing: str = "}\n</tool_call>"
    parameters: ParameterSyntax | None = None
    """None if the arguments are a JSON object."""
    trigger: str | None = None
    """The text that starts a call, where the first tag of `opening` also starts other things."""
    variants: tuple["CallSyntax", ...] = ()
    """Other ways in which the model may write a call."""
    is_plain_text: bool = False
    """The model knows this syntax only from the prompt, and writes it as part of its answer."""
    around_result: tuple[str, str] = ("", "")
    """Markup for a tool's result, where the template has none."""

    @property
    def name(self) -> str:
        if not self.parameters:
            return "JSON"
        if quote := self.parameters.quote:
            return "Python" if quote in PLAIN_QUOTES else "key:value"
        return "tagged parameters"

    def write(self, calls: Sequence[Json], escape: Callable[[str], str] = str) -> str:
        """`escape` is applied to the calls' own text, and not to the markup."""
        between = self.between or f"{self.closing}\n{self.opening}"
        ids = [escape(call["id"]) for call in calls]
        text = fill(self.opening, ids, 0)
        for index, call in enumerate(calls):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if self.parameters:
                arguments = self.parameters.write(escaped(parse_json(arguments), escape))
            else:
                arguments = escape(arguments)
            after = between if index + 1 < len(calls) else self.closing
            text += name + fill(self.middle, ids, index, name) + arguments
            text += fill(after, ids, index, name)
        return text

    @property
    def after_call(self) -> tuple[str, str]:
        """The markup that follows every call, and the further markup that starts another call."""
        between = self.between or ""
        shared = shared_markup(between, self.closing)
        return shared, between[len(shared) :]

    @property
    def after_parameters(self) -> str:
        """The markup that ends a call's parameters, up to the end of its first tag."""
        markup = self.after_call[0] or self.closing
        through_tag = re.match(r"[^<]*<[^>]+>", markup)
        return (through_tag[0] if through_tag else markup).strip()

    def triggers(self, names: Iterable[str]) -> dict[str, str]:
        """See `trigger_strings`."""
        return {self.trigger: ""} if self.trigger else trigger_strings(self.opening, names)

    def markup(self, names: Sequence[str]) -> list[str]:
        """The texts by which a reply turns into a call, or into a result that it makes up."""
        found = [trigger for each in (self, *self.variants) for trigger in each.triggers(names)]
        if self.is_plain_text:  # A model that was not trained on these tags copies any of them.
            found += [_RESULT_OPENING, _RESULT_CLOSING, "</tool_call>"]
        return [*found, *filter(None, map(str.strip, self.around_result))]

    def escaped(self, escape: Callable[[str], str]) -> "CallSyntax":
        """The same syntax as plain text, for a model that has no tokens for its markup."""
        between = self.between and escape(self.between)
        opening, middle, closing = map(escape, (self.opening, self.middle, self.closing))
        return CallSyntax(opening, middle, between, closing, is_plain_text=True)


def fill(markup: str, ids: Sequence[str], index: int, name: str = "") -> str:
    """Replace the placeholders in the markup of the call at `index`. `ids` are all calls' ids."""
    values = {NAME: name, ID: ids[index], INDEX: str(index), NEXT_INDEX: str(index + 1)}
    values[NEXT_ID] = ids[index + 1] if index + 1 < len(ids) else ""
    return markup.translate(str.maketrans(values))


def shared_markup(one: str, other: str) -> str:
    """The common prefix of two texts, which does not end in the middle of a tag."""
    shared = os.path.commonprefix([one, other])  # noqa: RUF071
    return re.sub(r"<[^>]*$|\[\w*$", "", shared)


def trigger_strings(opening: str, names: Iterable[str] = ("",)) -> dict[str, str]:
    """The texts that start a call, each mapped to the part of a tool's name that it includes.

    A tag alone is a trigger. Other markup, such as `{"name": "`, also occurs in ordinary answers,
    so it is a trigger only when a tool's name follows.
    """
    shown = opening.replace(ESCAPE_MARK, "")
    if tag := re.match(r"<[^>]+>|\[\w+\]", shown.strip()):
        return {tag[0]: ""}
    return {(shown + name).strip(): name for name in names}


def parse_json(text: str) -> Any:
    """The value of JSON text, or the text itself if it is not JSON."""
    try:
        return json.loads(whole_characters(text))
    except (ValueError, RecursionError):
        return text


def has_tools(messages: Sequence[Message]) -> bool:
    return any(message.tool_calls or message.role == "tool" for message in messages)


def in_plain_words(
    messages: Sequence[Message], tools: Sequence[Json], syntax: CallSyntax
) -> Sequence[Message]:
    """The same conversation, for a format that knows only system, user and assistant text."""
    if not (tools or has_tools(messages)):
        return messages
    plain: list[Message] = []
    for is_result, run in groupby(messages, lambda m: m.role == "tool" and not m.tool_calls):
        if is_result:
            plain.append(Message("user", "\n".join(map(result_in_plain_words, run))))
        else:
            plain += (_with_calls_as_text(message, syntax) for message in run)
    if not tools:
        return plain
    instruction = describe_tools(tools, syntax)
    persona = plain.pop(0).content if plain and plain[0].role == "system" else ""
    return [Message("system", f"{persona}\n\n{instruction}" if persona else instruction), *plain]


def _with_calls_as_text(message: Message, syntax: CallSyntax) -> Message:
    if not message.tool_calls:
        return message
    texts = [message.content, syntax.write(message.tool_calls)]
    return Message(message.role, "\n".join(filter(None, texts)))


def result_in_plain_words(result: Message) -> str:
    return f"{_RESULT_OPENING}\n{result.content}\n{_RESULT_CLOSING}"


def describe_tools(tools: Sequence[Json], syntax: CallSyntax, *, tags_results: bool = True) -> str:
    """System text that lists the tools and shows a call, for a template that does not."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    arguments = '{"PARAMETER": "VALUE"}' if syntax.parameters else '{"PARAMETER": VALUE}'
    example = syntax.write([new_call("NAME", arguments, "a1b2c3d4e")])
    text = f"You can call these tools:\n{listed}\n\nTo call one, answer in this form:\n{example}\n"
    return text + f"Its result then comes in {_RESULT_OPENING}.\n" if tags_results else text


def escaped(value: Any, escape: Callable[[str], str]) -> Any:
    """A copy of a JSON value in which no string can be tokenized as a special token."""
    if isinstance(value, dict):
        return {escape(key): escaped(each, escape) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(each, escape) for each in value]
    return escape(value) if isinstance(value, str) else value
