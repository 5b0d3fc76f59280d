"""Working out a reply's sampling parameters from the layers that can set them."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from sessions.backends.base import BASE_MODEL
from sessions.config.settings import DEFAULT_ADAPTER, Settings
from sessions.engine.base import ModelInfo
from sessions.engine.constraints.grammar import constraint_grammar, stop_grammars
from sessions.errors import InvalidRequest
from sessions.params.sampling import DEFAULT_PARAMS, SamplingFields, SamplingParams
from sessions.records import Conversation

log = logging.getLogger(__name__)

_MODEL_SETTINGS = ("lora", "think", "think_budget", "template_vars")
"""These describe how the model is served, so the server's values hold on every API."""
_CHOSEN_PENALTIES = ("repetition_penalty", "dry_multiplier")
"""Whoever sets one of these gets that penalty in place of the default one."""


class ApiDefaults(NamedTuple):
    """The sampling parameters that an API's clients expect."""

    own: SamplingParams = DEFAULT_PARAMS
    """They go between the model's recommendations and the server's settings."""
    replace_all: bool = False
    """With this, `own` takes the place of both."""
    over_server: SamplingParams = DEFAULT_PARAMS
    max_length_cap: int = 0
    """The limit even for a request that asks for more. 0: none."""


NATIVE = ApiDefaults()


class ParamResolver:
    """Merges the layers of sampling parameters, and checks them against the model.

    From the top: the request, the conversation, the server's settings, the model's files, our own.
    """

    def __init__(self, model: ModelInfo, model_name: str, configured: SamplingParams) -> None:
        self._model_name = model_name
        self._model = model
        self._recommended = _recommended(model, model_name)
        lowest = self._recommended | ({} if model.samples_locally else {"self_repeat_penalty": 0})
        # With no field marked as set, so that `model_fields_set` has what people have chosen.
        self._lowest = SamplingParams.model_construct(set(), **lowest)
        self._configured = configured
        if DEFAULT_ADAPTER in model.adapters:
            self._configured = SamplingParams(lora=DEFAULT_ADAPTER).overridden_by(configured)
        self._server = self._defaults_of(NATIVE)
        given = self._server.given()
        self._for_every_api = {name: given[name] for name in _MODEL_SETTINGS if name in given}

    def _defaults_of(self, api: ApiDefaults) -> SamplingParams:
        if api.replace_all:
            return api.own.replace(**self._for_every_api)
        below = self._lowest.overridden_by(api.own)
        return below.overridden_by(self._configured).overridden_by(api.over_server)

    def source_of(self, name: str) -> str:
        """The layer that a default comes from."""
        chosen = self._configured.model_fields_set
        is_replaced = name == "self_repeat_penalty" and not chosen.isdisjoint(_CHOSEN_PENALTIES)
        if name in chosen or is_replaced:
            return "server"
        return "model" if name in self._recommended else "built-in"

    def resolve(self, *layers: SamplingParams, defaults: ApiDefaults = NATIVE) -> SamplingParams:
        """Later layers win."""
        params = self._server if defaults is NATIVE else self._defaults_of(defaults)
        for layer in layers:
            params = params.overridden_by(layer)
        if cap := defaults.max_length_cap:
            params = params.replace(max_length=params.limit(cap), call_budget=0)
        self._check(params)
        chosen = params.model_fields_set
        if "self_repeat_penalty" not in chosen and not chosen.isdisjoint(_CHOSEN_PENALTIES):
            params = params.replace(self_repeat_penalty=0.0)
        if "repetition_penalty" in chosen or params.repetition_penalty == 1:
            return params
        if params.constraint:  # JSON has to repeat its punctuation.
            return params.replace(repetition_penalty=1.0)
        return params.replace(spares_facts=True)

    def for_conversation(
        self,
        conversation: Conversation,
        requested: SamplingParams = DEFAULT_PARAMS,
        defaults: ApiDefaults = NATIVE,
    ) -> SamplingParams:
        stored = SamplingParams.from_stored(conversation.in_force.settings)
        if "lora" in stored.model_fields_set - requested.model_fields_set:
            self._check_adapter(stored.lora, "in the conversation's stored settings ")
        return self.resolve(stored, requested, defaults=defaults)

    def _check_adapter(self, name: str, source: str = "") -> None:
        if name != BASE_MODEL and name not in self._model.adapters:
            names = "".join(f"{each!r}, " for each in sorted(self._model.adapters))
            problem = f"{source}names no adapter of {self._model_name}: {name[:80]!r}."
            advice = f'Choose one of: {names}"" (the base model).'
            raise InvalidRequest.about("lora", f"{problem} {advice}")

    def _check(self, params: SamplingParams) -> None:
        self._check_adapter(params.lora)
        size = len(self._model.tokenizer)
        for field, tokens in (("stop", params.stop), ("logit_bias", params.logit_bias)):
            if any(isinstance(token, int) and token >= size for token in tokens):
                problem = f"has a token id beyond this model's last, {size - 1}."
                raise InvalidRequest.about(field, problem)


def _recommended(model: ModelInfo, model_name: str) -> dict[str, Any]:
    """The valid ones among the model's recommendations."""
    valid: dict[str, Any] = {}
    for name, value in model.tokenizer.recommended.items():
        try:
            valid |= SamplingFields.parse({name: value}, Settings()).given()
        except InvalidRequest as error:
            log.warning("A recommendation in the files of %s is not used: %s", model_name, error)
    if not model.samples_locally:  # An upstream would penalise the facts in the prompt.
        valid.pop("repetition_penalty", None)
    return valid


def within_logprob_limit(
    params: SamplingParams, prompt_sizes: Sequence[int], context: int, limit: int
) -> SamplingParams:
    """Raise if the reply could have more than `limit` logprobs.

    A request without a length limit gets the highest one that fits instead, as most replies end
    long before the context is full.
    """
    if params.logprobs is None:
        return params
    per_position = (1 + params.logprobs) * params.n
    echoed = sum(prompt_sizes) if params.echo else 0

    def count(params: SamplingParams) -> int:
        generated = sum(params.limit(context - size) for size in prompt_sizes)
        return per_position * (echoed + generated)

    if params.max_length <= 0 and count(params) > limit:
        longest = (limit // per_position - echoed) // len(prompt_sizes)
        params = params.replace(max_length=max(longest, 1))
    if count(params) > limit:
        problem = f"could give {count(params)} logprobs, and the limit is {limit}."
        advice = "Ask for fewer top logprobs, tokens or completions."
        raise InvalidRequest.about("logprobs", f"{problem} {advice}")
    return params


def compile_constraints(params: SamplingParams) -> None:
    """Compile and cache the constraint and the stop patterns, or raise `InvalidRequest`."""
    constraint_grammar(params)
    stop_grammars(params)
