"""Tools: what a reply may call, and how calls and results are written into a prompt."""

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
from sessions.engine.generation import SamplingParams
from sessions.errors import InvalidRequest
from sessions.tokenizer import ESCAPE_MARK

_INSTRUCTION = (
    "You can call these tools:\n{tools}\n\nTo call one, answer in this form:\n{example}\n"
    "Its result then comes in <tool_response>."
)


@dataclass(frozen=True, kw_only=True)
class ToolOptions:
    """What a reply may hold beside its text."""

    tools: Sequence[Json] | None = None
    """None stands for the conversation's."""
    must_call: bool = False
    only: str | None = None
    several: bool = True
    reasoning: bool = False
    """A think block comes apart from the text."""

    def checked(self, declared: Sequence[Json] = ()) -> Self:
        tool_options = replace(self, tools=declared) if self.tools is None else self
        if tool_options.must_call and not tool_options.schemas():
            problem = "tool_choice asks for a tool that is not declared. Add it to tools."
            raise InvalidRequest(problem, field="tool_choice")
        for name, schema in tool_options.schemas().items():
            try:
                constraint_grammar(SamplingParams(json_schema=schema))
            except InvalidRequest as error:
                problem = str(error).replace("json_schema", f"The parameters of {name}", 1)
                raise InvalidRequest(problem, field="tools") from None
        return tool_options

    def schemas(self) -> dict[str, Json]:
        """For each tool that may be called, what its arguments are held to."""
        functions = (tool["function"] for tool in self.tools or ())
        return {f["name"]: _schema(f) for f in functions if self.only in (None, f["name"])}


def _schema(function: Json) -> Json:
    schema = {"type": "object", **function.get("parameters", {"properties": {}})}
    if "properties" in schema:  # Or a small model invents further ones without end.
        schema.setdefault("additionalProperties", False)
    return schema if function.get("strict") else leniently(schema)


def leniently(schema: Json) -> Json:
    """Keywords that cannot be enforced are then skipped, and not refused."""
    return {"x-guidance": {"lenient": True}, **schema}


def new_call(name: str, arguments: str, id: str | None = None) -> Json:
    # Mistral's templates take no other kind of id.
    id = id or "".join(random.choices(string.ascii_letters + string.digits, k=9))
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass(frozen=True)
class CallSyntax:
    """A call is `opening` NAME `middle` ARGUMENTS `closing`. `between` joins two, if it can."""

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
        """What follows every call, and what then shows that another comes."""
        between = self.between or ""
        shared = os.path.commonprefix([between, self.closing])  # noqa: RUF071
        shared = re.sub(r"<[^>]*$|\[\w*$", "", shared)  # Not half a tag.
        return shared, between[len(shared) :]

    def escaped(self, escape: Callable[[str], str]) -> "CallSyntax":
        return CallSyntax(*map(escape, vars(self).values()))


def trigger_strings(opening: str, names: Iterable[str] = ("",)) -> dict[str, str]:
    """What shows that a call is meant, each with the start of a name that it holds.

    A tag is enough, and the rest is written for the model. Anything else, such as `{"name": "`,
    also occurs in answers, so there a tool's name has to follow.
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
    """JSON in which no text can become markup."""
    if isinstance(value, dict):
        return {escape(key): escaped(each, escape) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(each, escape) for each in value]
    return escape(value) if isinstance(value, str) else value
