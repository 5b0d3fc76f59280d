"""Listing, loading and unloading models, as both OpenAI's and llama-server's clients expect."""

from typing import Any

from pydantic import Field

from sessions.caller import Caller
from sessions.model_files.pulled import Pulled, PulledModels
from sessions.models.description import describe
from sessions.models.model import Model, for_clients
from sessions.params.validation import Fields
from sessions.plumbing import clock
from sessions.records import Bot
from sessions.service import Service
from sessions.web.http.routing import Route
from sessions.web.http.streaming import json_reply, reply_to

Json = dict[str, Any]


class ModelBody(Fields):
    """Names one of the offered models."""

    model: str = Field(description="A name from /v1/models.")


class ModelRoutes:
    """Lists each model, and each LoRA adapter as if it were another model."""

    def __init__(self, service: Service) -> None:
        self._models = service.models
        self._pool = service.pool
        self._bots = service.store.bots
        self._pulled = PulledModels(service.settings.data_folder)
        self._started = clock.unix_time()
        self.routes = [
            Route("GET", "/v1/models", self.list_models),
            Route("GET", "/v1/models/{id}", self.get_model, slashes=True),
            Route("POST", "/models/load", self.load),
            Route("POST", "/models/unload", self.unload),
        ]

    def list_models(self, caller: Caller) -> bytes:
        """List the models, the default first and each with its LoRA adapters, and then the bots."""
        entries: dict[str, Json] = {}
        for model in self._models.offered:
            entries[model.name] = self._entry(model)
            for adapter in sorted(model.adapters):
                entries.setdefault(model.name_with(adapter), self._entry(model, adapter))
        for bot in self._bots.all(caller.owner):
            entries.setdefault(bot.name, self._bot_entry(bot))
        for pulled in self._pulled:
            if not pulled.path:
                entries.setdefault(
                    pulled.name, self._basics(pulled.name, self._pull_status(pulled))
                )
        return json_reply({"object": "list", "data": list(entries.values())})

    def get_model(self, id: str, caller: Caller) -> bytes:
        """Get a model, a LoRA adapter or a bot by name."""
        if not self._models.find(id) and (bot := self._bots.find(caller.owner, id)):
            return json_reply(self._bot_entry(bot))
        choice = self._models.require(id)
        return json_reply(self._entry(choice.model, choice.adapter))

    def load(self, body: ModelBody, caller: Caller) -> bytes:
        """Load a model, and return once it is ready."""
        model = self._models.require(body.model).model
        self._pool.load(model, caller.cancellation())
        return reply_to(body, self._entry(model))

    def unload(self, body: ModelBody, caller: Caller) -> bytes:
        """Save a model's KV caches and free its memory, once its running requests have ended."""
        model = self._models.require(body.model).model
        self._pool.unload(model, caller.cancellation())
        return reply_to(body, self._entry(model))

    def _entry(self, model: Model, adapter: str = "") -> Json:
        files = describe(model.config)
        entry = self._basics(model.name_with(adapter), _status(model)) | {
            "type": "embedding" if model.config.is_embedding else "chat",
            "default": model.is_default and not adapter,
            "context_length": files.context,
            "size": files.size,
            "quantization": files.quantisation,
        }
        if adapter:
            entry["parent"] = model.name
        if profile := model.profile:
            info = profile.info
            entry["context_length"] = info.context
            entry["meta"] = {
                "n_vocab": len(info.tokenizer),
                "n_ctx": info.context,
                "n_ctx_train": info.tokenizer.trained_context,
            }
        if chat := model.chat:
            usage = chat.engine.usage
            devices = ["GPU"] * (usage.video > 0) + ["CPU"] * usage.uses_cpu
            entry["runs_on"] = "upstream" if chat.config.settings.upstream else "+".join(devices)
            entry["memory"] = {"ram": usage.ram, "video": usage.video}
        return entry

    def _bot_entry(self, bot: Bot) -> Json:
        choice = self._models.find(bot.settings.get("model", ""))
        model = choice.model if choice else self._models.default
        return self._basics(bot.name, _status(model)) | {"type": "bot", "parent": model.name}

    def _pull_status(self, model: Pulled) -> Json:
        if self._pulled.is_changing(model.name):
            return {"value": "downloading", "percent": model.percent}
        error = for_clients(model.error) or "The download was interrupted. Pull it again."
        return {"value": "unloaded", "error": error}

    def _basics(self, name: str, status: Json) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "chat-sessions",
            "type": "chat",
            "default": False,
            "status": status,
        }


def _status(model: Model) -> Json:
    if model.is_downloading and not model.loaded:
        return {"value": "downloading", "percent": model.percent_downloaded}
    return {"value": model.state} | ({"error": model.error} if model.error else {})
