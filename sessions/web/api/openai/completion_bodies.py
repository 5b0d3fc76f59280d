"""The request bodies of OpenAI's text and chat completions, and what all its bodies share."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from sessions.errors import InvalidRequest, Unsupported
from sessions.params.sampling import (
    CompletionCount,
    Count,
    SamplingFields,
    SamplingParams,
    TopCount,
)
from sessions.params.types import Schema
from sessions.params.validation import Fields, Integer, aliases, fold_case, limits
from sessions.prompt.builder import Chat
from sessions.prompt.context_window import Prompt
from sessions.prompt.tools.syntax import leniently
from sessions.reply.plan import Profile
from sessions.schemas.messages import Messages
from sessions.schemas.tools import ToolFields
from sessions.web.api.openai.thinking import OpenAIThinking


def unsupported(advice: str, *allowed: object) -> AfterValidator:
    """Reject any value but `allowed`, for a field that cannot safely be ignored."""

    def check(value: object, info: ValidationInfo) -> object:
        if value not in allowed:
            raise Unsupported(
                f"{info.field_name} is not supported. {advice}", field=info.field_name
            )
        return value

    return AfterValidator(check)


UnsupportedField = Annotated[Any, unsupported("Leave it out.")]


class TextFormat(Fields):
    """The requested output format: text, any JSON object, or JSON that matches a schema.

    Completions nest the details under `json_schema`. The Responses API puts them beside `type`.
    """

    type: Annotated[Literal["text", "json_object", "json_schema"], BeforeValidator(fold_case)]
    name: str = "response"
    description: str | None = None
    schema_: Schema | None = Field(None, validation_alias=AliasChoices("schema"))
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return {"type": body} if isinstance(body, str) else body
        inner = next((v for key, v in body.items() if key.lower() == "json_schema"), None)
        return inner | body if isinstance(inner, dict) else body

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and not isinstance(self.schema_, dict):
            raise ValueError('should have a JSON Schema in "schema"')
        return self

    def constraint(self) -> dict[str, Any]:
        """The sampling parameters that enforce this format."""
        if self.type == "text":
            return {}
        schema = self.schema_ if isinstance(self.schema_, dict) else {"type": "object"}
        return {"json_schema": schema if self.strict else leniently(schema)}


PLAIN_TEXT = TextFormat.model_construct(type="text")


def _not_zero(count: int) -> int:
    if count == 0:
        raise ValueError("should be at least 1, or left out for no limit")
    return count


_LENGTH_NAMES = (
    "max_output_tokens",
    "max_completion_tokens",
    "max_tokens",
    "max_new_tokens",
    "max_length",
)


class OpenAIBody(SamplingFields):
    """The fields that OpenAI's completions and responses have in common."""

    max_length: Annotated[Count, AfterValidator(_not_zero)] = aliases(-1, *_LENGTH_NAMES)
    repetition_range: Count = aliases(0, "repetition_range", "last_n_tokens")
    response_format: TextFormat = PLAIN_TEXT
    moderation: UnsupportedField = None

    @property
    def format(self) -> TextFormat:
        return self.response_format

    def sampling_params(self) -> SamplingParams:
        format_constraint = self.format.constraint()
        if format_constraint and self.constraint:
            raise InvalidRequest.about(self.constraint, "and a JSON format exclude each other.")
        return super().sampling_params().replace(**format_constraint)


class _StreamOptions(Fields):
    include_usage: bool = False


class ChoicesBody(OpenAIBody):
    """The fields that text completions and chat completions have in common."""

    n: CompletionCount = 1
    stream_options: _StreamOptions = _StreamOptions()

    def sampling_params(self) -> SamplingParams:
        return super().sampling_params().replace(n=self.n)


def _parse_prompts(value: Any) -> list[str | list[int]]:
    def is_ids(each: object) -> bool:
        return isinstance(each, list) and {*map(type, each)} <= {int}

    prompts = value if isinstance(value, list) and not is_ids(value) else [value]
    if not all(isinstance(each, str) or is_ids(each) for each in prompts):
        raise ValueError("should be a text, a list of token ids, or a list of those")
    if not all(prompts):
        raise ValueError("should not be empty")
    return prompts


class TextCompletionBody(ChoicesBody):
    """The body of /v1/completions."""

    prompt: Annotated[
        list[str | list[int]],
        PlainValidator(
            _parse_prompts, json_schema_input_type=str | list[int] | list[str | list[int]]
        ),
    ]
    max_length: Count = aliases(-1, *_LENGTH_NAMES)
    echo: bool = False
    suffix: Annotated[str, unsupported("Write the model's own infill tokens in prompt.", "")] = ""
    best_of: Integer = 1

    @model_validator(mode="after")
    def _check_completion_count(self, info: ValidationInfo) -> Self:
        if self.best_of > self.n:
            problem = "best_of is not supported. Ask for n completions with logprobs, and choose."
            raise Unsupported(problem, field="best_of")
        if (count := len(self.prompt) * self.n) > (limit := limits(info).max_completions):
            problem = f"prompt and n make {count} completions, and the limit is {limit}."
            raise InvalidRequest(f"{problem} Send fewer at once.", field="prompt")
        return self

    def sampling_params(self) -> SamplingParams:
        params = super().sampling_params().replace(echo=self.echo)
        # The engine always samples a token, which the formatter then removes.
        return params.replace(max_length=1) if self.max_length == 0 else params

    def to_prompt(self, profile: Profile, params: SamplingParams) -> list[Prompt]:
        prompts = profile.prompts
        return [
            prompts.for_text(each) if isinstance(each, str) else prompts.for_tokens(each)
            for each in self.prompt
        ]


def _bool_as_count(value: object) -> object:
    """Accept OpenAI's boolean `logprobs` as well as the native count of top logprobs."""
    return {"true": 0, "false": None}.get(str(value).strip().lower(), value)


class ChatCompletionBody(ChoicesBody, ToolFields, OpenAIThinking):
    """The body of /v1/chat/completions."""

    messages: Annotated[Messages, Field(min_length=1)]
    logprobs: Annotated[
        TopCount | None, BeforeValidator(_bool_as_count, json_schema_input_type=bool | int)
    ] = None
    top_logprobs: TopCount = 0
    continue_final_message: bool = False
    functions: Annotated[Any, unsupported("Use tools.", [])] = None
    modalities: Annotated[Any, unsupported("Replies are text only.", [], ["text"])] = None
    audio: UnsupportedField = None
    web_search_options: UnsupportedField = None

    @model_validator(mode="after")
    def _has_a_reply_to_continue(self) -> Self:
        last = self.messages[-1]
        if self.continue_final_message and (last.role != "assistant" or last.tool_calls):
            problem = "needs a last message from the assistant, without tool calls."
            raise InvalidRequest.about("continue_final_message", problem)
        return self

    def sampling_params(self) -> SamplingParams:
        return super().sampling_params().replace(logprobs=self.top_logprobs or self.logprobs)

    def to_prompt(self, profile: Profile, params: SamplingParams) -> Chat:
        messages = [each.message() for each in self.messages]
        return Chat(messages, self.tool_options(), continues=self.continue_final_message)
