"""The sampling parameters, each declared once with its default, bounds and aliases.

A parameter can be set by the model's files, by the server's settings, by a conversation and by a
request. Each of these layers remembers which parameters it set, and `SamplingParams.overridden_by`
merges them.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from sessions.errors import InvalidRequest
from sessions.params.template import TemplateVariables, Think
from sessions.params.types import BOUNDED, LogitBias, Regex, Schema, Texts, token_ids
from sessions.params.validation import (
    Fields,
    Integer,
    Number,
    aliases,
    as_list,
    check_count,
    fold_case,
    limits,
)
from sessions.tokenizer import Tokenizer

SAMPLERS = (
    *("penalties", "dry", "top_n_sigma", "temperature"),
    *("top_k", "top_p", "top_a", "min_p", "tfs_z", "typ_p", "xtc"),
)
"""The samplers, in their default order."""
LLAMA_SAMPLERS = (
    *("penalties", "dry", "top_n_sigma", "top_k", "tfs_z", "top_a"),
    *("typ_p", "top_p", "min_p", "xtc", "temperature"),
)
"""llama-server's default order. It lacks tfs_z and top_a, which stay off unless they are set."""
NO_CONSTRAINT: Mapping[str, Any] = {"json_schema": "", "regex": "", "grammar": "", "choices": ()}
"""The parameters that hold a constraint, each with the value that turns it off."""
MAX_LOGPROBS = 128
MAX_SAMPLER_NAMES = 256

_SAMPLER_ALIASES = {
    **{"temp": "temperature", "nucleus": "top_p", "tfs": "tfs_z"},
    **dict.fromkeys(("typical", "typical_p", "typ"), "typ_p"),
}

Fraction = Annotated[Number, Field(ge=0, le=1)]
Count = Annotated[Integer, Field(ge=-1, lt=2**63)]
Penalty = Annotated[Number, Field(ge=-100, le=100)]
RepetitionPenalty = Annotated[Number, Field(ge=0.01, le=100)]
Amount = Annotated[Number, Field(ge=0, le=1e6)]
TopCount = Annotated[Integer, Field(ge=0, le=MAX_LOGPROBS)]


def _check_lengths(values: Sequence[Any], info: ValidationInfo) -> Sequence[Any]:
    limit = limits(info).max_stop_length
    if any(isinstance(value, str) and len(value) > limit for value in values):
        raise ValueError(f"takes strings of at most {limit} characters")
    return values


_Breakers = Annotated[Texts, Field(max_length=64), AfterValidator(_check_lengths)]


def _without_defaults(schema: dict[str, Any]) -> None:
    """The value of an omitted parameter depends on the lower layers, so OpenAPI states none."""
    for name, described in schema["properties"].items():
        if name in ChatFields.model_fields:
            described.pop("default", None)


class SamplingFields(Fields):
    """The sampling parameters that any layer may set. Request bodies extend this class.

    The field names are also the keys under which a conversation's settings are stored.
    """

    model_config = ConfigDict(json_schema_extra=_without_defaults)

    max_length: Count = aliases(256, "max_length", "max_new_tokens", "max_tokens")
    temperature: Amount = 0.5
    top_k: Count = 40
    top_p: Fraction = 0.9
    typical: Fraction = aliases(0.0, "typical", "typical_p")
    min_p: Fraction = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    repetition_range: Count = 0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] = -1
    stop: Sequence[str | int] = aliases((), "stop", "stop_conditions")
    logit_bias: LogitBias = Field(default_factory=dict)
    ignore_eos: bool = False
    model: str = ""
    lora: str = ""
    stream: bool = False

    samplers: Sequence[str] = SAMPLERS
    tfs_z: Fraction = aliases(1.0, "tfs_z", "tfs")
    top_a: Fraction = 0.0
    top_n_sigma: Annotated[Number, Field(ge=-1, le=1e6)] = 0.0
    dynatemp_range: Amount = 0.0
    dynatemp_exponent: Annotated[Number, Field(ge=0, le=100)] = 1.0
    dry_multiplier: Amount = 0.0
    dry_base: Annotated[Number, Field(ge=1, le=100)] = 1.75
    dry_allowed_length: Annotated[Integer, Field(ge=0, le=1000)] = 2
    dry_penalty_last_n: Count = -1
    dry_sequence_breakers: _Breakers = ("\n", ":", '"', "*")
    xtc_probability: Fraction = 0.0
    xtc_threshold: Fraction = 0.1
    mirostat: Annotated[Integer, Field(ge=0, le=2)] = 0
    mirostat_tau: Annotated[Number, Field(ge=0, le=100)] = 5.0
    mirostat_eta: Annotated[Number, Field(ge=0, le=100)] = 0.1
    skew: Annotated[Number, Field(ge=-100, le=100)] = 0.0

    json_schema: Schema = ""
    regex: Regex = ""
    grammar: Annotated[str, BOUNDED] = ""
    choices: Annotated[Texts, BOUNDED] = ()
    stop_regex: Annotated[Texts, BOUNDED] = ()
    token_healing: bool = False
    logprobs: TopCount | None = None

    def given(self) -> dict[str, Any]:
        """The parameters that this layer sets, in the form in which settings are stored."""
        layer = next(c for c in (ChatFields, ThinkingFields, SamplingFields) if isinstance(self, c))
        names = (name for name in layer.model_fields if name in self.model_fields_set)
        return {name: getattr(self, name) for name in names}

    def sampling_params(self) -> "SamplingParams":
        """This layer, without a request body's other fields."""
        return DEFAULT_PARAMS.replace(**self.given())

    @property
    def constraint(self) -> str | None:
        """The name of the parameter that holds a constraint, if any does."""
        return next(iter(self._constraints()), None)

    def _constraints(self) -> list[str]:
        # An empty schema is a constraint: it allows any JSON.
        return [name for name in NO_CONSTRAINT if getattr(self, name) not in ("", (), [])]

    @model_validator(mode="after")
    def _one_constraint(self) -> Self:
        if len(given := self._constraints()) > 1:
            problem = f"and {given[0]} exclude each other. Give one constraint."
            raise InvalidRequest.about(given[1], problem)
        return self

    @field_validator("samplers", mode="plain", json_schema_input_type=list[str])
    @classmethod
    def _sampler_names(cls, value: Any) -> list[str]:
        is_list = isinstance(value, list | tuple)
        names = value if is_list else split_sampler_names(str(value))
        order = dict.fromkeys(
            filter(None, map(sampler_name, check_count(names, MAX_SAMPLER_NAMES)))
        )
        if any(name not in SAMPLERS for name in order):
            raise ValueError(f"should be a list of these: {', '.join(SAMPLERS)}")
        return list(order)

    @field_validator("stop", mode="plain", json_schema_input_type=str | list[str | int])
    @classmethod
    def _stop_list(cls, value: Any, info: ValidationInfo) -> list[str | int]:
        stops = check_count(as_list(value), limits(info).max_stops)
        _check_lengths(stops, info)
        try:
            present = (stop for stop in stops if stop not in ("", None))
            return [stop if isinstance(stop, str) else token_ids([stop])[0] for stop in present]
        except ValueError:
            raise ValueError("should be a string, or a list of strings and token ids") from None


class ThinkingFields(SamplingFields):
    """Adds the parameters that only a reply to messages has, on every API."""

    self_repeat_penalty: Annotated[Number, Field(ge=0, le=100)] = 1.0
    """How strongly the reply is kept from repeating the wording of earlier replies."""
    call_budget: Annotated[Integer, Field(ge=0, lt=2**31)] = 512
    """The tokens beyond `max_length` in which the model may finish tool calls."""
    think: Think = None
    """On, off, or on with an effort level. None leaves the template's default."""
    think_budget: Count | None = None
    """The most tokens of thought, or -1 for no limit. None keeps enough tokens for an answer."""
    template_vars: Annotated[TemplateVariables, BOUNDED] = Field(
        default_factory=dict, validation_alias=AliasChoices("template_vars", "chat_template_kwargs")
    )

    def given(self) -> dict[str, Any]:
        """The variable `enable_thinking` counts as `think`, so that a later layer overrides it."""
        given = super().given()
        if isinstance(switch := self.template_vars.get("enable_thinking"), bool):
            others = {k: v for k, v in self.template_vars.items() if k != "enable_thinking"}
            return {"think": switch} | given | {"template_vars": others}
        return given


class ChatFields(ThinkingFields):
    """All parameters that a turn, a conversation's settings or the server's defaults may set."""

    reasoning: Annotated[Literal["inline", "separate"], BeforeValidator(fold_case)] = "separate"
    """Whether a thought is part of the text, or is returned and stored apart from it."""
    context_length: Annotated[Integer, Field(ge=0, lt=2**31)] = 0
    """The tokens that a stored conversation may use, up to the model's. 0: its share."""


class SamplingParams(ChatFields):
    """How one reply is generated. It adds the parameters that only a request can set."""

    n: int = 1
    echo: bool = False
    """The text starts with the prompt, and `logprobs` cover the prompt's tokens too."""
    post_sampling_probs: bool = False
    """`logprobs` come from the distribution after the samplers, not from the raw logits."""
    penalize_prompt: bool = False
    """The presence and frequency penalties cover `repetition_range`, not only the reply."""
    spares_facts: bool = False
    """The repetition penalty skips the prompt and all digits. Set when the penalty is a default."""
    may_overrun: bool = False
    """The token that closes a JSON object may go on into the brackets of the markup around it."""

    @staticmethod
    def from_stored(settings: Mapping[str, Any]) -> "SamplingParams":
        """The inverse of `given`. The limits are not checked again, as they may have changed."""
        params = DEFAULT_PARAMS.replace(**settings)
        if bias := params.logit_bias:  # JSON has turned the token ids into strings.
            return params.replace(logit_bias={int(token): bias[token] for token in bias})
        return params

    def replace(self, **changes: Any) -> Self:
        """A copy with `changes`, which are not validated."""
        assert changes.keys() <= SamplingParams.model_fields.keys(), changes.keys()
        return self.model_copy(update=changes)

    def overridden_by(self, layer: "SamplingParams") -> Self:
        """What `layer` sets wins. Its constraint replaces any other. Stops and variables add up."""
        changes = {name: getattr(layer, name) for name in layer.model_fields_set}
        if not changes.keys().isdisjoint(NO_CONSTRAINT):
            changes = {**NO_CONSTRAINT, **changes}
        for name in changes.keys() & {"stop", "stop_regex"}:
            changes[name] = [*getattr(self, name), *changes[name]]
        if "template_vars" in changes:
            changes["template_vars"] = {**self.template_vars, **layer.template_vars}
        return self.replace(**changes)

    def limit(self, room: int) -> int:
        """The most tokens to generate, where the context has `room` for that many more."""
        return min(self.max_length, room) if self.max_length > 0 else room

    def bias(self, tokenizer: Tokenizer) -> dict[int, float | Literal[False]]:
        """`logit_bias`, with a ban on the tokens that `ignore_eos` or the model rule out."""
        banned = tokenizer.suppressed | (tokenizer.end_tokens if self.ignore_eos else set())
        return {**self.logit_bias, **dict.fromkeys(banned, False)}

    def samplers_in_use(self) -> list[str]:
        """The samplers that have an effect, in order. Mirostat replaces them all."""
        if self.mirostat:
            return []
        is_on = {
            "penalties": self.repetition_penalty != 1
            or self.presence_penalty
            or self.frequency_penalty,
            "dry": self.dry_multiplier and self.dry_penalty_last_n,
            "top_n_sigma": self.top_n_sigma > 0,
            "temperature": self.temperature != 1 or self.dynatemp_range,
            "top_k": self.top_k > 0,
            "top_p": 0 < self.top_p < 1,
            "top_a": self.top_a,
            "min_p": self.min_p,
            "tfs_z": 0 < self.tfs_z < 1,
            "typ_p": 0 < self.typical < 1,
            "xtc": self.xtc_probability and self.xtc_threshold <= 0.5,
        }
        return [name for name in self.samplers if is_on[name]]


DEFAULT_PARAMS = SamplingParams()
"""The lowest layer, which sets nothing."""


def split_sampler_names(text: str) -> list[str]:
    """Stops after one name more than is allowed."""
    return text.replace(",", ";").split(";", MAX_SAMPLER_NAMES)


def sampler_name(typed: object) -> str:
    """Our name for a sampler, from any of its common spellings."""
    name = str(typed).strip().lower().replace("-", "_")
    return _SAMPLER_ALIASES.get(name, name)


def _not_too_many(count: int, info: ValidationInfo) -> int:
    if count > (limit := limits(info).max_completions):
        raise ValueError(f"should be at most {limit}")
    return count


CompletionCount = Annotated[Integer, Field(ge=1), AfterValidator(_not_too_many)]
"""The type of `n`, the number of completions of one prompt."""
