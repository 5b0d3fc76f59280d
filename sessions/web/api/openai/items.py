"""The JSON of the Responses API's items, as clients send it and as they get it back."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator, ValidationInfo, model_validator

from sessions.conversation.responses.items import Item
from sessions.errors import Unsupported
from sessions.params.validation import Fields, fold_case
from sessions.prompt.tools.syntax import new_call
from sessions.records import Json, Message
from sessions.schemas.messages import MESSAGE_COUNT_LIMIT, MessageBody, Text
from sessions.schemas.pictures import PicturesOrIds, with_pictures_apart
from sessions.schemas.tools import Arguments, ToolName
from sessions.web.api.openai.response_tools import flat_name


class _Message(MessageBody):
    images: PicturesOrIds = []  # noqa: RUF012


class _FunctionCall(Fields):
    call_id: str
    name: ToolName
    namespace: ToolName | None = None
    arguments: Arguments = "{}"
    input: str | None = None
    """In place of `arguments`, in the call of a custom tool."""

    def message(self) -> Message:
        free_text = json.dumps({"input": self.input}, ensure_ascii=False)
        arguments = self.arguments if self.input is None else free_text
        call = new_call(str(flat_name(self.name, self.namespace)), arguments, self.call_id)
        return Message("assistant", "", tool_calls=[call])


class _FunctionCallOutput(Fields):
    call_id: str | None = None
    output: Text
    images: PicturesOrIds = []  # noqa: RUF012

    @model_validator(mode="before")
    @classmethod
    def _lift_pictures(cls, body: Any) -> Any:
        return with_pictures_apart(body, "output")

    def message(self) -> Message:
        return Message("tool", self.output, tool_call_id=self.call_id, images=self.images or ())


class _Reasoning(Fields):
    content: Any = None
    summary: Any = None

    def message(self) -> Message:
        """Only a thought in plain text is kept. OpenAI's own items may be encrypted.

        The Agents SDK puts the whole thought of a chat completion in `summary`.
        """
        return Message("assistant", "", reasoning=_text_of(self.content) or _text_of(self.summary))


def _text_of(parts: object) -> str:
    listed = parts if isinstance(parts, list) else []
    texts = (part.get("text") for part in listed if isinstance(part, dict))
    return "".join(text for text in texts if isinstance(text, str))


class _Reference(Fields):
    id: str


_ITEM_TYPES: dict[str, type[MessageBody | _FunctionCall | _FunctionCallOutput | _Reasoning]] = {
    "message": _Message,
    "function_call": _FunctionCall,
    "function_call_output": _FunctionCallOutput,
    "custom_tool_call": _FunctionCall,
    "custom_tool_call_output": _FunctionCallOutput,
    "reasoning": _Reasoning,
}


class _ItemType(Fields):
    type: Annotated[str, BeforeValidator(fold_case)] = ""


def _parse_item(value: object, info: ValidationInfo) -> Message | str:
    item = _ItemType.model_validate(value)
    is_bare_id = (item.model_extra or {}).keys() == {"id"}
    kind = item.type or ("item_reference" if is_bare_id else "message")
    if kind == "item_reference":
        return _Reference.model_validate(value).id
    if kind not in _ITEM_TYPES:
        types = ", ".join([*_ITEM_TYPES, "item_reference"])
        problem = f"{info.field_name} has an item of the type {kind!r:.80}. It takes: {types}."
        raise Unsupported(problem, field=info.field_name)
    return _ITEM_TYPES[kind].model_validate(value, context=info.context).message()


_Item = Annotated[Message | str, PlainValidator(_parse_item, json_schema_input_type=dict[str, Any])]
InputItems = Annotated[list[_Item], Field(fail_fast=True), MESSAGE_COUNT_LIMIT]
"""Each is a message that holds one part, or the id that an `item_reference` names."""


def item_json(item: Item) -> Json:
    """A stored item. It is valid as input, too."""
    part = item.part
    head = {"id": item.id, "type": item.type}
    if item.type == "reasoning":
        content = {"type": "reasoning_text", "text": part.reasoning}
        return head | {"summary": [], "content": [content]}
    head["status"] = "completed"
    if part.tool_calls:
        [call] = part.tool_calls
        return head | {"call_id": call["id"], **call["function"]}
    text: dict[str, object] = {"type": "input_text", "text": part.content}
    images = [{"type": "input_image", "file_id": p.id, "detail": "auto"} for p in part.images]
    if item.type == "function_call_output":
        output = [*images, text] if images else part.content
        # The native API takes a result without an id, and matches it by its place.
        return head | {"call_id": part.tool_call_id or "", "output": output}
    if part.role == "assistant":
        text |= {"type": "output_text", "annotations": [], "logprobs": []}
    name = {"name": part.name} if part.name else {}
    return head | {"role": part.role, "content": [*images, text], **name}
