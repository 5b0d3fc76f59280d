"""The generation fields as they arrive: in a request, a conversation or the configuration.

Only what was given is kept, so that layers can be merged. `engine.generator` has the defaults.
"""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, TypeAdapter, ValidationInfo, field_validator

from sessions.validation import Fields, Integer, Number, limits

Fraction = Annotated[Number, Field(ge=0, le=1)]
Count = Annotated[Integer, Field(ge=-1, lt=2**63)]
Penalty = Annotated[Number, Field(ge=-100, le=100)]

_TOKEN_ID: TypeAdapter[int] = TypeAdapter(Annotated[Integer, Field(ge=0)])
_BIAS: TypeAdapter[float] = TypeAdapter(Annotated[Number, Field(ge=-1e20, le=1e20)])


class GenerationFields(Fields):
    max_length: Count | None = Field(
        None, validation_alias=AliasChoices("max_length", "max_new_tokens", "max_tokens")
    )
    temperature: Annotated[Number, Field(ge=0, le=1e6)] | None = None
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

    def given(self) -> dict[str, Any]:
        """The generation fields that were set."""
        values = ((name, getattr(self, name)) for name in GenerationFields.model_fields)
        return {name: value for name, value in values if value is not None}

    @field_validator("stop", mode="plain", json_schema_input_type=str | list[str | int])
    @classmethod
    def _stop_list(cls, value: Any, info: ValidationInfo) -> list[str | int]:
        stops, settings = value if isinstance(value, list) else [value], limits(info)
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


def _bias(value: object) -> float | Literal[False]:
    return False if str(value).lower() == "false" else _BIAS.validate_python(value)
