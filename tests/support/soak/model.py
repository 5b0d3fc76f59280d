"""What one bot's conversations must hold, given the answers that it got. It follows the docs."""

import json
from dataclasses import dataclass, field, replace

from tests.support.soak.words import words_in

UNKNOWN_RESPONSE = "unknown"
"""In place of the id of a response that was stored, but whose answer never arrived."""


@dataclass
class Message:
    role: str
    content: str
    tool_calls: list | None = None
    id: int | None = None
    """None until the server has told it."""
    turn: str | None = field(default=None, compare=False)
    """The same for a query and its reply."""
    response: str | None = field(default=None, compare=False)
    """The id of the stored response that ends with this message."""

    @classmethod
    def from_json(cls, message):
        return cls(message["role"], message["content"], message.get("tool_calls"), message["id"])

    def words(self):
        return words_in(f"{self.content} {json.dumps(self.tool_calls)}")


class Model:
    def __init__(self):
        self.conversations = {}
        self.written = set()
        """The words of all messages so far, including the removed ones."""
        self.unstored = set()
        """The words of contexts, and of requests that store nothing."""

    def check(self, uuid, stored):
        """Compare with the server's messages, or None if it has no such conversation."""
        expected = self.conversations.get(uuid)
        for ours, theirs in zip(expected or (), stored or (), strict=False):
            ours.id = ours.id or theirs.id
            self.written.update(ours.words())
        assert stored == expected, f"{uuid} holds\n{_lines(stored)}\nand not\n{_lines(expected)}"

    def messages(self):
        return [message for messages in self.conversations.values() for message in messages]

    def held_words(self):
        return {word for message in self.messages() for word in message.words()}

    def last_reply(self, uuid):
        return next((m for m in reversed(self.conversations[uuid]) if m.role == "assistant"), None)

    def undo(self, uuid):
        """Returns the removed messages."""
        messages = self.conversations[uuid]
        last = messages[-1]
        if last.role == "system":
            return []
        is_turn = last.role == "assistant" and last.turn
        removed = [m for m in messages if m.turn == last.turn] if is_turn else [last]
        for message in removed:
            messages.remove(message)
        return removed

    def fork(self, uuid, to, length):
        kept = self.conversations[uuid][:length]
        self.conversations[to] = [replace(message, id=None, response=None) for message in kept]

    def responses(self, uuid):
        """The known ids of the responses in a chain."""
        ids = (message.response for message in self.conversations[uuid])
        return [id for id in ids if id not in (None, UNKNOWN_RESPONSE)]

    def add_response(self, uuid, previous, own_uuid, messages):
        """Continue the chain `uuid` if it ends with `previous`, or else start `own_uuid`."""
        if previous is None:
            self.conversations[own_uuid] = messages
            return
        length = self._length_up_to(uuid, previous)
        if length < len(self.conversations[uuid]):
            self.fork(uuid, own_uuid, length)
            uuid = own_uuid
        self.conversations[uuid] += messages

    def delete_response(self, uuid, id):
        """Its messages stay for as long as a later response depends on them."""
        messages = self.conversations[uuid]
        messages[self._length_up_to(uuid, id) - 1].response = None
        while messages and not messages[-1].response:
            messages.pop()
        if not messages:
            del self.conversations[uuid]

    def _length_up_to(self, uuid, response):
        return [message.response for message in self.conversations[uuid]].index(response) + 1


def _lines(messages):
    return "\n".join(f"  {message}" for message in messages or [None])
