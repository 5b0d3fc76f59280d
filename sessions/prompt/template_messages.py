"""Messages in the form that chat templates take, and reshaping them for strict templates."""

from itertools import groupby, takewhile
from typing import Any

Turn = dict[str, Any]

REPLY_TO_RESULT = "Noted."
"""Stands between a tool result and a user message, where a template demands a reply."""


def new_turn(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def split_leading_system(turns: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    system = list(takewhile(lambda turn: turn["role"] == "system", turns))
    return system, turns[len(system) :]


def system_to_user(turns: list[Turn]) -> list[Turn]:
    return [new_turn("user", t["content"]) if t["role"] == "system" else t for t in turns]


def leading_system_as_user(turns: list[Turn]) -> list[Turn]:
    """Make the leading system messages a user turn, merged with a user turn that follows."""
    system, rest = split_leading_system(turns)
    return merge_same_role(system_to_user(system) + rest[:1]) + rest[1:]


def merge_same_role(turns: list[Turn]) -> list[Turn]:
    """Join consecutive turns that have the same role, except tool calls and their results."""
    merged = []
    for (role, has_calls), group in groupby(turns, key=lambda t: (t["role"], "tool_calls" in t)):
        run = list(group)
        if role == "tool" or has_calls:
            merged += run
        else:
            merged.append(run[-1] | {"content": "\n\n".join(turn["content"] for turn in run)})
    return merged


def strictly_alternating(turns: list[Turn]) -> list[Turn]:
    """Reshape the turns for the strictest templates.

    The result has at most one system message. User and assistant then alternate, starting with the
    user, and the assistant replies to tool results. Every assistant turn has some text or a call.
    There is at least one user turn.
    """
    system, rest = split_leading_system([turn for turn in turns if not _is_empty_reply(turn)])
    rest = system_to_user(rest)
    reshaped: list[Turn] = []
    for turn in merge_same_role(system + rest):
        before = reshaped[-1]["role"] if reshaped else "system"
        if turn["role"] == "user" and before == "tool":
            reshaped.append(new_turn("assistant", REPLY_TO_RESULT))
        elif turn["role"] == "assistant" and before in ("system", "assistant"):
            reshaped.append(new_turn("user", ""))
        reshaped.append(turn)
    if not any(turn["role"] == "user" for turn in reshaped):
        reshaped.append(new_turn("user", ""))
    return reshaped


def _is_empty_reply(turn: Turn) -> bool:
    return turn["role"] == "assistant" and not (turn["content"].strip() or "tool_calls" in turn)
