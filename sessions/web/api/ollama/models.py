"""The routes of Ollama's API that describe models, and those that would manage them."""

import time
from datetime import timedelta
from shlex import quote

from sessions.caller import Caller
from sessions.errors import Unsupported
from sessions.hashing import digest
from sessions.models.description import Description, describe
from sessions.models.model import Model
from sessions.records import Json, timestamp
from sessions.service import Service
from sessions.web.api.ollama.bodies import ModelBody
from sessions.web.http.routing import Route
from sessions.web.http.streaming import json_reply

_VERSION = "0.24.0"  # The release of Ollama whose API this follows. Clients test it for features.
_FOREVER_SECONDS = 100 * 365 * 86400


class OllamaModelRoutes:
    def __init__(self, service: Service) -> None:
        self._service, self._models = service, service.models
        self._started = timestamp()
        self.routes = [
            Route("GET", "/api/version", self.version),
            Route("GET", "/api/tags", self.tags),
            Route("GET", "/api/ps", self.loaded),
            Route("POST", "/api/show", self.show),
            Route("POST", "/api/pull", self.pull),
            Route("POST", "/api/create", self.create),
            Route("DELETE", "/api/delete", self.delete),
        ]

    def version(self) -> bytes:
        """Ollama: get the version of its API."""
        return json_reply({"version": _VERSION})

    def tags(self, caller: Caller) -> bytes:
        """Ollama: list the models, their LoRA adapters and the bots."""
        offered, bots = self._models.offered, self._service.store.bots.all(caller.owner)
        names = {m.name_with(each): m for m in offered for each in ("", *sorted(m.adapters))}
        for bot in bots:
            choice = self._models.find(bot.settings.get("model", ""))
            names.setdefault(bot.name, choice.model if choice else self._models.default)
        return json_reply({"models": [self._entry(*each) for each in names.items()]})

    def loaded(self) -> bytes:
        """Ollama: list the models that are in memory."""
        entries = []
        for model in filter(lambda model: model.loaded, self._models.offered):
            seconds = min(model.last_used + model.unload_after - time.monotonic(), _FOREVER_SECONDS)
            entry = {**self._entry(model.name, model), "size_vram": 0, "context_length": 0}
            if chat := model.chat:
                usage = chat.engine.usage
                entry |= {"size": usage.ram + usage.video, "size_vram": usage.video}
                entry["context_length"] = chat.profile.info.context
            entries.append(entry | {"expires_at": timestamp(timedelta(seconds=seconds))})
        return json_reply({"models": entries})

    def show(self, body: ModelBody, caller: Caller) -> bytes:
        """Ollama: describe a model, without loading it."""
        choice = self._models.find(body.model) or self._service.answering.choose(
            body.model, caller.owner
        )
        files, profile = describe(choice.model.config), choice.model.profile
        family = files.architecture or "unknown"
        context = profile.info.context if profile else files.context
        return json_reply(
            {
                "modelfile": "",
                "template": (profile and profile.info.tokenizer.chat_template) or "",
                "details": _details(files),
                "model_info": {"general.architecture": family, f"{family}.context_length": context},
                "capabilities": _capabilities(choice.model),
                "modified_at": self._started,
            }
        )

    def pull(self, body: ModelBody) -> bytes:
        """Ollama: succeed for a model that is offered, or else say how to download one."""
        if self._models.find(body.model):
            return json_reply({"status": "success"})
        is_on_hub = "/" in body.model
        name = quote(body.model[:200]) if is_on_hub else "OWNER/REPO:Q4_K_M"
        problem = "Models come from Hugging Face, and are not pulled over HTTP."
        raise Unsupported(f"{problem} On the service's machine, run: sessions models pull {name}")

    def create(self, body: ModelBody) -> bytes:
        """Ollama: say how to make a bot, which takes the place of a Modelfile."""
        name = quote(body.model[:200] or "NAME")
        problem = "A model with a persona and settings of its own is a bot here."
        raise Unsupported(f"{problem} Run: sessions bots put {name} --system TEXT")

    def delete(self, body: ModelBody) -> bytes:
        """Ollama: say how to delete a model."""
        name = quote(body.model[:200].removesuffix(":latest") or "NAME")
        problem = "Models are not deleted over HTTP."
        raise Unsupported(f"{problem} On the service's machine, run: sessions models rm {name}")

    def _entry(self, name: str, model: Model) -> dict[str, object]:
        files, tagged = describe(model.config), name if ":" in name else f"{name}:latest"
        return {
            "name": tagged,
            "model": tagged,
            "modified_at": self._started,
            "size": files.size or 0,
            "digest": digest(name, files.size),
            "details": _details(files),
        }


def _details(files: Description) -> Json:
    return {
        "parent_model": "",
        "format": "gguf",
        "family": files.architecture or "",
        "families": [files.architecture] if files.architecture else [],
        "parameter_size": "",
        "quantization_level": files.quantisation or "",
    }


def _capabilities(model: Model) -> list[str]:
    """Only a model that has been loaded is known to think or to see."""
    if model.config.is_embedding:
        return ["embedding"]
    profile = model.profile
    thinks, sees = profile and profile.prompts.renderer.think_syntax, profile and model.may_see
    return ["completion", "tools", *["thinking"] * bool(thinks), *["vision"] * bool(sees)]
