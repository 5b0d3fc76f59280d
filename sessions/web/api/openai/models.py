"""Listing, loading and unloading models, as both OpenAI's and llama-server's clients expect."""

import time
from typing import Any

from pydantic import Field

from sessions.conversation.queue.places import disconnect_guard
from sessions.errors import NotFound
from sessions.models.model import Model
from sessions.params.validation import Fields
from sessions.service import Service
from sessions.web.http.routing import Route, reply_to
from sessions.web.http.streaming import disconnect_check, json_reply

Json = dict[str, Any]


class ModelBody(Fields):
    """Names one of the offered models."""

    model: str = Field(description="A name from /v1/models.")


class ModelRoutes:
    """Lists each model, and each LoRA adapter as if it were another model."""

    def __init__(self, service: Service) -> None:
        self._models = service.models
        self._started = int(time.time())
        self.routes = [
            Route("GET", "/v1/models", self.list_models),
            Route("GET", "/v1/models/{id}", self.get_model, slashes=True),
            Route("POST", "/models/load", self.load),
            Route("POST", "/models/unload", self.unload),
        ]

    def list_models(self) -> bytes:
        """List the models, the default first, each followed by its LoRA adapters."""
        return json_reply({"object": "list", "data": list(self._entries().values())})

    def get_model(self, id: str) -> bytes:
        """Get a model or a LoRA adapter by name."""
        entries = self._entries()
        model = self._models.find(id)
        if not (entry := entries.get(model.name if model else id)):
            names = ", ".join(map(repr, entries))
            raise NotFound(f"There is no such model. Choose one of: {names}.", field="model")
        return json_reply(entry)

    def load(self, body: ModelBody) -> bytes:
        """Load a model, and return once it is ready."""
        model = self._models.named(body.model)
        for _heartbeat in model.wait_for_load(disconnect_guard(disconnect_check())):
            pass
        return reply_to(body, self._entry(model))

    def unload(self, body: ModelBody) -> bytes:
        """Save a model's KV caches and free its memory, once its running requests have ended."""
        model = self._models.named(body.model)
        self._models.registry.unload(model.entry, disconnect_guard(disconnect_check()))
        return reply_to(body, self._entry(model))

    def _entries(self) -> dict[str, Json]:
        entries = {}
        for model in self._models.offered:
            entries[model.name] = entry = self._entry(model)
            for adapter in sorted(model.adapters):
                id = model.name_with(adapter)
                entries.setdefault(id, entry | {"id": id, "parent": model.name, "default": False})
        return entries

    def _entry(self, model: Model) -> Json:
        entry: Json = {
            "id": model.name,
            "object": "model",
            "created": self._started,
            "owned_by": "chat-sessions",
            "type": "embedding" if model.config.is_embedding else "chat",
            "default": model.is_default,
            "status": {"value": model.entry.state},
        }
        if runner := model.runner:
            info = runner.model
            entry["meta"] = {
                "n_vocab": len(info.tokenizer),
                "n_ctx": info.context,
                "n_ctx_train": info.tokenizer.trained_context,
            }
        return entry
