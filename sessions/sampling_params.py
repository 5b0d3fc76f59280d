"""The generation fields as they arrive: in a request, a conversation or the configuration.

Only what was given is kept, so that layers can be merged. `engine.generation` has the defaults.
"""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from sessions.errors import InvalidRequest
from sessions.validation import Fields, Integer, Number, as_list, limits, whole_characters

SAMPLERS = (
    *("penalties", "dry", "top_n_sigma", "temperature"),
    *("top_k", "top_p", "top_a", "min_p", "tfs_z", "typ_p", "xtc"),
)
"""In the default order."""
LLAMA_SAMPLERS = (
    *("penalties", "dry", "top_n_sigma", "top_k", "tfs_z", "top_a"),
    *("typ_p", "top_p", "min_p", "xtc", "temperature"),
)
"""In llama-server's. It has no tfs_z or top_a, which are off unless they are sent."""
CONSTRAINTS = ("json_schema", "regex", "grammar", "choices")
MOST_LOGPROBS = 128

_SAMPLER_ALIASES = {
    **{"temp": "temperature", "nucleus": "top_p", "tfs": "tfs_z"},
    **dict.fromkeys(("typical", "typical_p", "typ"), "typ_p"),
}


def _listed(value: object) -> object:
    """One text stands for a list of it, and empty ones are skipped."""
    return [text for text in as_list(value) if text not in ("", None)]


def _schema(value: Any) -> Any:
    schema = value
    try:
        if isinstance(value, str) and value:
            schema = whole_characters(json.loads(value.removeprefix("\ufeff")), value)
    except (ValueError, RecursionError):
        schema = None
    if schema != "" and not isinstance(schema, dict):
        raise ValueError("should be a JSON Schema object")
    return schema


def _bounded(value: Any, info: ValidationInfo) -> Any:
    try:
        size = len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except ValueError:
        raise ValueError("should hold finite numbers only") from None
    if size > (limit := limits(info).max_constraint_bytes):
        raise ValueError(f"has {size} bytes, and the limit is {limit}")
    return value


_BOUNDED = AfterValidator(_bounded)

Schema = Annotated[
    dict[str, Any] | Literal[""],
    BeforeValidator(_schema, json_schema_input_type=dict[str, Any] | str),
    _BOUNDED,
]
Regex = Annotated[str, _BOUNDED]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Count = Annotated[Integer, Field(ge=-1, lt=2**63)]
Penalty = Annotated[Number, Field(ge=-100, le=100)]
Amount = Annotated[Number, Field(ge=0, le=1e6)]
TopCount = Annotated[Integer, Field(ge=0, le=MOST_LOGPROBS)]
Texts = Annotated[list[str], BeforeValidator(_listed, json_schema_input_type=str | list[str])]

_TOKEN_ID: TypeAdapter[int] = TypeAdapter(Annotated[Integer, Field(ge=0)])
_BIAS: TypeAdapter[float] = TypeAdapter(Annotated[Number, Field(ge=-1e20, le=1e20)])


class SamplingFields(Fields):
    max_length: Count | None = Field(
        None, validation_alias=AliasChoices("max_length", "max_new_tokens", "max_tokens")
    )
    temperature: Amount | None = None
    top_k: Count | None = None
    top_p: Fraction | None = None
    typical: Fraction | None = Field(None, validation_alias=AliasChoices("typical", "typical_p"))
    min_p: Fraction | None = None
    repetition_penalty: Annotated[Number, Field(ge=0.01, le=100)] | None = None
    repetition_range: Count | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: list[str | int] | None = Field(
        None, validation_alias=AliasChoices("stop", "stop_conditions")
    )
    logit_bias: dict[int, Literal[False] | float] | None = None
    ignore_eos: bool | None = None
    lora: str | None = None
    stream: bool | None = None

    samplers: list[str] | None = None
    tfs_z: Fraction | None = Field(None, validation_alias=AliasChoices("tfs_z", "tfs"))
    top_a: Fraction | None = None
    top_n_sigma: Annotated[Number, Field(ge=-1, le=1e6)] | None = None
    dynatemp_range: Amount | None = None
    dynatemp_exponent: Annotated[Number, Field(ge=0, le=100)] | None = None
    dry_multiplier: Amount | None = None
    dry_base: Annotated[Number, Field(ge=1, le=100)] | None = None
    dry_allowed_length: Annotated[Integer, Field(ge=0, le=1000)] | None = None
    dry_penalty_last_n: Count | None = None
    dry_sequence_breakers: Annotated[Texts, Field(max_length=64)] | None = None
    xtc_probability: Fraction | None = None
    xtc_threshold: Fraction | None = None
    mirostat: Annotated[Integer, Field(ge=0, le=2)] | None = None
    mirostat_tau: Annotated[Number, Field(ge=0, le=100)] | None = None
    mirostat_eta: Annotated[Number, Field(ge=0, le=100)] | None = None
    skew: Annotated[Number, Field(ge=-100, le=100)] | None = None

    json_schema: Schema | None = None
    regex: Regex | None = None
    grammar: Annotated[str, _BOUNDED] | None = None
    choices: Annotated[Texts, _BOUNDED] | None = None
    stop_regex: Annotated[Texts, _BOUNDED] | None = None
    token_healing: bool | None = None
    logprobs: TopCount | None = None

    def given(self) -> dict[str, Any]:
        """The generation fields that were set."""
        values = ((name, getattr(self, name)) for name in SamplingFields.model_fields)
        return {name: value for name, value in values if value is not None}

    @model_validator(mode="after")
    def _one_constraint(self) -> Self:
        given = [name for name in CONSTRAINTS if getattr(self, name) not in (None, "", [])]
        if len(given) > 1:
            problem = f"{given[0]} and {given[1]} exclude each other. Give one constraint."
            raise InvalidRequest(problem, field=given[1])
        return self

    @field_validator("samplers", mode="plain", json_schema_input_type=list[str])
    @classmethod
    def _sampler_names(cls, value: Any) -> list[str]:
        names = value if isinstance(value, list) else str(value).replace(",", ";").split(";")
        order = dict.fromkeys(filter(None, map(sampler_name, names)))
        if any(name not in SAMPLERS for name in order):
            raise ValueError(f"should be a list of these: {', '.join(SAMPLERS)}")
        return list(order)

    @field_validator("stop", mode="plain", json_schema_input_type=str | list[str | int])
    @classmethod
    def _stop_list(cls, value: Any, info: ValidationInfo) -> list[str | int]:
        stops, settings = as_list(value), limits(info)
        if len(stops) > settings.max_stops:
            raise ValueError(f"has {len(stops)} entries, and the limit is {settings.max_stops}")
        if any(isinstance(stop, str) and len(stop) > settings.max_stop_length for stop in stops):
            raise ValueError(f"takes strings of at most {settings.max_stop_length} characters")
        try:
            present = (stop for stop in stops if stop not in ("", None))
            return [s if isinstance(s, str) else _TOKEN_ID.validate_python(s) for s in present]
        except ValueError:
            raise ValueError("should be a string, or a list of strings and token ids") from None

    @field_validator(
        "logit_bias",
        mode="plain",
        json_schema_input_type=dict[str, float | bool] | list[tuple[int, float | bool]],
    )
    @classmethod
    def _bias_table(cls, value: Any) -> dict[int, float | Literal[False]]:
        try:
            pairs = value.items() if isinstance(value, dict) else value
            if not all(isinstance(pair, list | tuple) for pair in pairs):
                raise ValueError
            return {_TOKEN_ID.validate_python(token): _bias(bias) for token, bias in pairs}
        except (TypeError, ValueError):
            raise ValueError('should be {"id": bias} or [[id, bias or false]]') from None


def sampler_name(typed: object) -> str:
    name = str(typed).strip().lower().replace("-", "_")
    return _SAMPLER_ALIASES.get(name, name)


def _not_too_many(count: int, info: ValidationInfo) -> int:
    if count > (limit := limits(info).max_completions):
        raise ValueError(f"should be at most {limit}")
    return count


CompletionCount = Annotated[Integer, Field(ge=1), AfterValidator(_not_too_many)]
"""The field `n`."""


def _bias(value: object) -> float | Literal[False]:
    return False if str(value).lower() == "false" else _BIAS.validate_python(value)
