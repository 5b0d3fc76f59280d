"""Validation of messages and conversation uuids, for requests and import files."""

import json
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from sessions.errors import Unsupported
from sessions.params.validation import Fields, at_most, check_count, fold_case, limits
from sessions.records import Message, Role
from sessions.schemas.pictures import Pictures, with_pictures_apart
from sessions.schemas.tools import CallBody

_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")


def _check_uuid(value: object, info: ValidationInfo) -> str | int:
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError("should be a non-empty string or an integer")
    if len(str(value)) > (limit := limits(info).max_uuid_length):
        raise ValueError(f"should have at most {limit} characters")
    return value


def _check_metadata(value: object, info: ValidationInfo) -> object:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except ValueError:
        raise ValueError("should hold finite numbers only") from None
    if len(text.encode()) > (limit := limits(info).max_metadata_bytes):
        raise ValueError(f"should be at most {limit} bytes of JSON")
    return value


def _join_text_parts(value: object, info: ValidationInfo) -> object:
    """Accept OpenAI's list of content parts in place of a string, if all parts are text."""
    if not isinstance(value, list):
        return value
    texts = []
    for part in value:
        if isinstance(part, dict) and fold_case(part.get("type") or "text") not in _TEXT_PART_TYPES:
            problem = "takes only text, and in a message pictures. Remove the other parts."
            raise Unsupported(f"{info.field_name} {problem}", field=info.field_name)
        texts.append(part.get("text", part.get("refusal")) if isinstance(part, dict) else part)
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('should be text, or a list of {"type": "text", "text": ...} parts')
    return "".join(map(str, texts))


def _normalize_role(value: object) -> object:
    role = fold_case(value)
    return "system" if role == "developer" else role


Uuid = Annotated[str | int, PlainValidator(_check_uuid, json_schema_input_type=str | int)]
Speaker = Annotated[
    str, Field(max_length=256, description="A stable id of the person, apart from the shown name.")
]
Metadata = Annotated[Any, AfterValidator(_check_metadata)]
Labels = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
    at_most(16),
]
"""What OpenAI calls the `metadata` of a response or a conversation."""
Text = Annotated[
    str, BeforeValidator(_join_text_parts, json_schema_input_type=str | list[dict[str, str]])
]


class MessageBody(Fields):
    """One message of a conversation."""

    role: Annotated[Role, BeforeValidator(_normalize_role)]
    content: Text = ""
    images: Pictures = []  # noqa: RUF012
    name: str | None = None
    speaker: Speaker | None = None
    metadata: Metadata = None
    pinned: bool = Field(False, description="Keep the message in every prompt.")
    tool_calls: list[CallBody] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    reasoning: str | None = Field(
        None, validation_alias=AliasChoices("reasoning", "reasoning_content")
    )

    @model_validator(mode="before")
    @classmethod
    def _lift_pictures(cls, body: Any) -> Any:
        return with_pictures_apart(body, "content")

    @model_validator(mode="after")
    def _is_no_system_picture(self) -> Self:
        if self.images and self.role == "system":
            raise ValueError("is a system message, which takes no pictures")
        return self

    def message(self) -> Message:
        return Message(
            self.role,
            self.content,
            self.name,
            tool_calls=[tool_call.call() for tool_call in self.tool_calls] or None,
            tool_call_id=self.tool_call_id,
            metadata=self.metadata,
            reasoning=self.reasoning,
            pinned=self.pinned,
            speaker=self.speaker or None,
            images=self.images or (),
        )


def _check_message_count(value: object, info: ValidationInfo) -> object:
    """Tool calls cost as much as messages, so a request may have as many of each."""
    if not isinstance(value, list):
        return value
    check_count(value, limit := limits(info).max_messages)
    if (calls := sum(map(_call_count, value))) > limit:
        raise ValueError(f"has {calls} tool calls, and the limit is {limit}")
    return value


def _call_count(message: object) -> int:
    fields = message.items() if isinstance(message, dict) else ()
    return sum(len(v) for key, v in fields if isinstance(v, list) and key.lower() == "tool_calls")


MESSAGE_COUNT_LIMIT = BeforeValidator(_check_message_count)
Messages = Annotated[list[MessageBody], Field(fail_fast=True), MESSAGE_COUNT_LIMIT]
