"""One model that the service offers, and what is known of it while it is not loaded."""

import logging
import math
import re
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import cast

from sessions.backends.loader import adapter_names
from sessions.config.model_tables import ModelConfig
from sessions.conversation.queue.places import disconnect_guard
from sessions.engine.base import HEARTBEAT_SECONDS, Engine, ModelInfo, Waiting, stopping
from sessions.engine.cancellation import DisconnectCheck
from sessions.errors import ModelFailed, SessionsError, StartError
from sessions.model_files.source import find_model, on_hub, require_downloaded
from sessions.models.pool import Entry, Lease, Loadable, Recipe, Registry
from sessions.reply.generate import ReplyRunner

log = logging.getLogger(__name__)

Start = Callable[[ModelConfig, Path], Loadable]
"""Starts a model's engine, given the folder for its KV cache files."""

_FOLDERS_OF_A_PATH = re.compile(r"(?<![\w:/])/(?:[^\s/]+/)+")


class Model:
    """One offered model, whether or not it is loaded."""

    def __init__(
        self,
        config: ModelConfig,
        kv_cache_folder: Path,
        registry: Registry,
        start: Start,
        new_runner: Callable[["Model", ModelInfo], ReplyRunner],
        *,
        is_default: bool = False,
    ) -> None:
        """The default model is loaded at once, and a failure to do so is raised."""
        self.config = config
        self.kv_cache_folder = kv_cache_folder
        self.is_default = is_default
        self.runner: ReplyRunner | None = None
        """Set by the first load. It outlives an unload, so prompts need no weights."""
        self._registry = registry
        self._start = start
        self._new_runner = new_runner
        self._download: Future[None] | None = None
        self._lock = threading.Lock()
        """Keeps a load under the old settings from setting `runner` after `reconfigure`."""
        self.entry: Entry = registry.add(self._recipe(), self._load(config) if is_default else None)

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def engine(self) -> Engine | None:
        """The engine of a loaded chat model. Without a lease, it may stop at any time."""
        return None if self.config.is_embedding else cast(Engine | None, self.entry.engine)

    @property
    def adapters(self) -> frozenset[str]:
        """An upstream's adapters are known only once it has been reached."""
        runner = self.runner
        return runner.model.adapters if runner else adapter_names(self.config.settings.lora)

    @property
    def failure(self) -> Exception | None:
        engine = self.entry.engine
        return engine.failure if engine else None

    def name_with(self, adapter: str) -> str:
        """The name under which the compatible APIs offer this model with an adapter, or none."""
        if not adapter:
            return self.name
        return adapter if self.is_default else f"{self.name}:{adapter}"

    def lease(self) -> Lease:
        return self._registry.lease(self.entry)

    def wait_for_load(self, raise_if_dropped: Callable[[], None]) -> Generator[Waiting, None, None]:
        """Yield heartbeats until the model is loaded."""
        # With a lease, a long download would take the place of a model that can generate.
        while (download := self._download) and not wait([download], HEARTBEAT_SECONDS).done:
            if not self._registry.accepting:
                raise stopping()
            raise_if_dropped()
            yield Waiting()
        with self.lease() as lease:
            yield from lease.wait(raise_if_dropped)

    def require_runner(self, is_disconnected: DisconnectCheck) -> ReplyRunner:
        """`runner`, after waiting for the first load if need be."""
        while not (runner := self.runner):
            for _heartbeat in self.wait_for_load(disconnect_guard(is_disconnected)):
                pass
        return runner

    def reconfigure(self, config: ModelConfig) -> None:
        """Running requests end under the old settings, and later ones get the new."""
        is_other_model = config.settings.model != self.config.settings.model
        with self._lock:
            self.config = config
            self.runner = None
            if is_other_model:
                self._download = None
                self.download()
        self._registry.replace(self.entry, self._recipe())

    def download(self) -> None:
        """Start fetching a model from the hub in the background, so that no request has to."""
        is_running = self._download and not self._download.done()
        if not is_running and on_hub(self.config.settings.model):
            self._download = Future()
            arguments = (self.config, self._download)
            threading.Thread(target=_download, args=arguments, name="download", daemon=True).start()

    def _recipe(self) -> Recipe:
        settings = self.config.settings
        has_weights = bool(settings.upstream_command or not settings.upstream)
        idle = settings.idle_time if has_weights else None
        return Recipe(
            self.name,
            partial(self._load_on_request, self.config),
            unload_after=idle.total_seconds() if idle else math.inf,
            is_counted=has_weights and not self.config.is_embedding,
            is_computing=self._is_computing,
        )

    def _is_computing(self) -> bool:
        engine = self.engine
        return not engine or bool(engine.generating or engine.waiting)

    def _load_on_request(self, config: ModelConfig) -> Loadable:
        try:
            if download := self._download:
                download.result()
            require_downloaded(config.settings.model, weights=not config.settings.upstream)
            return self._load(config)
        except (StartError, SessionsError) as error:
            cause = " ".join(str(error).split())
            log.error("Error: %s could not be loaded. %s", config.name, cause)
        except Exception:
            log.exception("Error: %s could not be loaded.", config.name)
            cause = "The server's log has the cause."
        # A client need not learn the server's folders.
        cause = _FOLDERS_OF_A_PATH.sub("", cause)
        raise ModelFailed(f"The model {config.name!r} could not be loaded. {cause}")

    def _load(self, config: ModelConfig) -> Loadable:
        loaded = self._start(config, self.kv_cache_folder)
        if config.is_embedding:
            return loaded
        engine = cast(Engine, loaded)
        try:
            with self._lock:
                if self.runner and self.runner.model.is_like(engine.model):
                    engine.model = self.runner.model  # Prompts that were built for it stay valid.
                elif config is self.config:
                    self.runner = self._new_runner(self, engine.model)
        except BaseException:
            engine.close()
            raise
        return engine


def _download(config: ModelConfig, result: Future[None]) -> None:
    try:
        find_model(config.settings.model, weights=not config.settings.upstream)
        result.set_result(None)
    except Exception as error:
        log.error("Error: %s", error)
        result.set_exception(StartError(f"{error} SIGHUP or a restart tries again."))
