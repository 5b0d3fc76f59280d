"""Reading and changing stored messages item by item."""

import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import islice, takewhile
from typing import NamedTuple

from cachetools import FIFOCache

from sessions.conversation.responses.items import Item, items_of, joined, message_key
from sessions.errors import NotFound, TooLarge
from sessions.records import Message
from sessions.store.editor import Editor
from sessions.store.history import History
from sessions.store.store import Store

_KEPT_CURSORS = 10_000


def find(history: History, id: str) -> tuple[Message, Item]:
    """An item of this conversation, and the message that has it."""
    key = message_key(id)
    if key is not None and (message := history.by_key(key)):
        for item in items_of(message):
            if item.id == id:
                return message, item
    raise NotFound("This conversation has no item with that id.")


class _Cursor(NamedTuple):
    position: int
    siblings: list[str]
    """The ids of the items of that message, in order."""


class Cursors:
    """Pages of items. A client may delete an item, and then ask for the page that follows it."""

    def __init__(self) -> None:
        self._deleted = FIFOCache[tuple[int, str], _Cursor](_KEPT_CURSORS)
        self._lock = threading.Lock()

    def keep(self, history: History, id: str) -> None:
        """Call this before an item is deleted."""
        cursor = _cursor_at(history, id)
        with self._lock:
            self._deleted[history.conversation.id, id] = cursor

    def page(
        self, history: History, after: str | None, count: int, *, newest_first: bool
    ) -> list[Item]:
        """Up to `count` items, from the first or from the one that follows the item `after`."""
        at, passed, step = None, [], -1 if newest_first else 1
        if after:
            with self._lock:
                kept = self._deleted.get((history.conversation.id, after))
            at, siblings = kept or _cursor_at(history, after)
            passed = [*takewhile(after.__ne__, siblings[::step]), after]
        with closing(history.backwards(at) if newest_first else history.read(at)) as messages:
            items = (item for message in messages for item in items_of(message)[::step])
            return list(islice((item for item in items if item.id not in passed), count))


def _cursor_at(history: History, id: str) -> _Cursor:
    message, _ = find(history, id)
    return _Cursor(message.position, [item.id for item in items_of(message)])


def append(editor: Editor, parts: Sequence[Message]) -> list[tuple[Message, Item]]:
    """Store items, and return them with their messages.

    A client may send the items of one reply in several requests. They still become one message.
    """
    messages = joined(parts, keeps_lone_thoughts=True)
    old_ids = set()
    stored = []
    last = editor.last(1)
    if last and messages and _is_rest_of(last[0], messages[0]):
        old_ids = {item.id for item in items_of(last[0])}
        [whole] = joined([last[0], messages.pop(0)])
        stored.append(editor.edit(last[0].id, _parts_of(whole)))
    stored += editor.append(messages)
    return [(each, item) for each in stored for item in items_of(each) if item.id not in old_ids]


def remove(editor: Editor, id: str) -> None:
    """Delete an item. Its message goes with the last of its items."""
    message, _ = find(editor, id)
    others = (item.part for item in items_of(message) if item.id != id)
    match joined(others, keeps_lone_thoughts=True):
        case [rest]:
            editor.edit(message.id, _parts_of(rest))
        case _:
            editor.remove([message])


def resolve(
    store: Store, owner: str, entries: Sequence[Message | str], max_characters: int
) -> list[Message]:
    """Replace each item id among `entries` by that item, from any of the owner's conversations.

    The id of a stored picture is replaced too.
    """
    stored_picture = cache(lambda id: replace(store.picture(owner, id), data=None))
    found: dict[str, Message] = {}
    resolved = []
    characters = 0
    for entry in entries:
        if isinstance(entry, Message):
            images = [each if each.type else stored_picture(each.id) for each in entry.images]
            resolved.append(entry._replace(images=images or ()))
            continue
        if entry not in found and (key := message_key(entry)) is not None:
            message = store.find_message(owner, key)
            found |= {item.id: item.part for item in items_of(message)} if message else {}
        if not (part := found.get(entry)):
            problem = "It was deleted, or its response was made with store set to false."
            raise NotFound(f"There is no stored item {entry[:80]!r}. {problem}")
        calls = (call["function"]["arguments"] for call in part.tool_calls or ())
        characters += sum(map(len, (part.content, part.reasoning or "", *calls)))
        if characters > max_characters:  # A short request could otherwise fill the memory.
            raise TooLarge(f"The referenced items have over {max_characters} characters.")
        resolved.append(part)
    return resolved


def _is_rest_of(last: Message, new: Message) -> bool:
    """A reply that this service has generated is complete, so nothing is added to it."""
    is_plain = not (last.stats or new.reasoning or new.name or new.pinned) and new.metadata is None
    if not (is_plain and last.role == new.role == "assistant"):
        return False
    is_lone_thought = last.reasoning and not (last.content or last.tool_calls)
    return bool(is_lone_thought or (new.tool_calls and not new.content))


def _parts_of(message: Message) -> dict[str, object]:
    return {
        "content": message.content,
        "reasoning": message.reasoning,
        "tool_calls": message.tool_calls,
    }
