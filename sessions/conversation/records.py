"""The values that the store keeps."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Role = Literal["system", "user", "assistant"]
Overflow = Literal["truncate", "error"]


@dataclass(frozen=True)
class Address:
    """Names a conversation. `7` and `"7"` are the same one; replies echo `uuid` as it came."""

    uuid: str | int
    owner: str = "default"

    @property
    def key(self) -> tuple[str, str]:
        return self.owner, str(self.uuid)


class Message(NamedTuple):
    role: Role
    content: str
    name: str | None = None
    position: int = 0
    """Orders a conversation's messages. Replaced system messages can have negative ones."""
    id: int = 0
    created: str = ""
    metadata: Any = None


@dataclass(frozen=True, kw_only=True)
class Affixes:
    """A prompt format made of strings. The fields are the keys of a template file."""

    prefix: str = "USER: "
    infix: str = "\n"
    suffix: str = "ASSISTANT:"
    end: str = "\n"
    system_prefix: str = ""
    system_suffix: str = ""
    system_in_user: bool = False
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Format:
    template: str
    affixes: Affixes | None = None
    """None stands for the chat template of whichever model is served."""


@dataclass(frozen=True)
class Window:
    """Where the last prompt's history began, and the date that its template saw."""

    start: int | None
    """A position, or None while nothing has been dropped."""
    date: str
    key: str
    """Stands for the format and model that it was worked out for."""


@dataclass(frozen=True, kw_only=True)
class Conversation:
    uuid: str
    format: Format
    settings: dict[str, Any]
    overflow: Overflow = "truncate"
    id: int = 0
    created: str = ""
    updated: str = ""
    message_count: int = 0
    window: Window | None = None
