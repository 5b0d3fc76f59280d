"""Building the service's parts from the settings."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from sessions.backends.base import Backend
from sessions.backends.loader import load_backend, load_tokenizer
from sessions.config.settings import Settings
from sessions.conversation.cache_sweeper import CacheSweeper
from sessions.conversation.conversations import Conversations
from sessions.conversation.expiry import Expiry
from sessions.conversation.idle_work import IdleWork
from sessions.conversation.prompt.affix_template import Templates
from sessions.conversation.responses import Responses
from sessions.conversation.runner import ReplyRunner
from sessions.conversation.store.store import Store
from sessions.conversation.turns import Turns
from sessions.engine.base import Engine
from sessions.engine.engine import LocalEngine
from sessions.engine.kv_cache import disk_space
from sessions.errors import DatabaseDamaged, InvalidRequest, StartError
from sessions.upstream.engine import UpstreamEngine


@dataclass(frozen=True)
class Service:
    """The parts that the routes use, for one model and one database."""

    settings: Settings
    templates: Templates
    store: Store
    engine: Engine
    runner: ReplyRunner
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
    """Returns once the model can generate. Quick checks come first, so that they fail early."""
    with ExitStack() as undo:
        try:
            templates = Templates(settings.template_dir)
            templates.get(settings.template)
            store = _open_store(settings)
            undo.callback(store.close)
            engine = _start_engine(settings, load)
            undo.callback(engine.close)
            runner = ReplyRunner(engine, settings)
            sweeper = CacheSweeper(store, runner, engine)
            undo.callback(sweeper.close)
            idle_work = IdleWork(store, runner, engine, sweeper, settings)
            undo.callback(idle_work.close)
            conversations = Conversations(store, templates, runner, engine, idle_work, settings)
        except InvalidRequest as error:
            raise StartError(f"In the settings: {error}") from None
        except DatabaseDamaged as error:
            raise StartError(str(error)) from None
        if settings.expiry:
            undo.callback(Expiry(store, conversations, settings.expiry).close)
        responses = Responses(store, runner, engine, sweeper, conversations.format)
        return Service(
            settings,
            templates,
            store,
            engine,
            runner,
            conversations,
            Turns(store, runner, sweeper, idle_work),
            responses,
            sweeper,
            idle_work,
            undo.pop_all(),
        )


def _open_store(settings: Settings) -> Store:
    """The database takes disk space from the KV caches of any service with this cache folder."""
    kv_caches = settings.kv_cache_folder.parent
    disk_space.restore_reserve(kv_caches)
    return Store(
        settings.data_folder, partial(disk_space.give_way, kv_caches, settings.data_folder)
    )


def _start_engine(settings: Settings, load: Callable[[Settings], Backend]) -> Engine:
    if not settings.upstream:
        return LocalEngine(partial(load, settings), settings, settings.kv_cache_folder)
    # No deletion would reach the files of an earlier run with a local model.
    shutil.rmtree(settings.kv_cache_folder, ignore_errors=True)
    return UpstreamEngine(load_tokenizer(settings), settings)
