"""Messages in the form that chat templates take, and reshaping them for strict templates."""

from itertools import groupby, takewhile
from typing import Any

Entry = dict[str, Any]
"""An element of a template's variable `messages`."""

REPLY_TO_RESULT = "Noted."
"""Stands between a tool result and a user message, where a template demands a reply."""


def new_entry(role: str, content: str) -> Entry:
    return {"role": role, "content": content}


def split_leading_system(entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    system = list(takewhile(lambda entry: entry["role"] == "system", entries))
    return system, entries[len(system) :]


def system_to_user(entries: list[Entry]) -> list[Entry]:
    return [new_entry("user", t["content"]) if t["role"] == "system" else t for t in entries]


def leading_system_as_user(entries: list[Entry]) -> list[Entry]:
    """Make the leading system messages a user entry, merged with a user entry that follows."""
    system, rest = split_leading_system(entries)
    return merge_same_role(system_to_user(system) + rest[:1]) + rest[1:]


def merge_same_role(entries: list[Entry]) -> list[Entry]:
    """Join consecutive entries that have the same role, except tool calls and their results."""
    merged = []
    for (role, has_calls), group in groupby(entries, key=lambda t: (t["role"], "tool_calls" in t)):
        run = list(group)
        if role == "tool" or has_calls:
            merged += run
        else:
            merged.append(run[-1] | {"content": "\n\n".join(entry["content"] for entry in run)})
    return merged


def strictly_alternating(entries: list[Entry]) -> list[Entry]:
    """Reshape the entries for the strictest templates.

    The result has at most one system message. User and assistant then alternate, starting with the
    user, and the assistant replies to tool results. Every assistant entry has some text or a call.
    There is at least one user entry.
    """
    system, rest = split_leading_system([entry for entry in entries if not _is_empty_reply(entry)])
    rest = system_to_user(rest)
    reshaped: list[Entry] = []
    for entry in merge_same_role(system + rest):
        before = reshaped[-1]["role"] if reshaped else "system"
        if entry["role"] == "user" and before == "tool":
            reshaped.append(new_entry("assistant", REPLY_TO_RESULT))
        elif entry["role"] == "assistant" and before in ("system", "assistant"):
            reshaped.append(new_entry("user", ""))
        reshaped.append(entry)
    if not any(entry["role"] == "user" for entry in reshaped):
        reshaped.append(new_entry("user", ""))
    return reshaped


def _is_empty_reply(entry: Entry) -> bool:
    return entry["role"] == "assistant" and not (entry["content"].strip() or "tool_calls" in entry)
