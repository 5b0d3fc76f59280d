"""The bodies and query strings of the native routes."""

import json
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    field_validator,
)

from sessions.conversation.conversations import Setup
from sessions.conversation.prompts import Query
from sessions.conversation.records import Message, Overflow, Role
from sessions.errors import Unsupported
from sessions.fields import GenerationFields
from sessions.settings import Settings
from sessions.validation import Fields, Integer, fold_case

LONGEST_PAGE = 1000


def _limits(info: ValidationInfo) -> Settings:
    assert isinstance(info.context, Settings)
    return info.context


def _uuid(value: object, info: ValidationInfo) -> str | int:
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError("should be a non-empty string or an integer")
    if len(str(value)) > (limit := _limits(info).max_uuid_length):
        raise ValueError(f"should have at most {limit} characters")
    return value


def _metadata(value: object, info: ValidationInfo) -> object:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except ValueError:
        raise ValueError("should hold finite numbers only") from None
    if len(text.encode()) > (limit := _limits(info).max_metadata_bytes):
        raise ValueError(f"should be at most {limit} bytes of JSON")
    return value


def _joined_parts(value: object, info: ValidationInfo) -> object:
    if not isinstance(value, list):
        return value
    texts = []
    for part in value:
        if isinstance(part, dict) and fold_case(part.get("type") or "text") != "text":
            problem = f"Only text is supported. Remove the other parts from {info.field_name}."
            raise Unsupported(problem, field=info.field_name)
        texts.append(part.get("text") if isinstance(part, dict) else part)
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('should be text, or a list of {"type": "text", "text": ...} parts')
    return "".join(map(str, texts))


Uuid = Annotated[str | int, PlainValidator(_uuid, json_schema_input_type=str | int)]
Metadata = Annotated[Any, AfterValidator(_metadata)]
Text = Annotated[
    str, BeforeValidator(_joined_parts, json_schema_input_type=str | list[dict[str, str]])
]


class MessageBody(Fields):
    role: Annotated[Role, BeforeValidator(fold_case)]
    content: Text = ""
    name: str | None = None
    metadata: Metadata = None

    def message(self) -> Message:
        return Message(self.role, self.content, self.name, metadata=self.metadata)


class PromptBody(Fields):
    uuid: Uuid | None = None
    messages: Annotated[list[MessageBody], Field(fail_fast=True)] = []  # noqa: RUF012
    prefix: str | None = None
    infix: str | None = Field(None, validation_alias=AliasChoices("infix", "postfix"))
    suffix: str | None = None
    end: str | None = None
    template: str | None = None
    settings: GenerationFields | None = None
    overflow: Annotated[Overflow | None, BeforeValidator(fold_case)] = None
    resume: bool = False

    @field_validator("messages", mode="before")
    @classmethod
    def _not_too_many(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, list) and len(value) > (limit := _limits(info).max_messages):
            raise ValueError(f"has {len(value)} entries, and the limit is {limit}")
        return value

    def setup(self) -> Setup:
        return Setup(
            messages=[message.message() for message in self.messages],
            template=self.template,
            affixes=self.model_dump(
                include={"prefix", "infix", "suffix", "end"}, exclude_none=True
            ),
            settings=self.settings.given() if self.settings else None,
            overflow=self.overflow,
            resume=self.resume,
        )


class PreviewBody(GenerationFields):
    uuid: Uuid | None = None
    query: Text | None = None
    name: str | None = None
    metadata: Metadata = None
    context: str = ""

    def asked(self) -> Query:
        if self.query is None:
            return Query(None, self.context)
        return Query(Message("user", self.query, self.name, metadata=self.metadata), self.context)


class ChatBody(PreviewBody):
    uuid: Uuid


class CompleteBody(GenerationFields):
    query: Text
    add_bos: bool = False
    encode_special: bool = True


class Page(Fields):
    limit: Annotated[Integer, Field(ge=1), AfterValidator(lambda n: min(n, LONGEST_PAGE))] = 100
    cursor: str = ""
