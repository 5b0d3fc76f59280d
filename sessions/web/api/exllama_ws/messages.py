"""The request and reply messages of ExLlamaV2's websocket protocol."""

import json
import math
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator

from sessions.config.settings import Settings
from sessions.engine.base import Finished
from sessions.errors import SessionsError, TooLarge
from sessions.params.sampling import (
    Amount,
    Count,
    Fraction,
    Penalty,
    SamplingFields,
    SamplingParams,
)
from sessions.params.types import MAX_BIASED_TOKENS, token_ids
from sessions.params.validation import Fields, Integer, Number, as_list, at_most, fold_case
from sessions.web.api.profiles import EXLLAMA_WEBSOCKET

Json = dict[str, Any]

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

    def sampling_params(self, settings: Settings) -> SamplingParams:
        stops = SamplingFields.parse({"stop_conditions": self.stop_conditions}, settings)
        return stops.sampling_params().replace(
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
    return _final_message("", "error") | EXLLAMA_WEBSOCKET.error_body(error)


def _final_message(text: str, reason: str) -> Json:
    return {"response_type": "full", "chunk": "", "response": text, "stop_reason": reason}
