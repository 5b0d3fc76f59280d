"""llama-server's request bodies, and their translation to our sampling parameters."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_validator, model_validator

from sessions.params.sampling import (
    DEFAULT_PARAMS,
    LLAMA_SAMPLERS,
    MAX_LOGPROBS,
    MAX_SAMPLER_NAMES,
    SAMPLERS,
    CompletionCount,
    Count,
    RepetitionPenalty,
    SamplingFields,
    SamplingParams,
    sampler_name,
    split_sampler_names,
)
from sessions.params.validation import Fields, Integer, Number, aliases, check_count
from sessions.prompt.context_window import Prompt
from sessions.reply.params import ApiDefaults
from sessions.reply.plan import Profile
from sessions.web.api.tokenize import BoundedTokenizer, TextsAndTokens, TokenIds

_RANDOM_SEED = 2**32 - 1
_DEFAULTS = DEFAULT_PARAMS.replace(
    max_length=-1,
    temperature=0.8,
    top_k=40,
    top_p=0.95,
    min_p=0.05,
    typical=1.0,
    top_n_sigma=-1.0,
    seed=_RANDOM_SEED,
    logprobs=0,
    repetition_penalty=1.0,
    repetition_range=64,
    dry_penalty_last_n=64,
    samplers=LLAMA_SAMPLERS,
    penalize_prompt=True,
)
API_DEFAULTS = ApiDefaults(_DEFAULTS, replace_all=True)
FIELD_NAMES = {
    "max_length": "n_predict",
    "typical": "typical_p",
    "logprobs": "n_probs",
    "repetition_penalty": "repeat_penalty",
    "repetition_range": "repeat_last_n",
}
_SAMPLER_LETTERS = {
    **{"e": "penalties", "d": "dry", "s": "top_n_sigma", "k": "top_k", "f": "tfs_z"},
    **{"y": "typ_p", "p": "top_p", "m": "min_p", "x": "xtc", "t": "temperature"},
}
_SAMPLER_SPELLINGS = {
    spelling: name for name in SAMPLERS for spelling in (name, name.replace("_", ""))
}
_LENGTH_NAMES = ("n_predict", "max_completion_tokens", "max_tokens", "max_new_tokens", "max_length")

_AtLeastZero = AfterValidator(lambda value: max(value, 0))
_DefaultBelowOne = AfterValidator(lambda value: value if value >= 1 else _DEFAULTS.dry_base)
_ProbabilityMass = Annotated[Number, AfterValidator(lambda value: min(max(value, 1e-9), 1))]
"""For llama-server, 0 leaves one token. In our own parameter, 0 turns the sampler off."""


class CompletionBody(SamplingFields):
    """The body of /completion. It redeclares the parameters whose names or ranges differ."""

    prompt: TextsAndTokens
    n: CompletionCount = aliases(1, "n_cmpl", "n")
    return_tokens: bool = False
    post_sampling_probs: bool = False

    max_length: Annotated[Integer, Field(ge=-2, lt=2**63)] = aliases(-1, *_LENGTH_NAMES)
    logprobs: Annotated[int, Field(le=MAX_LOGPROBS), _AtLeastZero] = aliases(
        0, "n_probs", "logprobs"
    )
    temperature: Annotated[Number, Field(le=1e6), _AtLeastZero] = _DEFAULTS.temperature
    top_k: Annotated[Integer, Field(lt=2**63), _AtLeastZero] = _DEFAULTS.top_k
    top_p: _ProbabilityMass = _DEFAULTS.top_p
    typical: _ProbabilityMass = aliases(_DEFAULTS.typical, "typical_p", "typical")
    repetition_penalty: RepetitionPenalty = aliases(
        _DEFAULTS.repetition_penalty, "repeat_penalty", "repetition_penalty"
    )
    repetition_range: Count = aliases(_DEFAULTS.repetition_range, "repeat_last_n")
    dry_base: Annotated[Number, Field(le=100), _DefaultBelowOne] = _DEFAULTS.dry_base

    def sampling_params(self) -> SamplingParams:
        """With llama-server's defaults, and its special values translated to ours."""
        params = self._with_defaults()
        if params.repetition_range == 0:
            params = params.replace(repetition_penalty=1.0, presence_penalty=0, frequency_penalty=0)
        return params.replace(
            max_length=params.max_length or 1,  # llama-server samples before it checks the limit.
            logprobs=params.logprobs or None,
            seed=-1 if params.seed == _RANDOM_SEED else params.seed,
            n=self.n,
        )

    def to_prompt(self, profile: Profile, params: SamplingParams) -> list[Prompt]:
        if len(self.prompt) == 1 and isinstance(text := self.prompt[0], str):
            return [profile.prompts.for_text(text)]
        tokens = BoundedTokenizer(profile.info).encode(self.prompt, "prompt", add_bos=True)
        return [profile.prompts.for_tokens(tokens)]

    def generation_settings(self) -> dict[str, Any]:
        """The settings in force, under llama-server's names, as replies and /props list them."""
        params = self._with_defaults()
        other_shapes = ("logit_bias", "lora")
        names = [name for name in SamplingFields.model_fields if name not in other_shapes]
        return {
            FIELD_NAMES.get(name, name): getattr(params, name)
            for name in [*names, "post_sampling_probs"]
        }

    def _with_defaults(self) -> SamplingParams:
        return _DEFAULTS.replace(**self.given(), post_sampling_probs=self.post_sampling_probs)

    @field_validator("samplers", mode="plain", json_schema_input_type=list[str] | str)
    @classmethod
    def _sampler_names(cls, value: Any) -> list[str]:
        """Accept a list of names, a delimited string, or one letter each. Skip unknown ones."""
        if isinstance(value, str):
            if set(value) <= {*_SAMPLER_LETTERS, "a", "i"}:  # We lack adaptive_p and infill.
                value = [_SAMPLER_LETTERS.get(letter) for letter in value[: MAX_SAMPLER_NAMES + 1]]
            else:
                value = split_sampler_names(value)
        if not isinstance(value, list):
            raise ValueError("should be a list of names")
        check_count(value, MAX_SAMPLER_NAMES)
        names = dict.fromkeys(_SAMPLER_SPELLINGS.get(sampler_name(name)) for name in value)
        return [name for name in names if name]

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, value: Any) -> Any:
        """A list without a token id is a list of prompts, of which only one is supported."""
        if not isinstance(value, list) or not value or int in map(type, value):
            return value
        if len(value) > 1:
            raise ValueError(f"is a list of {len(value)} prompts. Send each in its own request")
        return value[0]

    @model_validator(mode="before")
    @classmethod
    def _without_empty_adapter_list(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {key: value for key, value in body.items() if (key.lower(), value) != ("lora", [])}

    @field_validator("lora", mode="before")
    @classmethod
    def _adapter_name(cls, value: Any) -> Any:
        if isinstance(value, list):
            raise ValueError("should be an adapter's name from /v1/models, not ids and scales")
        return value


class TokenizeBody(Fields):
    """The body of /tokenize."""

    content: TextsAndTokens = []  # noqa: RUF012
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    model: str = ""


class DetokenizeBody(Fields):
    """The body of /detokenize."""

    tokens: TokenIds = []  # noqa: RUF012
    model: str = ""
