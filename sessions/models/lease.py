"""A request's hold on a loaded model."""

import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from sessions.config.model_tables import ModelConfig
from sessions.engine.base import Engine, EventStream, Request, Waiting, heartbeats, stopping
from sessions.engine.cancellation import Cancellation
from sessions.engine.embedding import EmbeddingEngine
from sessions.errors import Busy, InvalidRequest, SessionsError
from sessions.plumbing.shutdown import Shutdown
from sessions.reply.plan import Profile


class LoadedChat(NamedTuple):
    config: ModelConfig
    engine: Engine
    profile: Profile


class LoadedEmbedding(NamedTuple):
    config: ModelConfig
    engine: EmbeddingEngine


Loaded = LoadedChat | LoadedEmbedding
"""The outcome of one load, with the settings that it had."""


class Lease:
    """Carries an engine together with the profile that builds its prompts. `Pool` grants it."""

    def __init__(self, last_profile: Profile | None, shutdown: Shutdown, is_patient: bool) -> None:
        self._profile = last_profile
        self._shutdown = shutdown
        self._error: SessionsError | None = None
        self.is_patient = is_patient
        """It waits for the next load, however long the model takes to leave."""
        self.arrived = time.monotonic()
        self.decided = threading.Event()
        self.loaded: Loaded | None = None
        """Set while the lease is held."""
        self.has_submitted = False

    def wait(self, cancellation: Cancellation) -> Iterator[Waiting]:
        """Yield heartbeats until the model is loaded, or raise why it is not."""
        for heartbeat in heartbeats(self.decided.wait, cancellation):
            if self._shutdown.has_begun:
                raise stopping()
            if cancellation.reason and self._profile:  # A cancelled reply needs no engine.
                return
            yield heartbeat
        if self._error:  # A copy, as several threads raise it.
            raise type(self._error)(str(self._error), **self._error.details)

    @property
    def profile(self) -> Profile:
        if not self._profile:
            raise InvalidRequest.about("model", "has become an embedding model, by a reload.")
        return self._profile

    @property
    def embedding_engine(self) -> EmbeddingEngine:
        if not isinstance(self.loaded, LoadedEmbedding):
            raise InvalidRequest.about("model", "has become a chat model, by a reload.")
        return self.loaded.engine

    def submit(self, request: Request) -> EventStream:
        if not isinstance(loaded := self.loaded, LoadedChat):
            raise Busy("The reply was read too slowly, and its model was unloaded. Send it again.")
        stream = loaded.engine.submit(request)
        self.has_submitted = True
        return stream

    def grant(self, loaded: Loaded) -> None:
        self.loaded = loaded
        self._profile = loaded.profile if isinstance(loaded, LoadedChat) else None
        self.decided.set()

    def refuse(self, error: SessionsError) -> None:
        self._error = error
        self.decided.set()
