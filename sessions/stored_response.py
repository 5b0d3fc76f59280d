"""The record of an OpenAI response on its last message. Only this file reads the stored body."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class StoredResponse(NamedTuple):
    """The field names are stored and exported."""

    id: str
    window_start: int | None
    body: Mapping[str, Any]
    """As the client got it. That of an imported response can have any shape."""

    @property
    def is_turn(self) -> bool:
        """It was a turn of a conversation, and not a link in a chain of responses."""
        return bool(self.body.get("conversation"))

    @property
    def is_deleted(self) -> bool:
        return bool(self.body.get("deleted"))

    @property
    def has_output(self) -> bool:
        return bool(self.body.get("output"))

    @property
    def instructions(self) -> str:
        instructions = self.body.get("instructions")
        return instructions if isinstance(instructions, str) else ""

    @property
    def tools(self) -> list[Mapping[str, Any]] | None:
        """The tools that the prompt showed. None if the request left that to its conversation."""
        tools = self.body.get("tools")
        if not (tools and isinstance(tools, list)):
            return None
        functions = (
            {name: value for name, value in tool.items() if value and name != "type"}
            for tool in tools
            if isinstance(tool, dict) and tool.get("name")
        )
        return [{"type": "function", "function": function} for function in functions]

    def without_output(self) -> "StoredResponse":
        """The schema in `text` goes too, as it may spell out the output."""
        plain = {"format": {"type": "text"}}
        return self._replace(body={**self.body, "output": [], "text": plain})

    def as_deleted(self) -> "StoredResponse":
        """What stays of a deleted turn, as its items are named after its id."""
        return self._replace(body={"conversation": self.body["conversation"], "deleted": True})
