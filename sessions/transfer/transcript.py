"""Building a record from what a reader finds: text, thoughts, tool calls and their results."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from sessions.params.validation import Fields, first_problem
from sessions.prompt.tools.syntax import new_call_id, parse_json
from sessions.transfer.left_out import LeftOut
from sessions.transfer.markup import as_text
from sessions.transfer.times import read_time

_F = TypeVar("_F", bound=Fields)


class Origin(NamedTuple):
    """What a chat program calls a conversation. Either field can be empty."""

    title: str
    id: str


class Converted(NamedTuple):
    """A reader's result. A record without `origin` keeps its own `id` as its uuid."""

    record: dict[str, Any]
    left_out: Counter[LeftOut]
    origin: Origin | None = None
    invalid_messages: Sequence[str] = ()
    """What is wrong with each message that was left out as invalid."""


def tool_name(name: str) -> str:
    """Other programs allow spaces and more in a name. Calls and definitions are changed alike."""
    return re.sub(r"[^\w.:/-]", "_", name)[:128] or "tool"


class Transcript:
    """Collects messages. A reader calls `start` for each of its own, and then adds the parts."""

    def __init__(self) -> None:
        self.left_out: Counter[LeftOut] = Counter()
        self._invalid: list[str] = []
        self._messages: list[Any] = []
        self._fields: dict[str, Any] = {}
        self._thoughts: list[str] = []
        self._thought_fields: dict[str, Any] = {}
        self._reply: dict[str, Any] | None = None  # The last message, while calls can join it.
        self._unanswered: list[str] = []  # The ids of the last reply's calls, in their order.
        self._answered = 0

    def leave_out(self, what: LeftOut, count: int = 1) -> None:
        if count > 0:
            self.left_out[what] += count

    def parse(self, model: type[_F], value: object, field: str) -> _F | None:
        """One of the file's messages, or None if it is invalid, which spoils no other."""
        try:
            return model.model_validate(value)
        except ValidationError as error:
            inner, problem = first_problem(error)
            self._invalid.append(f"{field}{inner and '.'}{inner} {problem}.")
            return None

    def time(self, value: object) -> str | None:
        """The stored form of a time. Programs write 0 or an empty string for an unknown one."""
        if not value:
            return None
        if (time := read_time(value)) is None:
            self.leave_out(LeftOut.UNREADABLE_TIMES)
        return time

    def start(self, time: object = None, name: str | None = None, **metadata: object) -> None:
        """Set the time, speaker and metadata of the messages that follow."""
        given = {key: value for key, value in metadata.items() if value} or None
        self.start_with({"created": self.time(time), "name": name or None, "metadata": given})

    def start_with(self, fields: dict[str, Any]) -> None:
        """Set any fields of the messages that follow."""
        self._fields = fields

    def keep(self, message: object) -> None:
        """Add a message that needs no conversion."""
        self._end_thought()
        self._append(message)
        self._unanswered = []

    def say(self, role: object, text: str) -> None:
        """Add text. Only a user's message is kept when empty, as its image may be left out."""
        if role == "assistant":
            if text.strip():
                self._add_reply(text)
        elif role == "user" or text.strip():
            self.keep(self._fields | {"role": role, "content": text})

    def think(self, text: str) -> None:
        """Add a thought, which becomes the reasoning of the next reply or call."""
        if text.strip():
            self._thoughts.append(text.strip())
            self._thought_fields = self._fields

    def call(self, name: str, arguments: object, id: str | None = None) -> None:
        """Add a tool call, to the reply just before it if there is one."""
        reply = self._reply
        if reply is None or self._thoughts:
            reply = self._add_reply("")
        id = id or new_call_id()
        call = {"id": id, "name": tool_name(name), "arguments": _arguments_text(arguments)}
        reply.setdefault("tool_calls", []).append(call)
        self._unanswered.append(id)

    @property
    def open_calls(self) -> int:
        """The number of the last reply's calls that have no result yet."""
        return max(len(self._unanswered) - self._answered, 0)

    def result(self, value: object, id: str | None = None) -> None:
        """Add the result of the call `id`, or else of the first call that has no result yet."""
        if not id and self.open_calls:
            id = self._unanswered[self._answered]
        self._answered += 1
        self._end_thought()
        self._append(self._fields | {"role": "tool", "content": as_text(value), "tool_call_id": id})

    def messages(self) -> list[Any]:
        self._end_thought()
        return self._messages

    def converted(
        self, origin: Origin, system: str = "", created: object = None, updated: object = None
    ) -> Converted:
        """The finished record. A message without a time gets that of the message before it."""
        self._end_thought()
        messages = self._messages
        if system.strip():
            messages.insert(0, {"role": "system", "content": system})
        times = [message["created"] for message in messages if message.get("created")]
        first = self.time(created) or min(times, default=None)
        last = self.time(updated) or max(times, default=first)
        time = first or last
        record = {"created": time, "updated": last, "messages": messages}
        for message in messages:
            time = message["created"] = message.get("created") or time
        return Converted(record, self.left_out, origin, self._invalid)

    def _add_reply(self, text: str, fields: dict[str, Any] | None = None) -> dict[str, Any]:
        reply = (fields or self._fields) | {"role": "assistant", "content": text}
        if self._thoughts:
            reply["reasoning"] = "\n\n".join(self._thoughts)
        self._append(reply)
        self._reply = reply
        self._thoughts = []
        self._unanswered = []
        self._answered = 0
        return reply

    def _end_thought(self) -> None:
        """A reply that was stopped during its thought is kept, without text."""
        if self._thoughts:
            self._add_reply("", self._thought_fields)

    def _append(self, message: object) -> None:
        self._messages.append(message)
        self._reply = None


def _arguments_text(arguments: object) -> str:
    """A JSON object. Bare code or other text becomes the argument `input`."""
    value = parse_json(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(value, dict):
        value = {} if value is None or value == "" else {"input": value}
    return json.dumps(value, ensure_ascii=False)
