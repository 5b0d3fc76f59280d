"""Messages seen as the items of OpenAI's Responses API.

A reply is one message but several items: its thought, its text and each of its tool calls. Items
are not stored. Their ids are derived from the message, so that an id leads back to it by an index.
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

from sessions.hashing import digest
from sessions.records import Json, Message

ItemType = Literal["reasoning", "message", "function_call", "function_call_output"]

_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "function_call_output": "fco",
}
_RESPONSE_ID = re.compile(r"resp_([0-9a-f]{32})")
_ITEM_ID = re.compile(r"[a-z]+_(?:([0-9a-f]{32})|([0-9]{1,18}))(?:_[0-9a-f]+)?")


class Item(NamedTuple):
    """One part of a stored message."""

    id: str
    type: ItemType
    part: Message
    """A message that holds this part alone."""


def item_id(type: ItemType, stem: str) -> str:
    """`stem` is a response's id without its prefix, or else a message's id.

    A response streams its items before its message has an id.
    """
    return f"{_PREFIXES[type]}_{stem}"


def call_item_id(stem: str, call_id: str, repeat: int = 0) -> str:
    """Not by the call's index, which changes when an earlier call is deleted."""
    return f"{item_id('function_call', stem)}_{digest(call_id, repeat)[:12]}"


def message_key(id: str) -> str | int | None:
    """The id of the response or of the message that has this item. None for a foreign id."""
    if not (found := _ITEM_ID.fullmatch(id)):
        return None
    return f"resp_{found[1]}" if found[1] else int(found[2])


def items_of(message: Message) -> list[Item]:
    """The items of a stored message, in the order of a response's output."""
    response_id = _RESPONSE_ID.fullmatch(message.response.id) if message.response else None
    stem = response_id[1] if response_id else str(message.id)
    text = Message(message.role, message.content, message.name, tool_call_id=message.tool_call_id)
    text = text._replace(images=message.images)
    if message.role == "tool":
        return [Item(item_id("function_call_output", stem), "function_call_output", text)]
    text_item = Item(item_id("message", stem), "message", text)
    if message.role != "assistant":
        # A conversation that starts without messages holds one empty system message.
        return [text_item] if message.content or message.role == "user" else []
    items = []
    if message.reasoning:
        thought = Message("assistant", "", reasoning=message.reasoning)
        items.append(Item(item_id("reasoning", stem), "reasoning", thought))
    if _has_text_item(message):
        items.append(text_item)
    seen: Counter[str] = Counter()
    for call in message.tool_calls or ():
        id = call_item_id(stem, call["id"], seen[call["id"]])
        seen[call["id"]] += 1
        items.append(Item(id, "function_call", Message("assistant", "", tool_calls=[call])))
    return items


def joined(parts: Iterable[Message], *, keeps_lone_thoughts: bool = False) -> list[Message]:
    """The inverse of `items_of`: a reply's thought, text and calls become one message.

    A thought that no reply follows is of no use in a prompt, and is kept only if asked for.
    """
    messages: list[Message] = []
    calls: list[Json] = []
    thought = ""

    def end_thought() -> None:
        if thought and keeps_lone_thoughts:
            messages.append(Message("assistant", "", reasoning=thought))

    for message in parts:
        if message.reasoning is not None and not (message.content or message.tool_calls):
            thought += message.reasoning
            continue
        if message.tool_calls and not message.content and _ends_in_reply(messages):
            if messages[-1].tool_calls is not calls:  # Copy once, not for every call.
                calls = list(messages[-1].tool_calls or ())
            calls += message.tool_calls
            message = messages.pop()._replace(tool_calls=calls)
        if message.role != "assistant":
            end_thought()
        elif thought:
            message = message._replace(reasoning=(message.reasoning or "") + thought)
        thought = ""
        messages.append(message)
    end_thought()
    return messages


def _ends_in_reply(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1].role == "assistant"


def _has_text_item(reply: Message) -> bool:
    """A response that was cut off in its thought has an empty message in its output."""
    if reply.content or reply.tool_calls:
        return bool(reply.content)
    return not reply.reasoning or bool(reply.response and reply.response.has_output)
