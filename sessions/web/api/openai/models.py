"""/v1/models, in a format that both OpenAI's and llama-server's clients accept."""

import time

from sessions.errors import NotFound
from sessions.service import Service
from sessions.web.http.routing import Route
from sessions.web.http.streaming import json_reply


class ModelRoutes:
    """Lists the model, and each LoRA adapter as if it were another model."""

    def __init__(self, service: Service) -> None:
        model = service.runner.model
        meta = {
            "n_vocab": len(model.tokenizer),
            "n_ctx": model.context,
            "n_ctx_train": model.tokenizer.trained_context,
        }
        shared = {"object": "model", "created": int(time.time()), "owned_by": "chat-sessions"}
        names = [service.runner.model_name, *sorted(model.adapters)]
        self._models = {name: {"id": name, **shared, "meta": meta} for name in names}
        self.routes = [
            Route("GET", "/v1/models", self.list_models),
            Route("GET", "/v1/models/{id}", self.get_model, slashes=True),
        ]

    def list_models(self) -> bytes:
        """List the model, then each LoRA adapter."""
        return json_reply({"object": "list", "data": list(self._models.values())})

    def get_model(self, id: str) -> bytes:
        """Get the model or a LoRA adapter by name."""
        if id not in self._models:
            names = ", ".join(map(repr, self._models))
            raise NotFound(f"There is no such model. Choose one of: {names}.", field="model")
        return json_reply(self._models[id])
