"""Building the service's parts from the settings."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sessions.backends.base import Backend
from sessions.backends.loader import load_backend, load_tokenizer
from sessions.config.settings import Settings
from sessions.conversation.conversations import Conversations
from sessions.conversation.expiry import Expiry
from sessions.conversation.prompt.affix_template import Templates
from sessions.conversation.responses import Responses
from sessions.conversation.runner import ReplyRunner
from sessions.conversation.store.store import Store
from sessions.engine.base import Engine
from sessions.engine.engine import LocalEngine
from sessions.errors import DatabaseDamaged, InvalidRequest, StartError
from sessions.hashing import digest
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
    responses: Responses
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
            store = Store(settings.data_folder)
            undo.callback(store.close)
            engine: Engine = (
                UpstreamEngine(load_tokenizer(settings), settings)
                if settings.upstream
                else LocalEngine(partial(load, settings), settings, _kv_cache_folder(settings))
            )
            undo.callback(engine.close)
            runner = ReplyRunner(engine, settings)
            conversations = Conversations(store, templates, runner, engine, settings)
        except InvalidRequest as error:
            raise StartError(f"In the settings: {error}") from None
        except DatabaseDamaged as error:
            raise StartError(str(error)) from None
        if settings.expiry:
            undo.callback(Expiry(store, conversations, settings.expiry).close)
        responses = Responses(store, runner, engine, conversations.format)
        return Service(
            settings, templates, store, engine, runner, conversations, responses, undo.pop_all()
        )


def _kv_cache_folder(settings: Settings) -> Path:
    """The disk tier of the KV cache. Services that share a cache folder each get their own."""
    return settings.cache_folder / "state" / digest(str(settings.data_folder.resolve()))[:12]
