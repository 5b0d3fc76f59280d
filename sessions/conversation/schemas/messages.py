"""Messages and uuids as they arrive, in a request or in a file."""

import json
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
)

from sessions.conversation.records import Message, Role
from sessions.conversation.schemas.tools import CallBody
from sessions.errors import Unsupported
from sessions.validation import Fields, fold_case, limits

_TEXT_PARTS = ("text", "input_text", "output_text")


def _uuid(value: object, info: ValidationInfo) -> str | int:
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError("should be a non-empty string or an integer")
    if len(str(value)) > (limit := limits(info).max_uuid_length):
        raise ValueError(f"should have at most {limit} characters")
    return value


def _metadata(value: object, info: ValidationInfo) -> object:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except ValueError:
        raise ValueError("should hold finite numbers only") from None
    if len(text.encode()) > (limit := limits(info).max_metadata_bytes):
        raise ValueError(f"should be at most {limit} bytes of JSON")
    return value


def _joined_parts(value: object, info: ValidationInfo) -> object:
    if not isinstance(value, list):
        return value
    texts = []
    for part in value:
        if isinstance(part, dict) and fold_case(part.get("type") or "text") not in _TEXT_PARTS:
            problem = f"Only text is supported. Remove the other parts from {info.field_name}."
            raise Unsupported(problem, field=info.field_name)
        texts.append(part.get("text") if isinstance(part, dict) else part)
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('should be text, or a list of {"type": "text", "text": ...} parts')
    return "".join(map(str, texts))


def _role(value: object) -> object:
    return "system" if fold_case(value) == "developer" else fold_case(value)


Uuid = Annotated[str | int, PlainValidator(_uuid, json_schema_input_type=str | int)]
Metadata = Annotated[Any, AfterValidator(_metadata)]
Text = Annotated[
    str, BeforeValidator(_joined_parts, json_schema_input_type=str | list[dict[str, str]])
]


class MessageBody(Fields):
    role: Annotated[Role, BeforeValidator(_role)]
    content: Text = Field("", validation_alias=AliasChoices("content", "value"))
    name: str | None = None
    metadata: Metadata = None
    tool_calls: list[CallBody] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    reasoning: str | None = Field(
        None, validation_alias=AliasChoices("reasoning", "reasoning_content")
    )

    def message(self) -> Message:
        return Message(
            self.role,
            self.content,
            self.name,
            tool_calls=[each.call() for each in self.tool_calls] or None,
            tool_call_id=self.tool_call_id,
            metadata=self.metadata,
            reasoning=self.reasoning,
        )


def _not_too_many(value: object, info: ValidationInfo) -> object:
    if isinstance(value, list) and len(value) > (limit := limits(info).max_messages):
        raise ValueError(f"has {len(value)} entries, and the limit is {limit}")
    return value


FEW_ENOUGH = BeforeValidator(_not_too_many)
Messages = Annotated[list[MessageBody], Field(fail_fast=True), FEW_ENOUGH]
