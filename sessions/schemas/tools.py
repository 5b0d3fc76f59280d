"""Validation of tool definitions, tool calls and `tool_choice`, in OpenAI's formats."""

import json
import re
from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from sessions.errors import InvalidBody, Unsupported
from sessions.params.types import Schema, check_size
from sessions.params.validation import Fields, first_problem, fold_case, limits
from sessions.prompt.tools.syntax import ToolOptions, new_call
from sessions.records import Json

_MAX_TOOLS = 128
_CONSTRAINTS_PER_LIST = 16  # All tools together may be as large as this many constraints.


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[\w.:/-]{1,128}", name):
        raise ValueError("should have 1 to 128 letters, digits, or any of _ - . : /")
    return name


ToolName = Annotated[str, AfterValidator(_check_name)]


class _Function(Fields):
    """A named function, in either of OpenAI's formats.

    Chat Completions nests the fields under `function`. The Responses API puts them beside `type`.
    """

    name: ToolName

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        body = {key.lower(): value for key, value in body.items()}
        if (kind := fold_case(body.pop("type", None) or "function")) != "function":
            problem = f"The tool {_name_of(body) or kind!r:.80} has the type {kind!r:.80}."
            raise Unsupported(f'{problem} Only "function" is supported here.', field="tools")
        inner = body.pop("function", None)
        return body | inner if isinstance(inner, dict) else body


class _Tool(_Function):
    """A function that the model may call. `parameters` is the JSON Schema of its arguments."""

    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False

    def declared(self) -> Json:
        """The definition in the Chat Completions format, which is stored and given to templates."""
        function = {name: value for name, value in vars(self).items() if value}
        return {"type": "function", "function": function}


def _as_json_text(value: object) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value


Arguments = Annotated[str, BeforeValidator(_as_json_text)]


class CallBody(_Function):
    """A tool call in an assistant message."""

    id: str | None = None
    arguments: Arguments = "{}"

    def call(self) -> Json:
        return new_call(self.name, self.arguments, self.id)


def _check_tools(tools: list[_Tool], info: ValidationInfo) -> list[_Tool]:
    for name, count in Counter(tool.name for tool in tools).most_common(1):
        if count > 1:
            raise ValueError(f"should each have a name of their own, but {count} are named {name}")
    limit = _CONSTRAINTS_PER_LIST * limits(info).max_constraint_bytes
    check_size([tool.declared() for tool in tools], limit)
    return tools


def _naming_the_tool(tools: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(tools)
    except ValidationError as error:
        [index, *_] = error.errors()[0]["loc"] or [None]
        if not (isinstance(index, int) and (name := _name_of(tools[index]))):
            raise
        field, problem = first_problem(error)
        raise InvalidBody.about(f"tools{field}", f"{problem}, in the tool {name!r:.80}.") from None


def _name_of(tool: object) -> object:
    match tool:
        case {"name": name} | {"function": {"name": name}} | {"custom": {"name": name}}:
            return name
    return None


Tools = Annotated[
    list[_Tool],
    Field(max_length=_MAX_TOOLS, fail_fast=True),
    AfterValidator(_check_tools),
    WrapValidator(_naming_the_tool),
]


class AllowedTools(Fields):
    """A `tool_choice` that limits the calls to some of the tools.

    Chat Completions nests the fields under `allowed_tools`. The Responses API does not.
    """

    type: Annotated[Literal["allowed_tools"], BeforeValidator(fold_case)]
    mode: Annotated[Literal["auto", "required"], BeforeValidator(fold_case)] = "auto"
    tools: list[_Function] = Field(max_length=_MAX_TOOLS, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, body: Any) -> Any:
        if not (isinstance(body, dict) and isinstance(body.get("allowed_tools"), dict)):
            return body
        outer = dict(body)
        return outer.pop("allowed_tools") | outer


def _parse_tool_choice(value: object) -> object:
    """Return a mode such as "auto", or `[name]` for a specific tool, whose name may be a mode's."""
    if isinstance(value, dict):
        if fold_case(value.get("type")) == "allowed_tools":
            return AllowedTools.model_validate(value)
        return [_Function.model_validate(value).name]
    if fold_case(value) not in ("auto", "none", "required", "any"):
        raise ValueError('should be auto, none, required, or {"function": {"name": ...}}')
    return fold_case(value)


class ToolFields(Fields):
    """The request fields that control tool calling."""

    tools: Tools | None = None
    tool_choice: Annotated[
        Literal["auto", "none", "required", "any"] | list[str] | AllowedTools,
        BeforeValidator(_parse_tool_choice, json_schema_input_type=str | dict[str, Any]),
    ] = "auto"
    parallel_tool_calls: bool = True

    def tool_options(self) -> ToolOptions:
        tools = None if self.tools is None else [tool.declared() for tool in self.tools]
        choice = self.tool_choice
        if isinstance(choice, AllowedTools):
            return ToolOptions(
                tools=tools,
                must_call=choice.mode == "required",
                allowed=frozenset(tool.name for tool in choice.tools),
                several=self.parallel_tool_calls,
            )
        return ToolOptions(
            tools=tools,
            allowed=frozenset() if choice == "none" else None,
            must_call=choice not in ("auto", "none"),
            only=choice[0] if isinstance(choice, list) else None,
            several=self.parallel_tool_calls,
        )
