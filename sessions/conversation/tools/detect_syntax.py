"""Detects a chat template's tool call syntax by rendering sample calls and taking them apart."""

import json
import os
import re
from collections.abc import Callable, Sequence

from sessions.conversation.records import Json, Message
from sessions.conversation.tools.syntax import CallSyntax, new_call

Render = Callable[[Sequence[Message], Sequence[Json], bool], str]
"""Renders the template, given messages, tools and `add_generation_prompt`."""

_PROBE_ARGUMENTS = json.dumps({"probe_key": "probe value"})
_RENDERED_ARGUMENTS = re.compile(r'\{\s*"probe_key":\s*"probe value"\s*\}')
_EMPTY_THINK_BLOCK = re.compile(r"^\s*(<think>)?\s*(</think>)?\s*")
_PROBE_QUERY = Message("user", "The query")
_PROBE_NAMES = ("probe_one", "probe_two")
_PROBE_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key"}},
    "required": ["probe_key"],
}
_PROBE_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "A tool", "parameters": _PROBE_PARAMETERS},
    }
    for name in _PROBE_NAMES
]


def detect_syntax(render: Render, end_texts: Sequence[str]) -> CallSyntax | None:
    """The markup around a tool call's name and arguments, or None if the template is unsuitable.

    A suitable template renders tool definitions and tool results, and writes a call as its name
    followed by JSON arguments. `end_texts` are the texts of the end-of-turn tokens.
    """
    calls = [
        new_call(name, _PROBE_ARGUMENTS, f"probeid0{index}")
        for index, name in enumerate(_PROBE_NAMES)
    ]
    one_call = Message("assistant", "", tool_calls=calls[:1])
    two_calls = Message("assistant", "", tool_calls=calls)
    result = Message("tool", "The result", tool_call_id=calls[0]["id"])

    try:
        prompt = render([_PROBE_QUERY], _PROBE_TOOLS, True)
        opening, middle, closing = _markup_of(one_call, render, prompt, end_texts)
        with_result = render([_PROBE_QUERY, one_call, result], _PROBE_TOOLS, True)
    except Exception:
        return None
    renders_tools = "probe_key" in prompt
    renders_results = result.content in with_result
    arguments_are_json = not re.search("probe_key|probe value", opening + middle + closing)
    name_is_delimited = opening.strip() and middle.strip()
    if not (renders_tools and renders_results and arguments_are_json and name_is_delimited):
        return None

    try:
        _, _, between, _, _ = _markup_of(two_calls, render, prompt, end_texts)
    except Exception:  # The template does not support parallel calls.
        return CallSyntax(opening, middle, None, closing)
    return CallSyntax(opening, middle, between, closing)


def _markup_of(reply: Message, render: Render, prompt: str, end_texts: Sequence[str]) -> list[str]:
    """The text that the model would generate for `reply`, split at tool names and arguments."""
    rendered = render([_PROBE_QUERY, reply], _PROBE_TOOLS, False)
    shared = os.path.commonprefix([prompt, rendered])  # noqa: RUF071
    if not _EMPTY_THINK_BLOCK.fullmatch(prompt[len(shared) :]):
        raise ValueError("the reply does not follow the prompt")
    shared = re.sub(r"<[^>]*$", "", shared)  # Two different tags can start alike.
    text = rendered[len(shared) :]
    if "think>" in text:
        text = _EMPTY_THINK_BLOCK.sub("", text)
    text = min((text.partition(end)[0] for end in end_texts), key=len, default=text)
    return re.split("|".join([*_PROBE_NAMES, _RENDERED_ARGUMENTS.pattern]), text)
