"""The request body of the Responses API."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ModelWrapValidatorHandler, PrivateAttr, model_validator

from sessions.errors import InvalidRequest
from sessions.params.sampling import SamplingParams, TopCount
from sessions.params.types import Texts
from sessions.params.validation import MAX_FIELDS, Fields, check_count, fold_case
from sessions.records import Json
from sessions.schemas.messages import Labels, Text, Uuid
from sessions.schemas.tools import AllowedTools, ToolFields
from sessions.web.api.openai.completion_bodies import (
    OpenAIBody,
    TextFormat,
    UnsupportedField,
    unsupported,
)
from sessions.web.api.openai.items import InputItems
from sessions.web.api.openai.response_tools import Origin, as_functions, choice_of_functions
from sessions.web.api.openai.thinking import OpenAIThinking


def _text_as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _id_of(conversation: object) -> object:
    return conversation.get("id", "") if isinstance(conversation, dict) else conversation


class _TextOptions(Fields):
    format: TextFormat | None = None


class _CacheOptions(Fields):
    prewarm: bool = Field(False, description="Only prefill. Nothing is returned or stored.")


class ResponseBody(OpenAIBody, ToolFields, OpenAIThinking):
    """The body of POST /v1/responses."""

    input: Annotated[
        InputItems,
        BeforeValidator(_text_as_items, json_schema_input_type=str | list[dict[str, Any]]),
    ] = []  # noqa: RUF012
    instructions: Text | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Annotated[Literal["auto", "disabled"], BeforeValidator(fold_case)] = "disabled"
    text: _TextOptions = _TextOptions()
    metadata: Labels = {}  # noqa: RUF012
    include: Texts = []  # noqa: RUF012
    top_logprobs: TopCount = 0
    background: Annotated[bool, unsupported("Stream the response instead.", False)] = False
    conversation: Annotated[
        Uuid | None, BeforeValidator(_id_of, json_schema_input_type=str | int | dict[str, str])
    ] = Field(None, description="The uuid of a conversation, in which this is a turn.")
    prompt: Annotated[Any, unsupported("Send instructions and input.")] = None
    image: UnsupportedField = None
    prompt_cache_options: _CacheOptions = _CacheOptions(prewarm=False)

    may_differ_in_retry = ("instructions",)
    _origins: dict[str, Origin] = PrivateAttr({})

    @model_validator(mode="wrap")
    @classmethod
    def _with_only_functions(cls, body: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(body, dict):
            return validate(body)
        changes, functions = {"tool_choice": choice_of_functions(body.get("tool_choice"))}, []
        if isinstance(body.get("tools"), list):
            functions = list(as_functions(check_count(body["tools"], MAX_FIELDS)))
            changes["tools"] = [function for function, _ in functions]
        parsed = validate(body | {name: changes[name] for name in changes.keys() & body})
        parsed._origins = {function["name"]: origin for function, origin in functions if origin}
        return parsed

    def origin_of(self, function: str) -> Origin:
        return self._origins.get(function) or Origin(function)

    @property
    def prewarms(self) -> bool:
        return self.prompt_cache_options.prewarm

    @property
    def is_stored(self) -> bool:
        return self.store and not self.prewarms

    @model_validator(mode="after")
    def _has_one_history(self) -> Self:
        if self.conversation is not None and self.previous_response_id:
            problem = "and previous_response_id exclude each other."
            raise InvalidRequest.about("conversation", problem)
        return self

    @property
    def format(self) -> TextFormat:
        return self.text.format or self.response_format

    def sampling_params(self) -> SamplingParams:
        params = super().sampling_params()
        if self.prewarms:  # The engine always samples a token.
            return params.replace(max_length=1, call_budget=0)
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            return params.replace(logprobs=self.top_logprobs)
        return params

    def echoed_fields(self) -> Json:
        """The request's fields that the response object repeats."""
        conversation = None if self.conversation is None else {"id": str(self.conversation)}
        return {
            "conversation": conversation,
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "store": self.is_stored,
            "truncation": self.truncation,
            "metadata": self.metadata,
            "background": self.background,
            "parallel_tool_calls": self.parallel_tool_calls,
            "top_logprobs": self.top_logprobs,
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


class RetrieveQuery(Fields):
    """The query string of GET /v1/responses/{id}."""

    stream: Annotated[bool, unsupported("A stored response comes whole.", False)] = False
