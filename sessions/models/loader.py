"""One load of a model: starting its engine, and making its profile."""

import logging
import shutil
from collections.abc import Callable
from functools import partial

from sessions.backends.base import Backend
from sessions.backends.embedding.loader import load_embedder
from sessions.backends.loader import fits_in_free_memory, load_tokenizer
from sessions.config.model_tables import ModelConfig
from sessions.config.settings import Settings
from sessions.engine.base import Engine, ModelInfo
from sessions.engine.embedding import EmbeddingEngine
from sessions.engine.engine import LocalEngine
from sessions.engine.thread import EngineThread
from sessions.errors import ModelFailed, SessionsError, StartError
from sessions.model_files.source import present_model, require_downloaded
from sessions.models.file_guard import FileGuard
from sessions.models.lease import Loaded, LoadedChat, LoadedEmbedding
from sessions.models.model import Model, for_clients
from sessions.params.sampling import ChatFields
from sessions.pictures.picture import ReadPicture
from sessions.prompt.affix_template import DEFAULT, MODEL, Templates
from sessions.prompt.builder import PromptBuilder
from sessions.records import Format
from sessions.reply.params import ParamResolver, compile_constraints
from sessions.reply.plan import Profile
from sessions.upstream.engine import UpstreamEngine

log = logging.getLogger(__name__)


class Loader:
    def __init__(
        self,
        load_backend: Callable[[Settings], Backend],
        thread: EngineThread,
        templates: Templates,
        read_picture: ReadPicture,
    ) -> None:
        self._read_picture = read_picture
        self._load_backend = load_backend
        self._thread = thread
        self._templates = templates

    def fits(self, config: ModelConfig) -> bool:
        """Whether enough memory is free for a chat model. If in doubt, its load will tell."""
        settings = config.settings
        try:
            is_here = all(present_model(source, weights=True) for source in settings.sources)
            return bool(settings.upstream) or not is_here or fits_in_free_memory(settings)
        except Exception:
            log.exception("The memory that %s needs could not be estimated.", config.name)
            return True

    def load(self, model: Model, config: ModelConfig) -> Loaded:
        """Returns once the model is ready. A reload may meanwhile replace `model.config`."""
        model.error = None
        model.file_guard = None if config.settings.upstream else FileGuard(config.settings)
        try:
            loaded = self._load(model, config)
        except BaseException:
            model.release_files()
            raise
        model.path = present_model(config.settings.model, weights=True)
        return loaded

    def _load(self, model: Model, config: ModelConfig) -> Loaded:
        if config.is_embedding:
            embedder = load_embedder(config.settings)
            return LoadedEmbedding(config, EmbeddingEngine(embedder, self._thread))
        last = model.profile
        engine = self._start_engine(model, config.settings)
        try:
            if last and last.info.is_like(engine.model):  # Its tokenizer has built tables by now.
                engine.model = last.info
                return LoadedChat(config, engine, last)
            return LoadedChat(config, engine, self._profile(model, config.settings, engine.model))
        except BaseException:
            engine.close()
            raise

    def load_for_requests(self, model: Model, config: ModelConfig) -> Loaded | ModelFailed:
        """The failure is not raised, as a traceback would hold the weights."""
        try:
            if model.download:
                model.download.result()
            for source in config.settings.sources:
                require_downloaded(source, weights=not config.settings.upstream)
            return self.load(model, config)
        except (StartError, SessionsError) as error:
            cause = " ".join(str(error).split())
            log.error("Error: %s could not be loaded. %s", config.name, cause)
        except Exception:
            log.exception("Error: %s could not be loaded.", config.name)
            cause = "The server's log has the cause."
        model.error = for_clients(cause)
        return ModelFailed(f"The model {config.name!r} could not be loaded. {model.error}")

    def _start_engine(self, model: Model, settings: Settings) -> Engine:
        if not settings.upstream:
            load = partial(self._load_backend, settings)
            return LocalEngine(
                load, settings, model.kv_cache_folder, self._thread, self._read_picture
            )
        # No deletion would reach the files of an earlier run with a local model.
        shutil.rmtree(model.kv_cache_folder, ignore_errors=True)
        return UpstreamEngine(load_tokenizer(settings), settings)

    def _profile(self, model: Model, settings: Settings, info: ModelInfo) -> Profile:
        # Another model's `template` stands in for its own, so no conversation takes it elsewhere.
        own_affixes = None if model.is_default else self._templates.get(settings.template).affixes
        prompts = PromptBuilder(info, own_affixes)
        has_template = bool(prompts.renderer.chat_template or own_affixes)
        format = default_format(model, self._templates, has_template=has_template)
        configured = ChatFields.parse(settings.generation, settings).sampling_params()
        params = ParamResolver(info, settings.model_name, configured)
        compile_constraints(params.resolve())
        return Profile(settings.model_name, prompts, params, format, settings.max_reply_logprobs)


def default_format(model: Model, templates: Templates, *, has_template: bool) -> Format:
    """The format of a prompt for this model, if the request names none."""
    settings = model.config.settings
    format = templates.get(settings.template if model.is_default else MODEL)
    if format.template == MODEL and (settings.legacy or not has_template):
        return templates.get(DEFAULT)
    return format
