"""The models that the service offers, and choosing among them by name."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from sessions.config.model_tables import ModelConfig
from sessions.config.settings import Settings
from sessions.conversation.queue.places import ConversationLocks
from sessions.engine.base import CacheOwner, Engine, ModelInfo
from sessions.engine.kv_cache.files import CacheFiles, cache_folders
from sessions.errors import InvalidRequest, NotFound
from sessions.hashing import digest
from sessions.models.model import Model, Start
from sessions.models.pool import Registry
from sessions.params.memory import Memory, MemoryFields
from sessions.params.sampling import DEFAULT_PARAMS, SamplingParams
from sessions.prompt.affix_template import DEFAULT, MODEL, Templates
from sessions.prompt.builder import PromptBuilder
from sessions.records import Conversation, Format
from sessions.reply.generate import ReplyRunner


class Models:
    """Finds the model for a request. Any thread may use it."""

    def __init__(
        self, configs: Sequence[ModelConfig], settings: Settings, templates: Templates, start: Start
    ) -> None:
        """Returns once the default model, which is the first of `configs`, can generate."""
        self.registry = Registry(settings.max_loaded)
        self.locks = ConversationLocks(
            max_waiting_per_lock=settings.max_waiting_per_conversation,
            max_requests=settings.slots + settings.max_waiting,
        )
        self.kv_cache_folder = settings.kv_cache_folder
        self.memory = Memory().overridden_by(MemoryFields.parse(settings.memory, settings).given())
        """The server's defaults, which are the same for all models."""
        self._templates = templates
        self._start = start
        self._check(configs)
        try:
            self.default = self._new_model(configs[0], self.kv_cache_folder, is_default=True)
        except BaseException:
            self.registry.close()
            raise
        self.offered = [self.default]
        self.known: dict[str, Model] = {"": self.default}
        """By name in lower case. It keeps those that a reload took away, as they may be loaded."""
        self._offer(configs[1:])
        for folder in cache_folders(self.kv_cache_folder):
            if folder not in (model.kv_cache_folder for model in self.offered):
                shutil.rmtree(folder, ignore_errors=True)
            elif folder != self.kv_cache_folder:
                CacheFiles(folder).delete_unfinished()

    @property
    def chat_models(self) -> list[Model]:
        return [model for model in self.offered if not model.config.is_embedding]

    def reconfigure(self, configs: Sequence[ModelConfig], max_loaded: int) -> list[Model]:
        """Apply reread settings, or raise and change nothing. Returns the changed models."""
        self._check(configs)
        self.registry.max_loaded = max_loaded
        before = {model: model.config for model in self.offered}
        if not _is_same(self.default.config, configs[0]):
            self.default.reconfigure(configs[0])
        if not (self.default.runner and self.default.engine):
            self.default.download()
        self._offer(configs[1:])
        for model in before.keys() - self.offered:
            model.reconfigure(model.config)  # This unloads it.
        return [model for model in self.offered if model.config is not before.get(model)]

    def find(self, name: str) -> Model | None:
        """Case does not matter, nor does the `:latest` that Ollama's clients add."""
        wanted = name.strip().casefold()
        for spelling in (wanted, wanted.removesuffix(":latest")):
            for model in self.offered:
                if model.name.casefold() == spelling:
                    return model
        return None

    def named(self, name: str) -> Model:
        if not (model := self.find(name)):
            raise NotFound(f"There is no such model. {_choices(self.offered)}", field="model")
        return model

    def for_chat(self, requested: str = "", conversation: Conversation | None = None) -> Model:
        """The model that a request names, or else its conversation's settings, or the default."""
        name = requested or (conversation.settings.get("model") if conversation else "")
        if not name:
            return self.default
        model = self.find(name)
        if model and not model.config.is_embedding:
            return model
        chat_models = self.chat_models
        if not model and len(chat_models) == 1:  # Releases with one model ignored the field.
            return self.default
        source = "" if requested else " in the conversation's stored settings"
        kind = "an embedding model" if model else "not offered"
        problem = f"{name[:80]!r}{source} is {kind}. {_choices(chat_models)}"
        raise InvalidRequest.about("model", problem)

    def for_compatible_api(self, name: str) -> tuple[Model, SamplingParams]:
        """The model and the `lora` for a name of `Model.name_with`, or else the default model."""
        if self.find(name):
            return self.for_chat(name), DEFAULT_PARAMS
        if name in self.default.adapters:
            return self.default, DEFAULT_PARAMS.replace(lora=name)
        model_name, _, adapter = name.rpartition(":")
        if not (model := self.find(model_name)) or model.config.is_embedding:
            return self.default, DEFAULT_PARAMS
        if model.config.settings.upstream:  # Only the upstream knows its adapters.
            model.require_runner(lambda: False)
        # Ollama's clients put a size or a quantisation there, such as MODEL:7b.
        is_adapter = adapter in model.adapters
        return model, DEFAULT_PARAMS.replace(lora=adapter) if is_adapter else DEFAULT_PARAMS

    def format_for_new(self, model: Model) -> Format:
        """The format that a new conversation stores, if it names none."""
        if model.runner and len(self.chat_models) == 1:
            return model.runner.format
        return self._format(model, has_template=True)  # It may go on under a model that has one.

    def engines(self) -> list[tuple[Model, Engine]]:
        """The chat models that are loaded."""
        return [(model, engine) for model in self.known.values() if (engine := model.engine)]

    def files_of_unloaded(self, loaded: Sequence[tuple[Model, Engine]]) -> list[CacheFiles]:
        """The KV cache files that none of these engines looks after."""
        in_use = {model.kv_cache_folder for model, _ in loaded}
        return [CacheFiles(f) for f in cache_folders(self.kv_cache_folder) if f not in in_use]

    def forget(self, cache_owner: CacheOwner) -> None:
        """`Engine.forget`, for every model."""
        loaded = self.engines()
        for _, engine in loaded:
            engine.forget(cache_owner)
        for files in self.files_of_unloaded(loaded):
            files.forget(cache_owner)

    def _check(self, configs: Sequence[ModelConfig]) -> None:
        for config in configs:
            self._templates.get(config.settings.template)

    def _offer(self, configs: Sequence[ModelConfig]) -> None:
        known = dict(self.known)
        for config in configs:
            key = config.name.casefold()
            if key not in known:
                name = f"{self.kv_cache_folder.name}-{digest(key)[:12]}"
                known[key] = self._new_model(config, self.kv_cache_folder.with_name(name))
            elif not _is_same(known[key].config, config):
                known[key].reconfigure(config)
            known[key].download()
        self.known = known
        self.offered = [self.default, *(known[config.name.casefold()] for config in configs)]

    def _new_model(self, config: ModelConfig, folder: Path, *, is_default: bool = False) -> Model:
        return Model(
            config, folder, self.registry, self._start, self._new_runner, is_default=is_default
        )

    def _new_runner(self, model: Model, info: ModelInfo) -> ReplyRunner:
        settings = model.config.settings
        # Another model's `template` stands in for its own, so no conversation takes it elsewhere.
        own_affixes = None if model.is_default else self._templates.get(settings.template).affixes
        prompts = PromptBuilder(info, self.memory, own_affixes)
        format = self._format(model, has_template=bool(prompts.chat_template or own_affixes))
        return ReplyRunner(info, settings, prompts, format, self.locks, model.lease)

    def _format(self, model: Model, *, has_template: bool) -> Format:
        settings = model.config.settings
        format = self._templates.get(settings.template if model.is_default else MODEL)
        if format.template == MODEL and (settings.legacy or not has_template):
            return self._templates.get(DEFAULT)
        return format


def _is_same(one: ModelConfig, other: ModelConfig) -> bool:
    return (
        one.is_embedding == other.is_embedding and one.settings.of_model == other.settings.of_model
    )


def _choices(models: Sequence[Model]) -> str:
    return f"Choose one of: {', '.join(repr(model.name) for model in models)}."
