"""llama-server's request bodies: its names, its defaults and what its values mean."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, AliasChoices, Field, field_validator

from sessions.engine.generation import SamplingParams
from sessions.sampling_params import (
    LLAMA_SAMPLERS,
    MOST_LOGPROBS,
    SAMPLERS,
    CompletionCount,
    Count,
    SamplingFields,
    sampler_name,
)
from sessions.validation import Fields, Integer, Number
from sessions.web.api.tokenize import Ids, Parts

_RANDOM_SEED = 2**32 - 1
_LETTERS = {
    **{"e": "penalties", "d": "dry", "s": "top_n_sigma", "k": "top_k", "f": "tfs_z"},
    **{"y": "typ_p", "p": "top_p", "m": "min_p", "x": "xtc", "t": "temperature"},
}
_SPELLINGS = {spelling: name for name in SAMPLERS for spelling in (name, name.replace("_", ""))}
_DEFAULTS = {
    **{"max_length": -1, "temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
    **{"typical": 1.0, "top_n_sigma": -1.0, "seed": _RANDOM_SEED, "logprobs": 0},
    **{"repetition_penalty": 1.0, "repetition_range": 64, "dry_penalty_last_n": 64},
    "samplers": LLAMA_SAMPLERS,
}
_OWN_NAMES = {
    **{"max_length": "n_predict", "typical": "typical_p", "logprobs": "n_probs"},
    **{"repetition_penalty": "repeat_penalty", "repetition_range": "repeat_last_n"},
}

_Unsigned = AfterValidator(lambda value: max(value, 0))
_DefaultBelowOne = AfterValidator(lambda value: value if value >= 1 else None)
_Share = Annotated[Number, AfterValidator(lambda value: min(max(value, 1e-9), 1))]
"""At 0 one token is left, where the native field would be off."""


def _named(*names: str, default: object = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class CompletionBody(SamplingFields):
    prompt: Parts
    model: str | None = None
    n: CompletionCount = _named("n_cmpl", "n", default=1)
    return_tokens: bool = False
    post_sampling_probs: bool = False

    max_length: Annotated[Integer, Field(ge=-2, lt=2**63)] | None = _named(
        "n_predict", "max_completion_tokens", "max_tokens", "max_new_tokens", "max_length"
    )
    logprobs: Annotated[int, Field(le=MOST_LOGPROBS), _Unsigned] | None = _named(
        "n_probs", "logprobs"
    )
    temperature: Annotated[Number, Field(le=1e6), _Unsigned] | None = None
    top_k: Annotated[Integer, Field(lt=2**63), _Unsigned] | None = None
    top_p: _Share | None = None
    typical: _Share | None = _named("typical_p", "typical")
    repetition_penalty: Annotated[Number, Field(ge=0.01, le=100)] | None = _named(
        "repeat_penalty", "repetition_penalty"
    )
    repetition_range: Count | None = _named("repeat_last_n")
    dry_base: Annotated[Number, Field(le=100), _DefaultBelowOne] | None = None

    def translated(self) -> dict[str, Any]:
        """The fields of a `SamplingParams`."""
        values = _DEFAULTS | self.given()
        if values["repetition_range"] == 0:
            values |= {"repetition_penalty": 1.0, "presence_penalty": 0, "frequency_penalty": 0}
        return values | {
            "max_length": values["max_length"] or 1,  # It samples before it looks at its budget.
            "logprobs": values["logprobs"] or None,
            "seed": -1 if values["seed"] == _RANDOM_SEED else values["seed"],
            "n": self.n,
            "post_sampling_probs": self.post_sampling_probs,
            "penalize_prompt": True,
        }

    def shown(self) -> dict[str, Any]:
        """The settings that hold, as replies and /props list them."""
        native = SamplingParams()
        values = {name: getattr(native, name) for name in SamplingFields.model_fields}
        values |= _DEFAULTS | self.given() | {"post_sampling_probs": self.post_sampling_probs}
        del values["logit_bias"], values["lora"]  # Its own have other shapes.
        return {_OWN_NAMES.get(name, name): value for name, value in values.items()}

    @field_validator("samplers", mode="plain", json_schema_input_type=list[str] | str)
    @classmethod
    def _sampler_names(cls, value: Any) -> list[str]:
        """Unknown names are skipped."""
        if isinstance(value, str):
            is_letters = {*value} <= {*_LETTERS, "a", "i"}
            value = [*map(_LETTERS.get, value)] if is_letters else re.split("[;,]", value)
        if not isinstance(value, list):
            raise ValueError("should be a list of names")
        names = dict.fromkeys(_SPELLINGS.get(sampler_name(name)) for name in value)
        return [name for name in names if name]

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, value: Any) -> Any:
        """A list without a token id is a list of prompts."""
        if not isinstance(value, list) or not value or int in map(type, value):
            return value
        if len(value) > 1:
            raise ValueError(f"is a list of {len(value)} prompts. Send each in its own request")
        return value[0]

    @field_validator("lora", mode="before")
    @classmethod
    def _adapter_name(cls, value: Any) -> Any:
        if value and isinstance(value, list):
            raise ValueError("should be an adapter's name from /v1/models, not ids and scales")
        return None if value == [] else value


class TokenizeBody(Fields):
    content: Parts = []  # noqa: RUF012
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Fields):
    tokens: Ids = []  # noqa: RUF012
