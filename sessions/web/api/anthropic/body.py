"""The body of /v1/messages, translated into messages and sampling parameters."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from sessions.errors import Unsupported
from sessions.params.sampling import Count, SamplingParams, ThinkingFields
from sessions.params.template import EFFORTS
from sessions.params.validation import Fields, Integer, aliases, fold_case
from sessions.prompt.builder import Chat, ends_in_open_reply
from sessions.prompt.tools.syntax import new_call
from sessions.records import Message
from sessions.reply.plan import Profile
from sessions.schemas.messages import MESSAGE_COUNT_LIMIT, Text
from sessions.schemas.pictures import Pictures, with_pictures_apart
from sessions.schemas.tools import Arguments, ToolFields, ToolName
from sessions.web.api.openai.completion_bodies import PLAIN_TEXT, TextFormat

# Some clients start the system prompt with this, and change it in each request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: ?\w+=[^;\n]*;)*\s*")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class _WithPictures(Fields):
    images: Pictures = []  # noqa: RUF012

    @model_validator(mode="before")
    @classmethod
    def _lift_pictures(cls, body: Any) -> Any:
        return with_pictures_apart(body, "content")


class _Block(_WithPictures):
    """The fields of all types of content block."""

    type: Annotated[
        Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"],
        BeforeValidator(fold_case),
    ]
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: ToolName = "tool"
    input: Arguments = "{}"
    tool_use_id: str | None = None
    content: Text = ""
    is_error: bool = False

    @model_validator(mode="before")
    @classmethod
    def _document_as_text(cls, body: Any) -> Any:
        match body:
            case {"type": "document", "source": {"type": "text", "data": text}}:
                return {"type": "text", "text": text}
        return body

    def result(self) -> Message:
        text = f"Error: {self.content}" if self.is_error else self.content
        return Message("tool", text, tool_call_id=self.tool_use_id, images=self.images or ())


def _as_blocks(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


_Blocks = Annotated[
    list[_Block],
    Field(fail_fast=True),
    MESSAGE_COUNT_LIMIT,
    BeforeValidator(_as_blocks, json_schema_input_type=str | list[dict[str, Any]]),
]


class _Turn(_WithPictures):
    role: Annotated[Literal["user", "assistant", "system"], BeforeValidator(fold_case)]
    content: _Blocks

    def messages(self) -> Iterator[Message]:
        """Tool results are messages of their own here."""
        results = [block.result() for block in self.content if block.type == "tool_result"]
        yield from results
        uses = (block for block in self.content if block.type == "tool_use")
        message = Message(
            self.role,
            "\n\n".join(block.text for block in self.content if block.text),
            tool_calls=[new_call(use.name, use.input, use.id) for use in uses] or None,
            reasoning="".join(block.thinking for block in self.content) or None,
            images=self.images or (),
        )
        if message.content or message.images or not results:
            yield message


class _Thinking(Fields):
    type: Annotated[str, BeforeValidator(fold_case)] = "disabled"
    budget_tokens: Count = -1


class _OutputConfig(Fields):
    format: TextFormat = PLAIN_TEXT
    effort: str = ""


class MessagesBody(ThinkingFields, ToolFields):
    """The body of /v1/messages and of its token count."""

    messages: Annotated[list[_Turn], Field(min_length=1, fail_fast=True), MESSAGE_COUNT_LIMIT]
    system: _Blocks = []  # noqa: RUF012
    max_length: Annotated[Integer, Field(ge=1, lt=2**63)] = aliases(-1, "max_tokens")
    stop: list[str] = aliases([], "stop_sequences")
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()

    @model_validator(mode="before")
    @classmethod
    def _translate_tool_choice(cls, body: Any) -> Any:
        if not (isinstance(body, dict) and isinstance(choice := body.get("tool_choice"), dict)):
            return body
        for tool in filter(
            _is_hosted, tools if isinstance(tools := body.get("tools"), list) else ()
        ):
            if tool.get("name") == choice.get("name", ""):
                raise Unsupported(
                    f"Only Anthropic can run the tool {choice['name']}.", field="tools"
                )
        return body | {
            "tool_choice": _TOOL_CHOICES.get(str(choice.get("type")), {"name": choice.get("name")}),
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
        }

    @field_validator("tools", mode="before")
    @classmethod
    def _translate_tools(cls, tools: Any) -> Any:
        def as_function(tool: object) -> object:
            if not isinstance(tool, dict):
                return tool
            return tool | {"type": "function", "parameters": tool.get("input_schema")}

        is_list = isinstance(tools, list)
        return [as_function(each) for each in tools if not _is_hosted(each)] if is_list else tools

    @property
    def thinks(self) -> bool:
        """Only if asked, as programs take the first block of a reply for its text."""
        return self.thinking.type != "disabled"

    def sampling_params(self) -> SamplingParams:
        effort = self.output_config.effort
        return (
            super()
            .sampling_params()
            .replace(
                think=self.thinks and (effort if effort in EFFORTS else True),
                think_budget=self.thinking.budget_tokens,
                **self.output_config.format.constraint(),
            )
        )

    def to_prompt(self, profile: Profile, params: SamplingParams) -> Chat:
        texts = (_BILLING_LINE.sub("", block.text) for block in self.system)
        system = "\n\n".join(filter(None, texts))
        messages = [Message("system", system)] if system else []
        messages += (message for turn in self.messages for message in turn.messages())
        return Chat(messages, self.tool_options(), continues=ends_in_open_reply(messages))


def _is_hosted(tool: object) -> bool:
    """Such a tool, as `web_search_20250305`, has no schema to show the model."""
    return isinstance(tool, dict) and tool.get("type") not in (None, "custom")
