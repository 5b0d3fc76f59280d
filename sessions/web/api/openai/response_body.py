"""The body of a request for a response, and its input items as messages."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, ValidationInfo

from sessions.conversation.records import Json, Message
from sessions.conversation.schemas.messages import FEW_ENOUGH, MessageBody, Text
from sessions.conversation.schemas.tools import Arguments, ToolFields, ToolName
from sessions.conversation.tools.syntax import new_call
from sessions.errors import InvalidRequest, Unsupported
from sessions.sampling_params import SamplingParams, Texts, TopCount
from sessions.validation import Fields, fold_case
from sessions.web.api.openai.completion_bodies import OpenAIBody, Refused, TextFormat, refused


class _Call(Fields):
    call_id: str
    name: ToolName
    arguments: Arguments = "{}"

    def message(self) -> Message:
        call = new_call(self.name, self.arguments, self.call_id)
        return Message("assistant", "", tool_calls=[call])


class _CallOutput(Fields):
    call_id: str
    output: Text

    def message(self) -> Message:
        return Message("tool", self.output, tool_call_id=self.call_id)


_ITEMS: dict[str, type[MessageBody | _Call | _CallOutput]] = {
    "message": MessageBody,
    "function_call": _Call,
    "function_call_output": _CallOutput,
}


class _Typed(Fields):
    type: Annotated[str, BeforeValidator(fold_case)] = "message"


def _item(value: object, info: ValidationInfo) -> Message | None:
    """None for reasoning, which no prompt repeats."""
    kind = _Typed.model_validate(value).type
    if kind == "reasoning":
        return None
    if kind not in _ITEMS:
        problem = f"input takes only items of these types: {', '.join(_ITEMS)}, reasoning."
        raise Unsupported(problem, field="input")
    return _ITEMS[kind].model_validate(value, context=info.context).message()


def _items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


_Item = Annotated[Message | None, PlainValidator(_item, json_schema_input_type=dict[str, Any])]
_Labels = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class _TextOptions(Fields):
    format: TextFormat | None = None


class ResponseBody(OpenAIBody, ToolFields):
    input: Annotated[
        list[_Item],
        Field(fail_fast=True),
        FEW_ENOUGH,
        BeforeValidator(_items, json_schema_input_type=str | list[dict[str, Any]]),
    ] = []  # noqa: RUF012
    instructions: Text | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Annotated[Literal["auto", "disabled"], BeforeValidator(fold_case)] = "disabled"
    text: _TextOptions = _TextOptions()
    metadata: _Labels = Field({}, max_length=16)
    include: Texts = []  # noqa: RUF012
    top_logprobs: TopCount = 0
    background: Annotated[bool, refused("Stream the response instead.", False)] = False
    conversation: Annotated[Any, refused("Use previous_response_id.")] = None
    prompt: Annotated[Any, refused("Send instructions and input.")] = None
    image: Refused = None

    @property
    def format(self) -> TextFormat:
        return self.text.format or self.response_format

    def sampling_params(self) -> SamplingParams:
        params = super().sampling_params()
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            return params.replace(logprobs=self.top_logprobs)
        return params

    def messages(self) -> list[Message]:
        """A reply's text and each of its calls are items of their own, but one message."""
        messages: list[Message] = []
        for message in filter(None, self.input):
            if message.tool_calls and not message.content and _ends_in_reply(messages):
                calls = [*(messages[-1].tool_calls or ()), *message.tool_calls]
                message = messages.pop()._replace(tool_calls=calls)
            messages.append(message)
        if not (messages or self.previous_response_id):
            raise InvalidRequest("input is required.", field="input")
        return messages

    def shown(self) -> Json:
        """What a response repeats of its request."""
        names = ("instructions", "previous_response_id", "store", "truncation", "metadata")
        more = ("background", "parallel_tool_calls", "top_logprobs")
        choice = "required" if self.tool_choice == "any" else self.tool_choice
        named = {"type": "function", "name": choice[0]}
        described = {"type", "name", "description", "strict"}
        format = self.format.model_dump(include=described) | {"schema": self.format.shape}
        return {name: getattr(self, name) for name in (*names, *more)} | {
            "max_output_tokens": None if self.max_length == -1 else self.max_length,
            "text": {
                "format": format if format["type"] == "json_schema" else {"type": format["type"]}
            },
            "tool_choice": named if isinstance(choice, list) else choice,
            "tools": [{"type": "function", **vars(tool)} for tool in self.tools or ()],
        }


def _ends_in_reply(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1].role == "assistant"


class RetrievalFields(Fields):
    stream: Annotated[bool, refused("A stored response comes whole.", False)] = False
