"""Building the service's parts from the settings."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sessions.backends.base import Backend
from sessions.backends.embedding.loader import load_embedder
from sessions.backends.loader import load_backend, load_tokenizer
from sessions.config.model_tables import ModelConfig
from sessions.config.settings import Settings
from sessions.conversation.conversations import Conversations
from sessions.conversation.open_contexts import OpenContexts
from sessions.conversation.responses.chains import Responses
from sessions.conversation.turns import Turns
from sessions.conversation.upkeep.cache_sweeper import CacheSweeper
from sessions.conversation.upkeep.expiry import Expiry
from sessions.conversation.upkeep.idle_work import IdleWork
from sessions.engine.embedding import EmbeddingEngine
from sessions.engine.engine import LocalEngine
from sessions.engine.kv_cache import disk_space
from sessions.engine.thread import EngineThread
from sessions.errors import DatabaseDamaged, InvalidRequest, StartError
from sessions.models.catalog import offered_models
from sessions.models.names import Models
from sessions.models.pool import Loadable
from sessions.prompt.affix_template import Templates
from sessions.store.store import Store
from sessions.upstream.engine import UpstreamEngine


@dataclass(frozen=True)
class Service:
    """The parts that the routes use, for the models and one database."""

    settings: Settings
    templates: Templates
    store: Store
    models: Models
    thread: EngineThread
    conversations: Conversations
    turns: Turns
    responses: Responses
    sweeper: CacheSweeper
    idle_work: IdleWork
    _parts: ExitStack

    def close(self) -> None:
        self._parts.close()


def build_service(
    settings: Settings, load: Callable[[Settings], Backend] = load_backend
) -> Service:
    """Returns once the default model can generate. Quick checks come first, to fail early."""
    with ExitStack() as undo:
        try:
            templates = Templates(settings.template_dir)
            configs = offered_models(settings)
            templates.get(settings.template)
            store = _open_store(settings)
            undo.callback(store.close)
            thread = EngineThread()
            undo.callback(thread.close)
            models = Models(configs, settings, templates, partial(_start_engine, load, thread))
            undo.callback(models.registry.close)
            sweeper = CacheSweeper(store, models)
            undo.callback(sweeper.close)
            contexts = OpenContexts()
            idle_work = IdleWork(store, models, sweeper, contexts, settings)
            undo.callback(idle_work.close)
            conversations = Conversations(store, templates, models, idle_work)
        except InvalidRequest as error:
            raise StartError(f"In the settings: {error}") from None
        except DatabaseDamaged as error:
            raise StartError(str(error)) from None
        if settings.expiry:
            undo.callback(Expiry(store, conversations, settings.expiry).close)
        return Service(
            settings,
            templates,
            store,
            models,
            thread,
            conversations,
            Turns(store, models, sweeper, idle_work, contexts),
            Responses(store, models, sweeper),
            sweeper,
            idle_work,
            undo.pop_all(),
        )


def _open_store(settings: Settings) -> Store:
    """On a full disk, the store deletes KV cache files, also other services' in this folder."""
    kv_caches = settings.kv_cache_folder.parent
    disk_space.restore_reserve(kv_caches)
    return Store(
        settings.data_folder, partial(disk_space.give_way, kv_caches, settings.data_folder)
    )


def _start_engine(
    load: Callable[[Settings], Backend], thread: EngineThread, config: ModelConfig, kv_caches: Path
) -> Loadable:
    settings = config.settings
    if config.is_embedding:
        return EmbeddingEngine(load_embedder(settings), thread)
    if not settings.upstream:
        return LocalEngine(partial(load, settings), settings, kv_caches, thread)
    # No deletion would reach the files of an earlier run with a local model.
    shutil.rmtree(kv_caches, ignore_errors=True)
    return UpstreamEngine(load_tokenizer(settings), settings)
