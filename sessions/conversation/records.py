"""The values that the store keeps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple

from sessions.config.api_keys import DEFAULT_OWNER
from sessions.engine.base import Finished

Json = Mapping[str, Any]
Role = Literal["system", "user", "assistant", "tool"]
Overflow = Literal["truncate", "error"]


def time_text(utc: datetime) -> str:
    """Text that sorts by time."""
    return utc.replace(tzinfo=None).isoformat(timespec="microseconds") + "Z"


def timestamp(offset: timedelta = timedelta()) -> str:
    return time_text(datetime.now(UTC) + offset)


@dataclass(frozen=True)
class ConversationId:
    """Names a conversation. `7` and `"7"` are the same one; replies echo `uuid` as it came."""

    uuid: str | int
    owner: str = DEFAULT_OWNER

    @property
    def key(self) -> tuple[str, str]:
        return self.owner, str(self.uuid)


class Message(NamedTuple):
    role: Role
    content: str
    name: str | None = None
    position: int = 0
    """Orders a conversation's messages. Replaced system messages can have negative ones."""
    tool_calls: Sequence[Json] | None = None
    """In OpenAI's shape."""
    tool_call_id: str | None = None
    id: int = 0
    created: str = ""
    metadata: Any = None
    query_id: int | None = None
    """Of a reply: the query that was sent for it."""
    stats: dict[str, Any] | None = None
    reasoning: str | None = None
    response: Json | None = None
    """Of the last message of a stored OpenAI response: its `id`, `body` and `window_start`."""

    def as_json(self) -> dict[str, Any]:
        """The message as the native API shows it, without the fields that are None."""
        shown = {
            "role": self.role,
            "content": self.content,
            "name": self.name,
            "tool_calls": self.tool_calls,
            "tool_call_id": self.tool_call_id,
            "id": self.id,
            "created": self.created,
            "metadata": self.metadata,
            "query_id": self.query_id,
            "stats": self.stats,
            "reasoning": self.reasoning,
        }
        return {key: value for key, value in shown.items() if value is not None}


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
    tools: Sequence[Json] = ()
    id: int = 0
    created: str = ""
    updated: str = ""
    message_count: int = 0
    window: Window | None = None

    def summary(self) -> dict[str, Any]:
        """The conversation as the native API lists it."""
        return {
            "uuid": self.uuid,
            "template": self.format.template,
            "created": self.created,
            "updated": self.updated,
            "message_count": self.message_count,
        }


class PutResult(NamedTuple):
    uuid: str | int
    created: bool


@dataclass(frozen=True)
class Reply:
    finished: Finished
    prompt_tokens: int
    model: str
    kind: str
    stream: bool
    dropped_messages: int = 0
    query_id: int | None = None
    reply_id: int | None = None
    replayed: bool = False
    others: Sequence[Finished] = ()
    """The further completions of `n`."""

    @property
    def completions(self) -> list[Finished]:
        return [self.finished, *self.others]

    def stats(self) -> dict[str, object]:
        finished = self.finished
        return {
            "finish_reason": finished.reason,
            "tokens": finished.tokens,
            "seconds": round(finished.seconds, 4),
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": finished.cached_tokens,
        }

    def message(self, position: int) -> Message:
        return Message(
            "assistant",
            self.finished.text,
            position=position,
            tool_calls=self.finished.tool_calls or None,
            query_id=self.query_id,
            stats=self.stats(),
            reasoning=self.finished.reasoning or None,
        )

    @classmethod
    def replay(cls, stored: dict[str, Any]) -> "Reply":
        """From a receipt, perhaps an earlier release's: a new field needs a default."""
        return replace(cls(**stored), finished=Finished(**stored["finished"]), replayed=True)
