"""The request body of the Responses API, and the conversion of its input items to messages."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, ValidationInfo

from sessions.conversation.records import Json, Message
from sessions.conversation.schemas.messages import MESSAGE_COUNT_LIMIT, MessageBody, Text
from sessions.conversation.schemas.tools import AllowedTools, Arguments, ToolFields, ToolName
from sessions.conversation.tools.syntax import new_call
from sessions.errors import InvalidRequest, Unsupported
from sessions.param_types import Texts
from sessions.sampling_params import SamplingParams, TopCount
from sessions.validation import Fields, at_most, fold_case
from sessions.web.api.openai.completion_bodies import (
    OpenAIBody,
    TextFormat,
    UnsupportedField,
    unsupported,
)
from sessions.web.api.openai.thinking import OpenAIThinking


class _FunctionCall(Fields):
    call_id: str
    name: ToolName
    arguments: Arguments = "{}"

    def message(self) -> Message:
        call = new_call(self.name, self.arguments, self.call_id)
        return Message("assistant", "", tool_calls=[call])


class _FunctionCallOutput(Fields):
    call_id: str
    output: Text

    def message(self) -> Message:
        return Message("tool", self.output, tool_call_id=self.call_id)


class _Reasoning(Fields):
    content: Any = None

    def message(self) -> Message:
        """Only a thought in plain text is kept. OpenAI's own items may be encrypted."""
        parts = self.content if isinstance(self.content, list) else []
        texts = [part.get("text") for part in parts if isinstance(part, dict)]
        return Message("assistant", "", reasoning="".join(t for t in texts if isinstance(t, str)))


_ITEM_TYPES: dict[str, type[MessageBody | _FunctionCall | _FunctionCallOutput | _Reasoning]] = {
    "message": MessageBody,
    "function_call": _FunctionCall,
    "function_call_output": _FunctionCallOutput,
    "reasoning": _Reasoning,
}


class _ItemType(Fields):
    type: Annotated[str, BeforeValidator(fold_case)] = "message"


def _parse_item(value: object, info: ValidationInfo) -> Message:
    kind = _ItemType.model_validate(value).type
    if kind not in _ITEM_TYPES:
        problem = f"input takes only items of these types: {', '.join(_ITEM_TYPES)}."
        raise Unsupported(problem, field="input")
    return _ITEM_TYPES[kind].model_validate(value, context=info.context).message()


def _text_as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


_Item = Annotated[Message, PlainValidator(_parse_item, json_schema_input_type=dict[str, Any])]
_Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class _TextOptions(Fields):
    format: TextFormat | None = None


class ResponseBody(OpenAIBody, ToolFields, OpenAIThinking):
    """The body of POST /v1/responses."""

    input: Annotated[
        list[_Item],
        Field(fail_fast=True),
        MESSAGE_COUNT_LIMIT,
        BeforeValidator(_text_as_items, json_schema_input_type=str | list[dict[str, Any]]),
    ] = []  # noqa: RUF012
    instructions: Text | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Annotated[Literal["auto", "disabled"], BeforeValidator(fold_case)] = "disabled"
    text: _TextOptions = _TextOptions()
    metadata: Annotated[_Metadata, at_most(16)] = Field({}, max_length=16)
    include: Texts = []  # noqa: RUF012
    top_logprobs: TopCount = 0
    background: Annotated[bool, unsupported("Stream the response instead.", False)] = False
    conversation: Annotated[Any, unsupported("Use previous_response_id.")] = None
    prompt: Annotated[Any, unsupported("Send instructions and input.")] = None
    image: UnsupportedField = None

    @property
    def format(self) -> TextFormat:
        return self.text.format or self.response_format

    def sampling_params(self) -> SamplingParams:
        params = super().sampling_params()
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            return params.replace(logprobs=self.top_logprobs)
        return params

    def messages(self) -> list[Message]:
        """The input as messages. A reply's thought, text and calls become one message."""
        messages: list[Message] = []
        calls: list[Json] = []
        thought = ""
        for message in self.input:
            if message.reasoning is not None and not (message.content or message.tool_calls):
                thought += message.reasoning
                continue
            if message.tool_calls and not message.content and _ends_in_reply(messages):
                if messages[-1].tool_calls is not calls:  # Copy once, not for every call.
                    calls = list(messages[-1].tool_calls or ())
                calls += message.tool_calls
                message = messages.pop()._replace(tool_calls=calls)
            if thought and message.role == "assistant":
                message = message._replace(reasoning=(message.reasoning or "") + thought)
            thought = ""
            messages.append(message)
        if not (messages or self.previous_response_id):
            raise InvalidRequest("input is required.", field="input")
        return messages

    def echoed_fields(self) -> Json:
        """The request's fields that the response object repeats."""
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "store": self.store,
            "truncation": self.truncation,
            "metadata": self.metadata,
            "background": self.background,
            "parallel_tool_calls": self.parallel_tool_calls,
            "top_logprobs": self.top_logprobs,
            "max_output_tokens": None if self.max_length == -1 else self.max_length,
            "text": {"format": self._echoed_format()},
            "tool_choice": self._echoed_tool_choice(),
            "tools": [{"type": "function", **vars(tool)} for tool in self.tools or ()],
        }

    def _echoed_format(self) -> Json:
        if self.format.type != "json_schema":
            return {"type": self.format.type}
        details = self.format.model_dump(include={"type", "name", "description", "strict"})
        return details | {"schema": self.format.schema_}

    def _echoed_tool_choice(self) -> Json | str:
        if isinstance(self.tool_choice, AllowedTools):
            tools = [{"type": "function", "name": tool.name} for tool in self.tool_choice.tools]
            return {"type": "allowed_tools", "mode": self.tool_choice.mode, "tools": tools}
        if isinstance(self.tool_choice, list):
            return {"type": "function", "name": self.tool_choice[0]}
        return "required" if self.tool_choice == "any" else self.tool_choice


def _ends_in_reply(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1].role == "assistant"


class RetrieveQuery(Fields):
    """The query string of GET /v1/responses/{id}."""

    stream: Annotated[bool, unsupported("A stored response comes whole.", False)] = False
