"""A turn that is not stored yet, as other clients of its API key may follow it."""

from collections.abc import Sequence
from typing import Any

from sessions.engine.base import Delta
from sessions.records import Json, Message


class Progress:
    """The turn's own thread writes it, by appending only. Any thread may read it."""

    def __init__(self, action: str, messages: Sequence[Message], since: str | None = None) -> None:
        self._action = action
        self._messages = messages
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._tool_calls: list[Json] = []
        self.since = since
        """The conversation's `updated` when the prompt was built. Storing the turn changes it."""
        self.message_id: int | None = None
        """The reply that the turn replaces or extends."""

    def add(self, delta: Delta) -> None:
        self._text.append(delta.text)
        self._reasoning.append(delta.reasoning)
        if delta.tool_call:
            self._tool_calls.append(delta.tool_call)

    def as_json(self) -> dict[str, Any]:
        since = self.since
        return {
            "state": "waiting" if since is None else "running",
            "action": self._action,
            "since": since,
            "message_id": self.message_id,
            "messages": [_unstored(message) for message in self._messages],
            "text": "".join(self._text),
            "reasoning": "".join(self._reasoning),
            "tool_calls": list(self._tool_calls),
        }


def _unstored(message: Message) -> Json:
    return {key: value for key, value in message.as_json().items() if key not in ("id", "created")}
