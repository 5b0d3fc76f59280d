"""Tool calling: which tools a reply may call, and how a prompt writes calls and results."""

import json
import os
import random
import re
import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from sessions.conversation.records import Json, Message
from sessions.engine.constraints.grammar import constraint_grammar
from sessions.errors import InvalidRequest
from sessions.sampling_params import DEFAULT_PARAMS
from sessions.tokenizer import ESCAPE_MARK

_INSTRUCTION = (
    "You can call these tools:\n{tools}\n\nTo call one, answer in this form:\n{example}\n"
    "Its result then comes in <tool_response>."
)


@dataclass(frozen=True, kw_only=True)
class ToolOptions:
    """Which tools a reply may call."""

    tools: Sequence[Json] | None = None
    """None stands for the conversation's tools."""
    must_call: bool = False
    only: str | None = None
    """The name of the one tool that may be called."""
    several: bool = True
    """A reply may hold more than one call."""

    def with_declared(self, declared: Sequence[Json]) -> Self:
        """Use the conversation's tools, `declared`, unless the request brought its own."""
        options = replace(self, tools=declared) if self.tools is None else self
        if options.must_call and not options.schemas():
            problem = "asks for a tool that is not declared. Add it to tools."
            raise InvalidRequest.about("tool_choice", problem)
        return options

    def compile(self) -> None:
        """Compile and cache the grammar of each tool's arguments, or raise `InvalidRequest`."""
        for name, schema in self.schemas().items():
            try:
                constraint_grammar(DEFAULT_PARAMS.replace(json_schema=schema))
            except InvalidRequest as error:
                message = f"The parameters of {name} {error.problem}"
                raise InvalidRequest(message, field="tools") from None

    def schemas(self) -> dict[str, Json]:
        """The JSON Schema of the arguments of each tool that may be called."""
        functions = (tool["function"] for tool in self.tools or ())
        return {f["name"]: _schema(f) for f in functions if self.only in (None, f["name"])}


def _schema(function: Json) -> Json:
    schema = {"type": "object", **function.get("parameters", {"properties": {}})}
    if "properties" in schema:  # Otherwise a small model invents properties without end.
        schema.setdefault("additionalProperties", False)
    return schema if function.get("strict") else leniently(schema)


def leniently(schema: Json) -> Json:
    """Mark a schema so that keywords which cannot be enforced are skipped, not refused."""
    return {"x-guidance": {"lenient": True}, **schema}


def new_call(name: str, arguments: str, id: str | None = None) -> Json:
    # Mistral's templates take no other kind of id.
    id = id or "".join(random.choices(string.ascii_letters + string.digits, k=9))
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass(frozen=True)
class CallSyntax:
    """How a model writes a tool call: `opening` NAME `middle` ARGUMENTS `closing`.

    `between` stands between one call's arguments and the next name. It is None if the template
    allows only one call in a message.
    """

    opening: str = '<tool_call>\n{"name": "'
    middle: str = '", "arguments": '
    between: str | None = '}\n</tool_call>\n<tool_call>\n{"name": "'
    closing: str = "}\n</tool_call>"

    def write(self, calls: Sequence[Json]) -> str:
        written = (c["function"]["name"] + self.middle + c["function"]["arguments"] for c in calls)
        between = self.between or f"{self.closing}\n{self.opening}"
        return self.opening + between.join(written) + self.closing

    @property
    def after_call(self) -> tuple[str, str]:
        """The markup that follows every call, and the further markup that starts another call."""
        between = self.between or ""
        shared = os.path.commonprefix([between, self.closing])  # noqa: RUF071
        shared = re.sub(r"<[^>]*$|\[\w*$", "", shared)  # Do not end in the middle of a tag.
        return shared, between[len(shared) :]

    def escaped(self, escape: Callable[[str], str]) -> "CallSyntax":
        return CallSyntax(*map(escape, vars(self).values()))


def trigger_strings(opening: str, names: Iterable[str] = ("",)) -> dict[str, str]:
    """The texts that start a call, each mapped to the part of a tool's name that it includes.

    A tag alone is a trigger. Other markup, such as `{"name": "`, also occurs in ordinary answers,
    so it is a trigger only when a tool's name follows.
    """
    shown = opening.replace(ESCAPE_MARK, "")
    if tag := re.match(r"<[^>]+>|\[\w+\]", shown.strip()):
        return {tag[0]: ""}
    return {(shown + name).strip(): name for name in names}


def has_tools(messages: Sequence[Message]) -> bool:
    return any(message.tool_calls or message.role == "tool" for message in messages)


def in_plain_words(
    messages: Sequence[Message], tools: Sequence[Json], syntax: CallSyntax
) -> Sequence[Message]:
    """The same conversation, for a format that knows only system, user and assistant text."""
    if not (tools or has_tools(messages)):
        return messages
    plain: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message.tool_calls:
            text = "\n".join(filter(None, [message.content, syntax.write(message.tool_calls)]))
            message = Message(message.role, text)
        elif message.role == "tool":
            earlier = f"{plain.pop().content}\n" if before and before.role == "tool" else ""
            message = Message(
                "user", f"{earlier}<tool_response>\n{message.content}\n</tool_response>"
            )
        plain.append(message)
    if not tools:
        return plain
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = syntax.write([new_call("NAME", '{"PARAMETER": VALUE}')])
    instruction = _INSTRUCTION.format(tools=listed, example=example) + "\n"
    persona = plain.pop(0).content if plain and plain[0].role == "system" else ""
    return [Message("system", f"{persona}\n\n{instruction}" if persona else instruction), *plain]


def escaped(value: Any, escape: Callable[[str], str]) -> Any:
    """A copy of a JSON value in which no string can be tokenized as a special token."""
    if isinstance(value, dict):
        return {escape(key): escaped(each, escape) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(each, escape) for each in value]
    return escape(value) if isinstance(value, str) else value
