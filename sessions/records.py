"""The records that the layers pass around: conversations, messages and replies."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from itertools import takewhile
from secrets import token_hex
from typing import Any, Literal, NamedTuple

from sessions.config.api_keys import DEFAULT_OWNER
from sessions.engine.base import CacheOwner, Finished
from sessions.errors import UnknownBot
from sessions.hashing import digest
from sessions.params.sampling import NO_CONSTRAINT
from sessions.pictures.picture import Picture
from sessions.plumbing import clock
from sessions.stored_response import StoredResponse
from sessions.summary import Summary

Json = Mapping[str, Any]
Role = Literal["system", "user", "assistant", "tool"]
Overflow = Literal["truncate", "error"]

BOT_REVISION_MARK = "+"


def time_text(utc: datetime) -> str:
    """Format a UTC time as ISO 8601 of fixed width, so that text order is time order."""
    return utc.replace(tzinfo=None).isoformat(timespec="microseconds") + "Z"


def timestamp(offset: timedelta = timedelta()) -> str:
    """The present time plus `offset`, as the database stores it."""
    return time_text(clock.now() + offset)


def new_revision() -> str:
    return token_hex(8)


@dataclass(frozen=True)
class ConversationId:
    """Identifies a conversation by its owner (an API key's name) and its uuid.

    `7` and `"7"` identify the same conversation. `uuid` keeps its type so that replies can echo it.
    """

    uuid: str | int
    owner: str = DEFAULT_OWNER

    @property
    def key(self) -> tuple[str, str]:
        return self.owner, str(self.uuid)

    @property
    def cache_owner(self) -> CacheOwner:
        return CacheOwner(*self.key)


class Message(NamedTuple):
    """One message of a conversation. `id` is 0 and `created` is empty until it is stored."""

    role: Role
    content: str
    name: str | None = None
    position: int = 0
    """The order within the conversation. The opening messages of a PUT can be negative."""
    tool_calls: Sequence[Json] | None = None
    """The calls that an assistant message makes, in OpenAI's format."""
    tool_call_id: str | None = None
    id: int = 0
    created: str = ""
    metadata: Any = None
    query_id: int | None = None
    """On a reply: the id of the user message that it answers."""
    stats: dict[str, Any] | None = None
    reasoning: str | None = None
    response: StoredResponse | None = None
    pinned: bool = False
    """The message stays in the prompt when the context window moves past it."""
    provenance: Json | None = None
    """On a reply: what it was generated from. `provenance.py` lists the keys."""
    speaker: str | None = None
    """A stable id of the person who wrote it. Unlike `name`, it is never in a prompt."""
    room: str | None = None
    """On a message that is recalled from another conversation: that one's uuid."""
    images: Sequence[Picture] = ()

    @property
    def version(self) -> str:
        """Changes when the message is edited or continued."""
        return digest(self.id, self.content, self.reasoning, self.tool_calls, self.metadata)

    def as_json(self) -> dict[str, Any]:
        """The message as the native API shows it, without the fields that are None."""
        shown = {
            "role": self.role,
            "content": self.content,
            "name": self.name,
            "speaker": self.speaker,
            "images": [picture.as_json() for picture in self.images] or None,
            "tool_calls": self.tool_calls,
            "tool_call_id": self.tool_call_id,
            "id": self.id,
            "created": self.created,
            "version": self.version if self.id else None,
            "metadata": self.metadata,
            "query_id": self.query_id,
            "stats": self.stats,
            "reasoning": self.reasoning,
            "pinned": self.pinned or None,
            "provenance": self.provenance,
        }
        return {key: value for key, value in shown.items() if value is not None}


def leading_system(messages: Iterable[Message]) -> list[Message]:
    """The system messages at the start of `messages`, which form the system prompt."""
    return list(takewhile(lambda message: message.role == "system", messages))


@dataclass(frozen=True, kw_only=True)
class Affixes:
    """A prompt format given as the strings that surround each message.

    The field names are the keys of a template file and of the API. `Window.key` hashes the `repr`.
    """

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
    """How a conversation is rendered into a prompt: a template's name and its affixes."""

    template: str
    affixes: Affixes | None = None
    """None means the chat template of whichever model is being served."""


INHERITED = Format("")
"""The format of a room that has none of its own."""


@dataclass(frozen=True, kw_only=True)
class Bot:
    """What all rooms of a bot have in common. A bot that is not read yet has only a `name`."""

    name: str
    owner: str = DEFAULT_OWNER
    system: str = ""
    messages: Sequence[Message] = ()
    """Example dialogue, which follows the system prompt."""
    format: Format = INHERITED
    settings: Json = field(default_factory=dict)
    tools: Sequence[Json] = ()
    memory: Json = field(default_factory=dict)
    timezone: str = ""
    created: str = ""
    updated: str = ""
    """A change of its documents counts too."""
    revision: str = ""
    """A random id, which is replaced whenever the text that it gives a prompt changes."""
    library: int = 0
    """The row id of the hidden conversation that holds its documents' passages."""
    has_documents: bool = False

    @property
    def key(self) -> str:
        """Bots' names are case-insensitive."""
        return self.name.casefold()

    def with_setup_of(self, conversation: "Conversation") -> "Bot":
        """A bot's setup is validated as a conversation's."""
        return replace(
            self,
            format=conversation.format,
            settings=conversation.settings,
            tools=conversation.tools,
            memory=conversation.memory,
            timezone=conversation.timezone,
        )


class Passage(NamedTuple):
    """A piece of a bot's document. Its id is a digest of the rest."""

    id: str
    document: str = ""
    heading: str = ""
    text: str = ""

    @property
    def labelled(self) -> str:
        """As it is searched, and as the model sees it."""
        return f"[{' > '.join(filter(None, (self.document, self.heading)))}]\n{self.text}"


@dataclass(frozen=True)
class Window:
    """A conversation's context window, stored so that the next prompt has the same prefix."""

    start: int | None
    """The position of the oldest message kept, or None while no message has been dropped."""
    date: str
    """The date that the chat template is given."""
    key: str
    """A hash of the format and model. The window is valid only while they are unchanged."""


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """A stored conversation without its messages. `settings` holds its sampling parameters."""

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
    memory: Json = field(default_factory=dict)
    """The `MemoryFields` that were given. The server's defaults supply the others."""
    summary: Summary | None = None
    """The summary that is in the prompt."""
    next_summary: Summary | None = None
    """Replaces `summary` when the context window moves, as the prefix changes then anyway."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """The client's own labels, from /v1/conversations."""
    revision: str = field(default_factory=new_revision, compare=False)
    """A random id, which the database replaces whenever the conversation loses text."""
    bot: Bot | None = None
    """The bot whose room this is."""
    inherits_tools: bool = True
    """False once `tools` were given, even if as an empty list."""
    shared: bool = False
    """Whether its lines may be recalled in the bot's other rooms."""
    timezone: str = ""
    turn_tools: Sequence[Json] = ()
    """The tools that the last turn brought and asked to have remembered, for prefetch."""

    @cached_property
    def in_force(self) -> "Conversation":
        """With the bot's values wherever the room has none of its own. It is never stored."""
        if not (bot := self.bot):
            return self
        replaced = NO_CONSTRAINT if any(map(self.settings.get, NO_CONSTRAINT)) else ()
        inherited = {name: value for name, value in bot.settings.items() if name not in replaced}
        return replace(
            self,
            format=bot.format if self.format == INHERITED else self.format,
            settings=inherited | self.settings,
            tools=bot.tools if self.inherits_tools and not self.tools else self.tools,
            memory={**bot.memory, **self.memory},
            timezone=self.timezone or bot.timezone,
        )

    def require_bot(self) -> None:
        if self.bot and not self.bot.revision:
            raise UnknownBot(self.bot.name)

    def cache_revision(self, own: str = "") -> str:
        """What its KV caches record. `own` stands in for `revision`."""
        return BOT_REVISION_MARK.join(
            [own or self.revision, *([self.bot.revision] if self.bot else [])]
        )

    @property
    def version(self) -> str:
        """Changes with all that the API shows. Only the summaries change without `updated`."""
        of_bot = [self.bot.updated] if self.bot else []
        return digest(self.id, self.updated, self.summary, self.next_summary, *of_bot)

    @property
    def summary_version(self) -> str:
        return digest(self.id, self.summary, self.next_summary)

    def as_json(self) -> dict[str, Any]:
        """The conversation as the native API lists it."""
        return {
            "uuid": self.uuid,
            "template": self.in_force.format.template or None,
            "created": self.created,
            "updated": self.updated,
            "message_count": self.message_count,
            **({"bot": self.bot.name, "shared": self.shared} if self.bot else {}),
        }


class PutResult(NamedTuple):
    """The outcome of PUT /prompt. `created` is false if the uuid already existed."""

    uuid: str | int
    created: bool


@dataclass(frozen=True)
class Reply:
    """The result of one request: its completions, and the ids under which it was stored."""

    finished: Finished
    prompt_tokens: int
    model: str
    kind: str
    stream: bool
    dropped_messages: int = 0
    query_id: int | None = None
    reply_id: int | None = None
    content: str | None = None
    """After a continuation: the whole stored reply, of which `finished` is the new part."""
    replayed: bool = False
    others: Sequence[Finished] = ()
    """The further completions of `n`."""
    recalled: Sequence[int] = ()
    """The ids of the messages that were recalled into the prompt."""
    recalled_elsewhere: Sequence[Json] = ()
    """The `uuid` and `id` of each that was recalled from another room."""
    sources: Sequence[Passage] = ()
    provenance: Json | None = None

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
            self.finished.name,
            position=position,
            tool_calls=self.finished.tool_calls or None,
            query_id=self.query_id,
            stats=self.stats(),
            reasoning=self.finished.reasoning or None,
            provenance=self.provenance,
        )
