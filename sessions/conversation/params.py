"""The generation fields that hold for a request, from the layers that can set them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sessions.backends.base import BASE_MODEL
from sessions.config.settings import DEFAULT_ADAPTER
from sessions.engine.base import ModelInfo
from sessions.engine.constraints.grammar import constraint_grammar, stop_grammars
from sessions.engine.generation import SamplingParams
from sessions.errors import InvalidRequest
from sessions.sampling_params import CONSTRAINTS


class ParamResolver:
    def __init__(self, model: ModelInfo, server: Mapping[str, Any]) -> None:
        self._model = model
        adapter = DEFAULT_ADAPTER if DEFAULT_ADAPTER in model.adapters else BASE_MODEL
        self._server = {"lora": adapter, **server}

    def resolve(self, *layers: Mapping[str, Any], native: bool = True) -> SamplingParams:
        """As `merge`, and checked."""
        params = self.merge(*layers, native=native)
        constraint_grammar(params)
        stop_grammars(params)
        return params

    def merge(self, *layers: Mapping[str, Any], native: bool = True) -> SamplingParams:
        """Later layers win, but stop lists add up. Each is a `GenerationFields.given()`.

        A dialect has its own defaults, and takes only the adapter from the server's.
        """
        values: dict[str, Any] = {}
        stops: dict[str, list[Any]] = {"stop": [], "stop_regex": []}
        for layer in (self._server if native else {"lora": self._server["lora"]}, *layers):
            if not layer.keys().isdisjoint(CONSTRAINTS):
                values = {name: value for name, value in values.items() if name not in CONSTRAINTS}
            values |= layer
            stops = {name: [*so_far, *layer.get(name, ())] for name, so_far in stops.items()}
        bias = {int(token): value for token, value in values.get("logit_bias", {}).items()}
        values |= {**stops, "logit_bias": bias}
        params = SamplingParams(**values)
        self._check(params)
        if params.constraint and "repetition_penalty" not in values:
            return replace(params, repetition_penalty=1.0)  # JSON has to repeat itself.
        return params

    def _check(self, params: SamplingParams) -> None:
        if params.lora != BASE_MODEL and params.lora not in self._model.adapters:
            names = "".join(f"{name!r}, " for name in sorted(self._model.adapters))
            raise InvalidRequest(
                f"lora names no adapter given with --lora. Choose one of: {names}"
                '"" (the base model).',
                field="lora",
            )
        size = len(self._model.tokenizer)
        for field, tokens in (("stop", params.stop), ("logit_bias", params.logit_bias)):
            if any(isinstance(token, int) and token >= size for token in tokens):
                message = f"{field} has a token id beyond this model's last, {size - 1}."
                raise InvalidRequest(message, field=field)
