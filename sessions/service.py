"""The object graph, built from the settings."""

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
from sessions.errors import InvalidRequest, StartError
from sessions.hashing import digest
from sessions.upstream.engine import UpstreamEngine


@dataclass(frozen=True)
class Service:
    settings: Settings
    templates: Templates
    store: Store
    engine: Engine
    conversations: Conversations
    chains: Responses
    _parts: ExitStack

    @property
    def completions(self) -> ReplyRunner:
        return self.conversations.completions

    def close(self) -> None:
        self._parts.close()


def build_service(
    settings: Settings, load: Callable[[Settings], Backend] = load_backend
) -> Service:
    """Returns once the model can generate. What is quick to check comes before the model."""
    with ExitStack() as undo:
        try:
            templates = Templates(settings.template_dir)
            templates.get(settings.template)
            store = Store(settings.data_folder)
            undo.callback(store.close)
            engine: Engine = (
                UpstreamEngine(load_tokenizer(settings), settings)
                if settings.upstream
                else LocalEngine(partial(load, settings), settings, _state_folder(settings))
            )
            undo.callback(engine.close)
            conversations = Conversations(store, templates, engine, settings)
        except InvalidRequest as error:
            raise StartError(f"In the settings: {error}") from None
        if settings.expiry:
            undo.callback(Expiry(store, conversations, settings.expiry).close)
        chains = Responses(store, conversations.completions, engine, conversations.format)
        return Service(settings, templates, store, engine, conversations, chains, undo.pop_all())


def _state_folder(settings: Settings) -> Path:
    """One for each data folder, so that services which share a cache folder keep to their own."""
    return settings.cache_folder / "state" / digest(str(settings.data_folder.resolve()))[:12]
