"""The request and reply messages of ExLlamaV2's websocket protocol."""

import json
import math
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    field_validator,
)

from sessions.config.settings import Settings
from sessions.engine.base import Finished
from sessions.errors import SessionsError, TooLarge
from sessions.params.sampling import (
    DEFAULT_PARAMS,
    Amount,
    Count,
    Fraction,
    Penalty,
    SamplingFields,
    SamplingParams,
)
from sessions.params.types import MAX_BIASED_TOKENS, token_ids
from sessions.params.validation import Fields, Integer, Number, as_list, at_most, fold_case, limits
from sessions.prompt.context_window import Prompt
from sessions.reply.params import ApiDefaults
from sessions.reply.plan import Profile
from sessions.web.api.exllama_ws.trimming import TextTrimmer
from sessions.web.http.api import Api

Json = dict[str, Any]

DEFAULTS = ApiDefaults(SamplingParams(repetition_range=-1, penalize_prompt=True), replace_all=True)
_API = Api(field_names={"stop": "stop_conditions", "logit_bias": "bann_bann"})
_ECHOED = ("action", "request_id", "response_id", "tag")
_STOP_REASONS = {"eos": "eos", "stop": "eos", "length": "num_tokens", "cancelled": "interrupted"}

_TruncateFloat = BeforeValidator(
    lambda n: int(n) if isinstance(n, float) and math.isfinite(n) else n
)
_TokenIds = Annotated[
    list[int], PlainValidator(token_ids), at_most(MAX_BIASED_TOKENS), BeforeValidator(as_list)
]


class Envelope(Fields):
    """The field that every request has: its action."""

    action: Annotated[
        Literal["echo", "estimate_token", "lefttrim_token", "infer", "stop"],
        BeforeValidator(fold_case),
    ]


class EstimateMessage(Fields):
    """An `estimate_token` request, which counts a text's tokens."""

    text: str


class TrimMessage(Fields):
    """A `lefttrim_token` request, which keeps a text's last tokens."""

    text: str
    trimmed_length: Annotated[Integer, Field(ge=0), _TruncateFloat]


class InferMessage(Fields):
    """An `infer` request, with ExLlamaV2's parameter names and defaults."""

    text: str
    max_new_tokens: Annotated[Integer, Field(ge=1)]
    stream: bool
    stream_full: bool = False
    custom_bos: str = Field("", validation_alias=AliasChoices("custombos", "custom_bos"))
    token_healing: bool = False
    stop_conditions: Any = None
    bann_bann: _TokenIds = Field([], description="Token ids that are never sampled.")
    temperature: Amount = 0.9
    top_k: Annotated[Count, _TruncateFloat] = 100
    top_p: Fraction = 0.8
    top_a: Fraction = 0
    min_p: Fraction = 0
    typical: Fraction = 0
    skew: Penalty = 0
    rep_pen: Annotated[Number, Field(ge=0.01, le=100)] = 1.05
    freq_pen: Penalty = 0
    pres_pen: Penalty = 0

    @field_validator("stop_conditions")
    @classmethod
    def _parse_stops(cls, value: Any, info: ValidationInfo) -> Any:
        return SamplingFields.parse({"stop_conditions": value}, limits(info)).stop

    def to_prompt(self, profile: Profile, params: SamplingParams) -> list[Prompt]:
        return [TextTrimmer(profile.info).prompt(self.custom_bos, self.text, self.max_new_tokens)]

    def sampling_params(self) -> SamplingParams:
        return DEFAULT_PARAMS.replace(
            stop=self.stop_conditions or (),
            max_length=self.max_new_tokens,
            stream=self.stream,
            token_healing=self.token_healing,
            temperature=self.temperature if self.temperature >= 0.01 else 0,
            top_k=self.top_k,
            top_p=self.top_p,
            top_a=self.top_a,
            min_p=self.min_p if self.min_p < 1 else 0,
            typical=self.typical,
            skew=self.skew,
            repetition_penalty=self.rep_pen,
            frequency_penalty=self.freq_pen,
            presence_penalty=self.pres_pen,
            logit_bias=dict.fromkeys(self.bann_bann, False),
        )


def echoed(body: Json, settings: Settings) -> Json:
    """The request's fields that each reply repeats unchanged."""
    head = {key.lower(): value for key, value in body.items() if key.lower() in _ECHOED}
    if len(json.dumps(head)) > (limit := max(settings.max_metadata_bytes, 1024)):
        raise TooLarge(f"action, request_id, response_id and tag are over {limit} bytes together.")
    return head


def chunk(text: str) -> Json:
    return {"response_type": "chunk", "chunk": text}


def full(finished: Finished) -> Json:
    return _final_message(finished.text, _STOP_REASONS[finished.reason])


def failure(error: SessionsError) -> Json:
    """An error in the form of an `infer`'s final message, because clients wait for that."""
    return _final_message("", "error") | _API.error_body(error)


def _final_message(text: str, reason: str) -> Json:
    return {"response_type": "full", "chunk": "", "response": text, "stop_reason": reason}
