"""Validation of one imported conversation: a line of an export, or what a reader has made."""

from datetime import UTC, datetime
from operator import not_
from typing import Annotated, Any, Self
from uuid import uuid4

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from sessions.config.api_keys import DEFAULT_OWNER
from sessions.config.settings import Settings
from sessions.errors import InvalidRequest
from sessions.params.memory import MemoryFields
from sessions.params.sampling import ChatFields
from sessions.params.validation import Fields, Integer, fold_case
from sessions.prompt.affix_template import MODEL, Templates
from sessions.records import (
    INHERITED,
    Affixes,
    Bot,
    Conversation,
    ConversationId,
    Format,
    Message,
    Overflow,
    Role,
    Window,
    time_text,
)
from sessions.schemas.bots import BotName, Timezone
from sessions.schemas.messages import Labels, MessageBody, Text, Uuid
from sessions.schemas.tools import Tools
from sessions.stored_response import StoredResponse
from sessions.summary import Part, Summary

VERSION = 2
"""The version of the export format."""
PLAIN_VERSION = 1
"""A conversation without a bot or pictures still has this, so that earlier releases can read it."""

_ROLE_ALIASES = {
    "developer": "system",
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "bing", "bard"), "assistant"),
}


def _utc(time: datetime) -> str:
    try:
        return time_text(time.astimezone(UTC) if time.tzinfo else time)
    except OverflowError:
        raise ValueError("should be a time after the year 1") from None


def _usable_id(id: object) -> int:
    """A message's id, or 0 (assign a new one) for a foreign id such as text or 19 digits."""
    return id if type(id) is int and 0 < id <= 2**52 else 0


def role_of(name: object) -> object:
    role = fold_case(name)
    return _ROLE_ALIASES.get(str(role), role)


Time = Annotated[datetime, AfterValidator(_utc)]
_SafeInteger = Annotated[Integer, Field(ge=-(2**53), le=2**53)]


class _Response(Fields):
    id: str
    window_start: _SafeInteger | None = None
    body: dict[str, Any]

    def stored(self) -> StoredResponse:
        return StoredResponse(self.id, self.window_start, self.body)


class _Line(Fields):
    uuid: str
    id: _SafeInteger


class _Provenance(Fields):
    model: str = ""
    adapter: str = ""
    seed: Integer | None = None
    params: dict[str, Any] = {}  # noqa: RUF012
    from_request: list[str] = []  # noqa: RUF012
    window_start: _SafeInteger | None = None
    recalled: list[_SafeInteger] = []  # noqa: RUF012
    pins: list[_SafeInteger] = Field([], exclude_if=not_)
    has_summary: bool = Field(False, exclude_if=not_)
    recalled_elsewhere: list[_Line] = Field([], exclude_if=not_)
    sources: list[str] = Field([], exclude_if=not_)


class _Message(MessageBody):
    role: Annotated[Role, BeforeValidator(role_of)] = Field(
        validation_alias=AliasChoices("role", "from")
    )
    content: Text = Field("", validation_alias=AliasChoices("content", "value", "text"))
    id: Annotated[int, BeforeValidator(_usable_id)] = 0
    position: _SafeInteger | None = None
    created: Time | None = None
    query_id: _SafeInteger | None = None
    stats: dict[str, str | bool | int | float] | None = None
    response: _Response | None = None
    provenance: _Provenance | None = None

    @field_validator("provenance", mode="before")
    @classmethod
    def _unless_foreign(cls, value: object) -> object:
        """Data sets use this name for a message's source."""
        return value if isinstance(value, dict) and "from_request" in value else None

    @field_validator("images", mode="before")
    @classmethod
    def _if_data_urls(cls, value: object) -> object:
        """Data sets give the names of files."""
        is_ours = isinstance(value, list) and all(str(each)[:5] == "data:" for each in value)
        return value if is_ours else []

    @field_validator("speaker", mode="wrap")
    @classmethod
    def _if_an_id(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        """Other programs' speakers can have any shape."""
        try:
            return validate(value)
        except ValidationError:
            return None

    @field_validator("pinned", mode="wrap")
    @classmethod
    def _false_unless_boolean(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        """Some chat programs write the time at which a message was pinned."""
        try:
            return validate(value)
        except ValidationError:
            return False

    @model_validator(mode="after")
    def _loses_no_text(self) -> Self:
        if self.model_extra and self.model_fields_set.isdisjoint({"content", "tool_calls"}):
            raise ValueError(f"should have its text in content, and has only {[*self.model_extra]}")
        return self

    def stored(self, position: int) -> Message:
        return self.message()._replace(
            id=self.id,
            position=position if self.position is None else self.position,
            created=str(self.created or ""),
            query_id=self.query_id,
            stats=self.stats,
            response=self.response.stored() if self.response else None,
            provenance=self.provenance.model_dump() if self.provenance else None,
        )


class _Affixes(Fields):
    prefix: str = Affixes.prefix
    infix: str = Affixes.infix
    suffix: str = Affixes.suffix
    end: str = Affixes.end
    system_prefix: str = Affixes.system_prefix
    system_suffix: str = Affixes.system_suffix
    system_in_user: bool = Affixes.system_in_user
    stop: tuple[str, ...] = Affixes.stop

    def stored(self) -> Affixes:
        return Affixes(
            prefix=self.prefix,
            infix=self.infix,
            suffix=self.suffix,
            end=self.end,
            system_prefix=self.system_prefix,
            system_suffix=self.system_suffix,
            system_in_user=self.system_in_user,
            stop=self.stop,
        )


class _Format(Fields):
    template: str
    affixes: _Affixes | None = None


class _Window(Fields):
    start: _SafeInteger | None = None
    date: str
    key: str

    @field_validator("date")
    @classmethod
    def _is_iso_date(cls, date: str) -> str:
        datetime.fromisoformat(date)
        return date

    def stored(self) -> Window:
        return Window(start=self.start, date=self.date, key=self.key)


class _SummaryPart(Fields):
    text: str | None = None
    source: tuple[_SafeInteger, _SafeInteger] | None = None

    def stored(self) -> Part:
        if self.source is None:
            return Part(self.text, None)
        return Part(self.text, range(*self.source) or None)


class _Summary(Fields):
    text: str
    end: _SafeInteger
    parts: list[_SummaryPart] = Field([], fail_fast=True)

    def stored(self, next_position: int) -> Summary:
        """Messages may have been cut from the file, and later ones must be summarised again."""
        end = min(self.end, next_position)
        parts = tuple(part.stored() for part in self.parts if part.text is not None or part.source)
        summary = Summary(parts, end)
        is_edited = summary.text != self.text  # Or it is from a release without parts.
        return Summary.of_unknown_origin(self.text, end) if is_edited else summary


class _Record(Fields):
    """One conversation in a file. An export has all fields, other programs' files only a few."""

    version: Integer = VERSION
    owner: str | None = None
    uuid: Uuid | None = Field(None, validation_alias=AliasChoices("uuid", "id"))
    format: _Format | None = None
    template: str | None = None
    settings: ChatFields | None = None
    overflow: Annotated[Overflow, BeforeValidator(fold_case)] = "truncate"
    tools: Tools = []  # noqa: RUF012
    created: Time | None = None
    updated: Time | None = None
    window: _Window | None = None
    memory: MemoryFields | None = None
    summary: _Summary | None = None
    next_summary: _Summary | None = None
    metadata: Labels = {}  # noqa: RUF012
    system: str | None = Field(None, validation_alias=AliasChoices("system", "system_prompt"))
    messages: list[_Message] = Field(
        validation_alias=AliasChoices("messages", "conversations", "conversation"), fail_fast=True
    )

    bot: BotName | None = None
    shared: bool = False
    timezone: Timezone = ""
    has_own_tools: bool = False

    @model_validator(mode="before")
    @classmethod
    def _without_foreign_room_fields(cls, body: object) -> object:
        """In other programs' files, these names mean something else."""
        if not isinstance(body, dict) or {"version", "format"} <= set(map(str.lower, body)):
            return body
        return {k: v for k, v in body.items() if k.lower() not in ("bot", "shared", "timezone")}

    @field_validator("memory", mode="before")
    @classmethod
    def _unless_foreign_memory(cls, value: object) -> object:
        """Other programs keep what a bot remembers under this name."""
        if not isinstance(value, dict):
            return None
        summary = value.get("summary")
        is_content = isinstance(summary, str | list | dict) and not str(summary).strip().isdigit()
        return None if is_content else value

    @field_validator("summary", "next_summary", mode="before")
    @classmethod
    def _unless_foreign_summary(cls, value: object) -> object:
        """Other programs' summaries are a line of text, or end at a time."""
        is_ours = isinstance(value, dict) and "text" in value and type(value.get("end")) is int
        return value if is_ours else None

    @field_validator("metadata", mode="wrap")
    @classmethod
    def _if_labels(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        """Other programs' metadata can have any shape, and must not fail the import."""
        try:
            return validate(value)
        except ValidationError:
            return {}

    @field_validator("version")
    @classmethod
    def _is_known_version(cls, version: int) -> int:
        if version > VERSION:
            raise ValueError("is that of a newer release: upgrade chat-sessions")
        return version


def validate_record(
    body: object, templates: Templates, settings: Settings, owner: str | None
) -> tuple[ConversationId, Conversation, list[Message]]:
    """The conversation as it will be stored. `owner` overrides the record's owner."""
    record = _Record.parse(body, settings)
    messages = [message.stored(n) for n, message in enumerate(record.messages)]
    positions = [message.position for message in messages]
    if positions != sorted(set(positions)):
        raise InvalidRequest("the positions of its messages should rise.")
    if record.system:
        messages.insert(0, Message("system", record.system, position=min(positions, default=0) - 1))
    next_position = max([-1, *positions]) + 1
    uuid = str(uuid4() if record.uuid is None else record.uuid)
    conversation = Conversation(
        uuid=uuid,
        format=_format_of(record, templates, settings),
        settings=record.settings.given() if record.settings else {},
        overflow=record.overflow,
        tools=[tool.declared() for tool in record.tools],
        created=str(record.created or ""),
        updated=str(record.updated or ""),
        window=record.window.stored() if record.window else None,
        memory=record.memory.given() if record.memory else {},
        summary=record.summary.stored(next_position) if record.summary else None,
        next_summary=record.next_summary.stored(next_position) if record.next_summary else None,
        metadata=record.metadata,
        bot=Bot(name=record.bot) if record.bot else None,
        shared=record.shared,
        timezone=record.timezone,
        inherits_tools=not record.has_own_tools,
    )
    conversation_id = ConversationId(uuid, owner or record.owner or DEFAULT_OWNER)
    # The store hides conversations under owners that start with an equals sign.
    if conversation_id.owner.startswith("=") or "\0" in conversation_id.owner:
        raise InvalidRequest("its owner should be the name of an API key.")
    return conversation_id, conversation, messages


def _format_of(record: _Record, templates: Templates, settings: Settings) -> Format:
    if record.format is None:
        return templates.get(record.template or settings.template)
    if record.bot and not record.format.template:
        return INHERITED
    if record.format.affixes:
        return Format(record.format.template, record.format.affixes.stored())
    if record.format.template == MODEL:
        return Format(MODEL)
    return templates.get(record.format.template)
