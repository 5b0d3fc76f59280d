"""The generation fields that hold for a request, from the layers that can set them."""

from collections.abc import Mapping
from typing import Any

from sessions.backends.base import BASE_MODEL
from sessions.engine.generator import Generation, Model
from sessions.errors import InvalidRequest
from sessions.settings import DEFAULT_ADAPTER


class Defaults:
    def __init__(self, model: Model, server: Mapping[str, Any]) -> None:
        self._model = model
        adapter = DEFAULT_ADAPTER if DEFAULT_ADAPTER in model.adapters else BASE_MODEL
        self._server = {"lora": adapter, **server}

    def resolve(self, *layers: Mapping[str, Any]) -> Generation:
        """Later layers win, but stop lists add up. Each is a `GenerationFields.given()`."""
        values: dict[str, Any] = {}
        stops: list[str | int] = []
        for layer in (self._server, *layers):
            values |= layer
            stops += layer.get("stop", ())
        bias = {int(token): value for token, value in values.get("logit_bias", {}).items()}
        values |= {"stop": stops, "logit_bias": bias}
        generation = Generation(**values)
        self._check(generation)
        return generation

    def _check(self, generation: Generation) -> None:
        if generation.lora != BASE_MODEL and generation.lora not in self._model.adapters:
            names = "".join(f"{name!r}, " for name in sorted(self._model.adapters))
            raise InvalidRequest(
                f"lora names no adapter given with --lora. Choose one of: {names}"
                '"" (the base model).',
                field="lora",
            )
        size = len(self._model.vocabulary)
        for field, tokens in (("stop", generation.stop), ("logit_bias", generation.logit_bias)):
            if any(isinstance(token, int) and token >= size for token in tokens):
                message = f"{field} has a token id beyond this model's last, {size - 1}."
                raise InvalidRequest(message, field=field)
