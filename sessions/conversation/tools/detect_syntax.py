"""Finding out how a chat template writes tool calls, by having it write some."""

import json
import os
import re
from collections.abc import Callable, Sequence

from sessions.conversation.records import Json, Message
from sessions.conversation.tools.syntax import CallSyntax, new_call

Render = Callable[[Sequence[Message], Sequence[Json], bool], str]
"""Takes messages, tools, and whether a reply is to follow."""

_ARGUMENTS = json.dumps({"probe_key": "probe value"})
_ARGUMENTS_WRITTEN = re.compile(r'\{\s*"probe_key":\s*"probe value"\s*\}')
_THINKING = re.compile(r"^\s*(<think>)?\s*(</think>)?\s*")
_QUERY = Message("user", "The query")
_NAMES = ("probe_one", "probe_two")
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key"}},
    "required": ["probe_key"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "A tool", "parameters": _PARAMETERS},
    }
    for name in _NAMES
]


def find_syntax(render: Render, ends: Sequence[str]) -> CallSyntax | None:
    """None unless the template shows tools and results, and a call as a name and then JSON.

    `ends` are the texts of the tokens that end a reply.
    """
    calls = [new_call(name, _ARGUMENTS, f"probeid0{n}") for n, name in enumerate(_NAMES)]
    one, two = (Message("assistant", "", tool_calls=calls[:n]) for n in (1, 2))
    result = Message("tool", "The result", tool_call_id=calls[0]["id"])

    def reply(message: Message) -> list[str]:
        """What the model would say, cut at the names and the arguments."""
        whole = render([_QUERY, message], _TOOLS, False)
        shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
        if not _THINKING.fullmatch(prompt[len(shared) :]):
            raise ValueError("the reply does not follow the prompt")
        text = whole[len(re.sub(r"<[^>]*$", "", shared)) :]
        text = _THINKING.sub("", text) if "think>" in text else text
        text = min((text.partition(end)[0] for end in ends), key=len, default=text)
        return re.split("|".join([*_NAMES, _ARGUMENTS_WRITTEN.pattern]), text)

    try:
        prompt = render([_QUERY], _TOOLS, True)
        opening, middle, closing = reply(one)
        shows_result = result.content in render([_QUERY, one, result], _TOOLS, True)
    except Exception:
        return None
    is_json = not re.search("probe_key|probe value", opening + middle + closing)
    if not (
        is_json and opening.strip() and middle.strip() and shows_result and "probe_key" in prompt
    ):
        return None
    try:
        _, _, between, _, _ = reply(two)
    except Exception:
        return CallSyntax(opening, middle, None, closing)
    return CallSyntax(opening, middle, between, closing)
