"""The request bodies of Ollama's API, translated into messages and sampling parameters."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator, field_validator

from sessions.errors import InvalidRequest
from sessions.params.sampling import RepetitionPenalty, SamplingFields, SamplingParams, TopCount
from sessions.params.template import Think
from sessions.params.types import Schema
from sessions.params.validation import Fields, Integer, aliases, fold_case, whole_characters
from sessions.prompt.builder import Chat, ends_in_open_reply
from sessions.prompt.context_window import Prompt
from sessions.prompt.tools.syntax import leniently
from sessions.records import Json, Message
from sessions.reply.plan import Profile
from sessions.schemas.messages import MESSAGE_COUNT_LIMIT, MessageBody
from sessions.schemas.pictures import Pictures
from sessions.schemas.tools import ToolFields
from sessions.web.api.openai.completion_bodies import unsupported

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_AMOUNT = r"(\d{1,18}(?:\.\d*)?) ?([nuµm]s|[smh]|$)"


def _seconds(value: object) -> float:
    """A number, or a duration as Go writes it. A negative one never ends."""
    text = str(value).strip().lower()
    if not re.fullmatch(f"-?({_AMOUNT})+", text):
        raise ValueError("should be seconds, or a duration such as 5m or 1h30m")
    seconds = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT, text))
    return math.inf if text.startswith("-") and seconds else seconds


class ModelBody(Fields):
    """Names a model."""

    model: str = aliases("", "model", "name")
    keep_alive: Annotated[
        float | None, PlainValidator(_seconds, json_schema_input_type=float | str)
    ] = None


class _Options(SamplingFields):
    """Options about loading, such as `num_gpu`, are ignored."""

    max_length: Annotated[Integer, Field(lt=2**63)] = aliases(-1, "num_predict")
    repetition_penalty: RepetitionPenalty = aliases(1.0, "repeat_penalty")
    repeat_last_n: Annotated[Integer, Field(lt=2**63)] | None = None
    num_ctx: Integer = 0

    def sampling_params(self) -> SamplingParams:
        params = super().sampling_params()
        if "max_length" in params.model_fields_set and self.max_length <= 0:
            params = params.replace(max_length=-1)
        if self.repeat_last_n == 0:
            return params.replace(repetition_penalty=1.0)
        if self.repeat_last_n is None:  # Ollama's default, for which its users chose their penalty.
            is_chosen = "repetition_penalty" in params.model_fields_set
            return params.replace(repetition_range=64) if is_chosen else params
        return params.replace(repetition_range=max(self.repeat_last_n, 0))


def _format_as_schema(value: object) -> object:
    return {"type": "object"} if fold_case(value) == "json" else value


class ReplyBody(ModelBody):
    """What /api/chat and /api/generate have in common."""

    options: _Options = _Options()
    format: Annotated[Schema, BeforeValidator(_format_as_schema)] = ""
    think: Think = None
    stream: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0

    @property
    def only_loads(self) -> bool:
        """With nothing to answer, a request loads or unloads its model."""
        raise NotImplementedError

    def sampling_params(self) -> SamplingParams:
        logprobs = self.top_logprobs if self.logprobs else None
        params = self.options.sampling_params().replace(stream=self.stream, logprobs=logprobs)
        if isinstance(self.format, dict):
            params = params.replace(json_schema=leniently(self.format))
        return params if self.think is None else params.replace(think=self.think)

    def _chat(self, messages: Sequence[Message]) -> Chat:
        window = max(self.options.num_ctx, 0)
        return Chat(messages, truncate=True, continues=ends_in_open_reply(messages), window=window)


class _Message(MessageBody):
    reasoning: str | None = aliases(None, "thinking")
    tool_name: str = ""


class ChatBody(ReplyBody, ToolFields):
    """The body of /api/chat."""

    messages: Annotated[list[_Message], Field(fail_fast=True), MESSAGE_COUNT_LIMIT] = []  # noqa: RUF012

    @field_validator("tools", mode="before")
    @classmethod
    def _split_types(cls, tools: Any) -> Any:
        """Ollama's Python package writes a parameter's two types as "string, integer"."""
        for tool in tools if isinstance(tools, list) else ():
            match tool:
                case {"function": {"parameters": {"properties": dict(properties)}}}:
                    for each in properties.values():
                        if isinstance(each, dict) and ", " in str(each.get("type")):
                            each["type"] = sorted(re.findall(r"\w+", str(each["type"])))
        return tools

    @property
    def only_loads(self) -> bool:
        return not self.messages

    def to_prompt(self, profile: Profile, params: SamplingParams) -> Chat:
        chat = self._chat(list(_with_call_ids(self.messages)))
        return chat._replace(tool_options=self.tool_options())


def _with_call_ids(given: Sequence[_Message]) -> Iterator[Message]:
    """Most clients send no ids. These are the same in each request, which keeps the cache."""
    unanswered: list[Json] = []
    for position, body in enumerate(given):
        message = body.message()
        if body.tool_calls:
            numbered = enumerate(body.tool_calls)
            calls: list[Json] = [
                {**c.call(), "id": c.id or f"{position:05}{n:04}"} for n, c in numbered
            ]
            message, unanswered = message._replace(tool_calls=calls), list(calls)
        elif message.role == "tool" and unanswered:
            name = body.tool_name or body.name
            call = min(
                unanswered,
                key=lambda call: (
                    call["id"] != body.tool_call_id,
                    call["function"]["name"] != name,
                ),
            )
            unanswered.remove(call)
            message = message._replace(tool_call_id=call["id"], name=None)
        yield message


class GenerateBody(ReplyBody):
    """The body of /api/generate."""

    prompt: str = ""
    system: str = ""
    images: Pictures = []  # noqa: RUF012
    raw: bool = False
    context: list[int] = Field([], fail_fast=True, description="That of the previous reply.")
    suffix: Annotated[str, unsupported("Write the model's infill tokens in a raw prompt.", "")] = ""
    template: Annotated[str, unsupported("Send a raw prompt instead.", "")] = ""

    @property
    def only_loads(self) -> bool:
        return not (self.prompt or self.images)

    def to_prompt(self, profile: Profile, params: SamplingParams) -> Chat | list[Prompt]:
        if not self.raw:
            system = [Message("system", self.system)] if self.system else []
            query = Message("user", self.prompt, images=self.images or ())
            texts = enumerate(self._earlier())
            earlier = [Message("assistant" if n % 2 else "user", text) for n, text in texts]
            return self._chat([*system, *earlier, query])
        if self.images or self.system or self.context:
            raise InvalidRequest.about("raw", "takes no images, system or context.")
        return [profile.prompts.for_text(self.prompt)]

    def next_context(self, answer: str, dropped: int) -> list[int]:
        """Clients only send it back, so it spells the texts, which suit any template."""
        texts = [*self._earlier()[dropped:], self.prompt, answer]
        return list(json.dumps(texts, ensure_ascii=False).encode())

    def _earlier(self) -> list[str]:
        try:
            texts = json.loads(whole_characters(bytes(self.context).decode() or "[]"))
        except (ValueError, RecursionError):
            texts = None
        if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
            raise InvalidRequest.about("context", "is not from this service. Start without it.")
        return texts
