"""Repairing the tool calls and results in a history, so that every chat template can render it.

Clients send results late, twice or never, and arguments that are not JSON. Templates expect each
call's arguments as an object, and its result straight after it. A result without a known id
belongs to the first open call of the message before it.
"""

import json
import re
from collections.abc import Sequence

from sessions.hashing import digest
from sessions.prompt.tools.syntax import new_call, parse_json, result_in_plain_words
from sessions.records import Json, Message

MISSING_RESULT = "No result."


class _Entry:
    """A message that is not a result, with the results of its calls by the calls' index."""

    def __init__(self, message: Message) -> None:
        self.message = message
        self.results: dict[int, str] = {}
        calls = message.tool_calls or ()
        # `take` consumes these, so that many results do not each search all the calls.
        self._indexes = iter(range(len(calls)))
        by_id: dict[str | None, list[int]] = {}
        for index, call in enumerate(calls):
            by_id.setdefault(call["id"], []).append(index)
        self._indexes_by_id = {id: iter(indexes) for id, indexes in by_id.items()}

    def take(self, result: Message, *, by_id: bool) -> bool:
        """Give `result` to the first call that lacks one, if there is such a call."""
        indexes = self._indexes_by_id[result.tool_call_id] if by_id else self._indexes
        for index in indexes:
            if index not in self.results:
                self.results[index] = result.content
                return True
        return False


def well_formed(messages: Sequence[Message], *, short_ids: bool, parallel: bool) -> list[Message]:
    """The history with exactly one result after each call, in the order of the calls.

    With `short_ids`, every id has nine letters and digits. Without `parallel`, each call gets a
    message of its own.
    """
    repaired: list[Message] = []
    used_ids: set[str] = set()
    has_query = False
    for entry in _with_results(messages):
        message = entry.message
        has_query = has_query or message.role == "user"
        if not message.tool_calls:
            repaired.append(message)
            continue
        if not has_query:  # Llama 3's template would take the call for the first query.
            repaired.append(Message("user", ""))
            has_query = True
        calls = _repaired_calls(message.tool_calls, used_ids, short_ids)
        results = [
            Message("tool", entry.results.get(index, MISSING_RESULT), tool_call_id=call["id"])
            for index, call in enumerate(calls)
        ]
        if parallel:
            repaired += [message._replace(tool_calls=calls), *results]
            continue
        for call, result in zip(calls, results, strict=True):
            repaired += [message._replace(tool_calls=[call]), result]
            message = Message("assistant", "")
    return repaired


def _with_results(messages: Sequence[Message]) -> list[_Entry]:
    """Match results to calls by id, or else by order. Any other result becomes a user message."""
    entries: list[_Entry] = []
    latest_by_id: dict[str | None, _Entry] = {}
    for message in messages:
        if message.role != "tool":
            if message.role != "assistant":
                message = message._replace(tool_calls=None)
            entries.append(_Entry(message))
            latest_by_id |= {call["id"]: entries[-1] for call in message.tool_calls or ()}
            continue
        if caller := latest_by_id.get(message.tool_call_id):
            is_taken = caller.take(message, by_id=True)
        else:
            is_taken = bool(entries) and entries[-1].take(message, by_id=False)
        if not is_taken:
            entries.append(_Entry(Message("user", result_in_plain_words(message))))
    return entries


def _repaired_calls(calls: Sequence[Json], used_ids: set[str], short_ids: bool) -> list[Json]:
    """The calls with ids that are not yet in `used_ids`, and with objects as arguments."""
    repaired = []
    for call in calls:
        id = call["id"]
        if id in used_ids or (short_ids and not re.fullmatch(r"[A-Za-z0-9]{9}", id)):
            id = digest(id, len(used_ids))[:9]  # The same at every turn, for the KV cache.
        used_ids.add(id)
        function = call["function"]
        repaired.append(new_call(function["name"], _as_object(function["arguments"]), id))
    return repaired


def _as_object(arguments: str) -> str:
    value = parse_json(arguments)
    if isinstance(value, dict):
        return arguments
    if value is None or not arguments.strip():
        return "{}"
    return json.dumps({"arguments": value}, ensure_ascii=False)
