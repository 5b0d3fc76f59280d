"""Reading a file of conversations: an export, or one in OpenAI's or ShareGPT's style."""

import io
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import fields, replace
from datetime import UTC, datetime
from typing import Annotated, Any, BinaryIO, NamedTuple, Self
from uuid import uuid4

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from sessions.config.api_keys import DEFAULT_OWNER
from sessions.config.settings import Settings
from sessions.conversation.prompt.affix_template import MODEL, Templates
from sessions.conversation.records import (
    Affixes,
    Conversation,
    ConversationId,
    Format,
    Message,
    Overflow,
    Role,
    Window,
    time_text,
)
from sessions.conversation.schemas.messages import MessageBody, Text, Uuid
from sessions.conversation.schemas.tools import Tools
from sessions.errors import InvalidRequest, SessionsError, StartError
from sessions.sampling_params import SamplingFields
from sessions.validation import Fields, Integer, fold_case, whole_characters

VERSION = 1
"""Of an exported record."""

_ROLES = {
    "developer": "system",
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "bing", "bard"), "assistant"),
}
_LIMITS = [setting.name for setting in fields(Settings) if setting.name.startswith("max_")]
_SPACE = re.compile(r"\s*")


class Imported(NamedTuple):
    place: str
    """Such as `Line 7`."""
    conversation_id: ConversationId
    conversation: Conversation
    messages: list[Message]


def _utc(time: datetime) -> str:
    try:
        return time_text(time.astimezone(UTC) if time.tzinfo else time)
    except OverflowError:
        raise ValueError("should be a time after the year 1") from None


def _own_id(id: object) -> int:
    """0 for another program's kind of id, such as text or a number of 19 digits."""
    return id if type(id) is int and 0 < id <= 2**52 else 0


_Time = Annotated[datetime, AfterValidator(_utc)]
_Id = Annotated[Integer, Field(ge=-(2**53), le=2**53)]


class _Response(Fields):
    id: str
    window_start: _Id | None = None
    body: dict[str, Any]


class _Message(MessageBody):
    role: Annotated[
        Role, BeforeValidator(lambda name: _ROLES.get(str(fold_case(name)), fold_case(name)))
    ] = Field(validation_alias=AliasChoices("role", "from"))
    content: Text = Field("", validation_alias=AliasChoices("content", "value", "text"))
    id: Annotated[int, BeforeValidator(_own_id)] = 0
    position: _Id | None = None
    created: _Time | None = None
    query_id: _Id | None = None
    stats: dict[str, str | int | float] | None = None
    response: _Response | None = None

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
            response=self.response.model_dump() if self.response else None,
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
    start: _Id | None = None
    date: str
    key: str

    @field_validator("date")
    @classmethod
    def _is_iso_date(cls, date: str) -> str:
        datetime.fromisoformat(date)
        return date

    def stored(self) -> Window:
        return Window(start=self.start, date=self.date, key=self.key)


class _Record(Fields):
    """One conversation in a file. An export has all fields, other programs' files only a few."""

    version: Integer = VERSION
    owner: str | None = None
    uuid: Uuid | None = Field(None, validation_alias=AliasChoices("uuid", "id"))
    format: _Format | None = None
    template: str | None = None
    settings: SamplingFields | None = None
    overflow: Annotated[Overflow, BeforeValidator(fold_case)] = "truncate"
    tools: Tools = []  # noqa: RUF012
    created: _Time | None = None
    updated: _Time | None = None
    window: _Window | None = None
    system: str | None = Field(None, validation_alias=AliasChoices("system", "system_prompt"))
    messages: list[_Message] = Field(
        validation_alias=AliasChoices("messages", "conversations", "conversation"), fail_fast=True
    )

    @field_validator("version")
    @classmethod
    def _known(cls, version: int) -> int:
        if version > VERSION:
            raise ValueError("is that of a newer release: upgrade chat-sessions")
        return version


def read_conversations(file: BinaryIO, settings: Settings, owner: str | None) -> Iterator[Imported]:
    """`owner` takes the place of each record's own."""
    templates = Templates(settings.template_dir)
    # What a server has stored comes back, whichever limits it ran with.
    unlimited = replace(settings, **dict.fromkeys(_LIMITS, sys.maxsize))  # type: ignore[arg-type]
    for line, value in _values(file):
        try:
            body = {"messages": value} if isinstance(value, list) else value
            is_export = isinstance(body, dict) and "version" in body
            record = _Record.parse(body, unlimited if is_export else settings)
            yield _imported(f"Line {line}", record, templates, settings, owner)
        except SessionsError as error:
            # It may name one of the file's keys, which must not steer the terminal.
            problem = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(error))
            problem = problem.replace("The body", "a conversation")
            raise StartError(f"Line {line}: {problem}") from None


def _imported(
    place: str, record: _Record, templates: Templates, settings: Settings, owner: str | None
) -> Imported:
    messages = [message.stored(n) for n, message in enumerate(record.messages)]
    positions = [message.position for message in messages]
    if positions != sorted(set(positions)):
        raise InvalidRequest("the positions of its messages should rise.")
    if record.system:
        messages.insert(0, Message("system", record.system, position=min(positions, default=0) - 1))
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
    )
    return Imported(
        place, ConversationId(uuid, owner or record.owner or DEFAULT_OWNER), conversation, messages
    )


def _format_of(record: _Record, templates: Templates, settings: Settings) -> Format:
    if record.format is None:
        return templates.get(record.template or settings.template)
    if record.format.affixes:
        return Format(record.format.template, record.format.affixes.stored())
    if record.format.template == MODEL:
        return Format(MODEL)
    return templates.get(record.format.template)


def _values(file: BinaryIO) -> Iterator[tuple[int, Any]]:
    """Each record with its line. JSON Lines are read one by one, and any other JSON whole."""
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    encoding = json.detect_encoding(buffered.peek(4)[:4])
    lines = io.TextIOWrapper(buffered, encoding, errors="surrogateescape")
    filled = ((n, line) for n, line in enumerate(lines, 1) if line.strip("\ufeff \t\n"))
    for earlier, (number, line) in enumerate(filled):
        line = line.lstrip("\ufeff")
        try:
            yield from list(_in_text(line, number))
        except StartError:
            # Only a file's first line opens a longer value. A later one was cut short.
            if earlier or not re.fullmatch(r"\s*\[\s*{.*|.*[\[{,]\s*", line, re.S):
                raise
            yield from _in_text(line + lines.read(), number)


def _in_text(text: str, first_line: int) -> Iterator[tuple[int, Any]]:
    """The records of some JSON values, of which a list may be one record's messages."""
    decode, line, counted = json.JSONDecoder(strict=False).raw_decode, first_line, 0

    def skip(at: int) -> int:
        return _SPACE.match(text, at).end()  # type: ignore[union-attr]

    def value_at(at: int) -> tuple[int, Any, int]:
        nonlocal line, counted
        line, counted = line + text.count("\n", counted, at), at
        value, end = decode(text, at)
        return line, whole_characters(value, text[at:end]), skip(end)

    if foreign := re.search("[\udc80-\udcff]", text):
        line += text.count("\n", 0, foreign.start())
        raise StartError(f"Line {line} is not UTF-8 text. Save the file as UTF-8.")
    at = skip(0)
    try:
        while at < len(text):
            if text[at] == "[" and _is_record(decode, text, skip(at + 1)):
                at = skip(at + 1)
                while not text.startswith("]", at):
                    line, value, at = value_at(at)
                    yield line, value
                    at = skip(at + text.startswith(",", at))
                at = skip(at + 1)
            else:
                line, value, at = value_at(at)
                yield line, value
    except json.JSONDecodeError as error:
        line = first_line + text.count("\n", 0, min(error.pos, len(text.rstrip()) - 1))
        raise StartError(f"Line {line} is not valid JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise StartError(f"Line {line} is nested too deep, or has too long a number.") from None


def _is_record(decode: Any, text: str, at: int) -> bool:
    first = None if text.startswith("]", at) else decode(text, at)[0]
    return not (isinstance(first, dict) and {"role", "from"} & set(map(str.lower, first)))
