"""The Responses API's further kinds of tool, each translated to and from a plain function.

A function of a `namespace` gets the namespace's name before its own. A `custom` tool takes free
text, which becomes a function's one argument. Hosted tools, such as `web_search`, are left out.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from sessions.errors import Unsupported
from sessions.params.validation import fold_case
from sessions.records import Json

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Origin(NamedTuple):
    """What a function was in the request."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    def call_fields(self, arguments: str) -> Json:
        namespace = {"namespace": self.namespace} if self.namespace else {}
        if self.is_custom:
            text = json.loads(arguments)["input"]
            return {"type": "custom_tool_call", "name": self.name, **namespace, "input": text}
        return {"type": "function_call", "name": self.name, **namespace, "arguments": arguments}


def flat_name(name: object, namespace: object) -> object:
    return f"{str(namespace).removesuffix('__')}__{name}" if namespace and name else name


def as_functions(tools: list[Any], namespace: Any = None) -> Iterator[tuple[Any, Origin | None]]:
    """What is malformed is passed on, for the validation of functions to name."""
    for tool in tools:
        kind = _kind(tool)
        if kind == "namespace" and not namespace and isinstance(tool.get("tools"), list):
            yield from as_functions(tool["tools"], tool.get("name"))
        elif kind == "custom" or (kind == "function" and namespace and isinstance(tool, dict)):
            function = tool | {"type": "function", "name": flat_name(tool.get("name"), namespace)}
            if kind == "custom":
                function |= {"parameters": _FREE_TEXT, "description": _with_format(tool)}
            yield function, Origin(tool.get("name"), namespace, kind == "custom")
        elif kind in ("function", "namespace"):
            yield tool, None


def choice_of_functions(choice: Any) -> Any:
    kind = _kind(choice)
    if kind == "allowed_tools" and isinstance(choice.get("tools"), list):
        return choice | {"tools": [function for function, _ in as_functions(choice["tools"])]}
    if kind == "custom" or (isinstance(choice, dict) and choice.get("namespace")):
        return {"name": flat_name(choice.get("name"), choice.get("namespace"))}
    if kind not in ("function", "allowed_tools"):
        problem = f"tool_choice demands the tool {kind!r:.80}, which only OpenAI can run."
        raise Unsupported(problem, field="tool_choice")
    return choice


def _kind(tool: object) -> object:
    return fold_case(tool.get("type") or "function") if isinstance(tool, dict) else "function"


def _with_format(tool: Json) -> str:
    """A grammar is shown to the model, but not enforced."""
    description = str(tool.get("description") or "")
    match tool.get("format"):
        case {"definition": str(definition), "syntax": str(syntax)}:
            return f"{description}\nThe input follows this {syntax} grammar:\n{definition}".lstrip()
    return description
