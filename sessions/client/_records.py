"""The records that calls return. `raw` is the server's whole JSON object."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class _Record:
    raw: Json = field(default_factory=dict, repr=False)

    @classmethod
    def _from_json(cls, raw: Json) -> Self:
        known = {
            each.name: raw[each.name] for each in fields(cls) if raw.get(each.name) is not None
        }
        return cls(**known | {"raw": raw})


@dataclass(frozen=True, kw_only=True)
class Reply(_Record):
    """Generated text. `str(reply)` is its `text`."""

    text: str = ""
    finish_reason: str = ""
    query_id: int | None = None
    reply_id: int | None = None
    name: str | None = None
    """The character who replied, in a conversation whose replies have names."""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    content: str | None = None
    """After a continuation, the whole stored reply, of which `text` is the new part."""
    recalled: list[int] = field(default_factory=list)
    """The ids of the messages that were recalled into the prompt."""
    recalled_elsewhere: list[Json] = field(default_factory=list)
    """The `uuid` and `id` of each that was recalled from another room."""
    sources: list[Json] = field(default_factory=list)
    """The passages in the prompt, each with its `document`, `heading` and `text`."""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, kw_only=True)
class Delta:
    """A piece of a streamed reply: more of the reasoning, or more of the answer."""

    reasoning: str = ""
    text: str = ""


@dataclass(frozen=True, kw_only=True)
class Message(_Record):
    """A stored message."""

    id: int
    role: str
    created: str
    content: str = ""
    name: str | None = None
    speaker: str | None = None
    images: list[Json] = field(default_factory=list)
    """The `id`, `type`, `width` and `height` of each picture."""
    metadata: Any = None
    pinned: bool = False
    provenance: Json | None = None
    """On a generated reply: its model, adapter, parameters, seed, window start and recalled ids."""


@dataclass(frozen=True, kw_only=True)
class Summary(_Record):
    """A conversation in a list. In a search, `excerpt` and `message_id` are those of the match."""

    uuid: str
    updated: str
    message_count: int
    excerpt: str = ""
    message_id: int | None = None
