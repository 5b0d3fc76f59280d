"""Sample tools and messages, which are rendered to find out what a chat template does."""

import json
from collections.abc import Callable, Sequence

from sessions.prompt.tools.syntax import new_call
from sessions.records import Json, Message

Render = Callable[[Sequence[Message], Sequence[Json], bool], str]
"""Renders the template, given messages, tools and `add_generation_prompt`."""

NAMES = ("probe_one", "probe_two")
IDS = ("probeidaa", "probeidbb")
KEYS = ("probe_key", "probe_lock")  # In alphabetical order, as some templates sort them.
VALUE = "probe value"
QUERY = Message("user", "The query")
RESULT = "The result"

_PARAMETERS = {
    "type": "object",
    "properties": {KEYS[0]: {"type": "string", "description": "A key"}},
    "required": [KEYS[0]],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "A tool", "parameters": _PARAMETERS},
    }
    for name in NAMES
]


def call(index: int, arguments: Json | None = None, id: str | None = None) -> Json:
    text = json.dumps({KEYS[0]: VALUE} if arguments is None else arguments)
    return new_call(NAMES[index], text, id or IDS[index])


def reply(*calls: Json, text: str = "") -> Message:
    return Message("assistant", text, tool_calls=calls)


def exchange(*calls: Json, text: str = "") -> list[Message]:
    """A reply with `calls`, and their results."""
    results = [Message("tool", RESULT, tool_call_id=each["id"]) for each in calls]
    return [reply(*calls, text=text), *results]
