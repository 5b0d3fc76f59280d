"""Tools, their calls and the choice among them as they arrive, in OpenAI's shapes."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sessions.conversation.records import Json
from sessions.conversation.tools.syntax import ToolOptions, new_call
from sessions.errors import Unsupported
from sessions.sampling_params import Schema
from sessions.validation import Fields, fold_case

_MOST_TOOLS = 128


def _name(name: str) -> str:
    if not re.fullmatch(r"[\w.:/-]{1,128}", name):
        raise ValueError("should have 1 to 128 letters, digits, or any of _ - . : /")
    return name


ToolName = Annotated[str, AfterValidator(_name)]


class _Function(Fields):
    """Chat completions have its fields under `function`, and responses have them beside `type`."""

    name: ToolName

    @model_validator(mode="before")
    @classmethod
    def _flat(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        body = {key.lower(): value for key, value in body.items()}
        if fold_case(body.pop("type", None) or "function") != "function":
            raise Unsupported('Only tools of the type "function" are supported.', field="tools")
        inner = body.pop("function", None)
        return body | inner if isinstance(inner, dict) else body


class _Tool(_Function):
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False

    def declared(self) -> Json:
        function = {name: value for name, value in vars(self).items() if value}
        return {"type": "function", "function": function}


def _as_text(value: object) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value


Arguments = Annotated[str, BeforeValidator(_as_text)]


class CallBody(_Function):
    id: str | None = None
    arguments: Arguments = "{}"

    def call(self) -> Json:
        return new_call(self.name, self.arguments, self.id)


def _distinct(tools: list[_Tool]) -> list[_Tool]:
    if len({tool.name for tool in tools}) < len(tools):
        raise ValueError("should each have a name of their own")
    return tools


Tools = Annotated[
    list[_Tool], Field(max_length=_MOST_TOOLS, fail_fast=True), AfterValidator(_distinct)
]


def _choice(value: object) -> object:
    """A mode, or in a list of one the name of the tool to call."""
    if isinstance(value, dict):
        return [_Function.model_validate(value).name]
    if fold_case(value) not in ("auto", "none", "required", "any"):
        raise ValueError('should be auto, none, required, or {"function": {"name": ...}}')
    return fold_case(value)


class ToolFields(Fields):
    tools: Tools | None = None
    tool_choice: Annotated[
        Literal["auto", "none", "required", "any"] | list[str],
        BeforeValidator(_choice, json_schema_input_type=str | dict[str, Any]),
    ] = "auto"
    parallel_tool_calls: bool = True

    def tool_options(self, *, reasoning: bool) -> ToolOptions:
        tools = None if self.tools is None else [tool.declared() for tool in self.tools]
        choice = self.tool_choice
        return ToolOptions(
            tools=[] if choice == "none" else tools,
            must_call=choice not in ("auto", "none"),
            only=choice[0] if isinstance(choice, list) else None,
            several=self.parallel_tool_calls,
            reasoning=reasoning,
        )
