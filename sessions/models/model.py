"""One model of the service, whether or not it is loaded."""

import logging
import math
import re
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Literal

from sessions.backends.loader import adapter_names
from sessions.config.model_tables import ModelConfig
from sessions.errors import StartError
from sessions.model_files.source import find_model, on_hub
from sessions.models.drain import Drain
from sessions.models.file_guard import FileGuard
from sessions.models.lease import Lease, Loaded, LoadedChat
from sessions.reply.plan import Profile

log = logging.getLogger(__name__)

_FOLDERS_OF_A_PATH = re.compile(r"(?<![\w:/])/(?:[^\s/]+/)+")


class Model:
    """Its settings and its state. Any thread may read them, and only `Pool` changes them."""

    def __init__(self, config: ModelConfig, kv_cache_folder: Path, is_default: bool) -> None:
        self.config = config
        self.kv_cache_folder = kv_cache_folder
        self.is_default = is_default
        self.is_offered = True
        """False once a reload has removed it."""
        self.download: Future[None] | None = None
        self.percent_downloaded = 0
        self.error: str | None = None
        """Why its last download or load failed, until the next one begins."""
        self.needs_memory = False
        """Whether it waits for another model to leave, as too little memory is free."""
        self.file_guard: FileGuard | None = None
        self.path: Path | None = None
        """The files of its last load."""
        self.state: Literal["unloaded", "loading", "loaded", "unloading"] = "unloaded"
        self.loaded: Loaded | None = None
        self.profile: Profile | None = None
        """From the last load with the present settings, if it is a chat model."""
        self.holders: set[Lease] = set()
        self.waiting: list[Lease] = []
        self.unload_requests = 0
        """The requests that wait for it to be unloaded."""
        self.drain: Drain | None = None
        self.loaded_at = self.last_used = 0.0
        self.load_seconds = 0.0
        """How long its last load took."""
        self.unloads = 0
        self.keep_alive: float | None = None
        """The seconds that a client has asked for in place of --unload-after, for this load."""

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def chat(self) -> LoadedChat | None:
        """Without a lease, its engine may stop at any time."""
        loaded = self.loaded
        return loaded if isinstance(loaded, LoadedChat) else None

    @property
    def failure(self) -> Exception | None:
        loaded = self.loaded
        return loaded.engine.failure if loaded else None

    @property
    def adapters(self) -> frozenset[str]:
        """An upstream's adapters are known only once it has been reached."""
        profile = self.profile
        return profile.info.adapters if profile else adapter_names(self.config.settings.lora)

    @property
    def may_see(self) -> bool:
        """Only a load tells for sure."""
        settings, profile = self.config.settings, self.profile
        if settings.upstream or self.config.is_embedding:
            return False
        return bool(profile.info.vision) if profile else settings.may_see

    @property
    def is_idle(self) -> bool:
        return not (self.holders or self.waiting)

    @property
    def is_computing(self) -> bool:
        """False if its leases only wait for their clients to read."""
        if not all(lease.has_submitted for lease in self.holders):
            return True
        return bool(self.chat and (self.chat.engine.generating or self.chat.engine.waiting))

    @property
    def is_file_wanted(self) -> bool:
        guard = self.file_guard
        return bool(guard and guard.is_wanted)

    @property
    def is_downloading(self) -> bool:
        return bool(self.download and not self.download.done())

    @property
    def is_local(self) -> bool:
        return not self.config.settings.upstream

    @property
    def counts_as_loaded(self) -> bool:
        """Whether --max-loaded applies to it."""
        return self._has_weights and not self.config.is_embedding

    @property
    def unload_after(self) -> float:
        if self.keep_alive is not None and self._has_weights:
            return self.keep_alive
        idle = self.config.settings.idle_time
        return idle.total_seconds() if idle and self._has_weights else math.inf

    def name_with(self, adapter: str) -> str:
        """The name under which the compatible APIs offer this model with an adapter, or none."""
        if not adapter:
            return self.name
        return adapter if self.is_default else f"{self.name}:{adapter}"

    def start_download(self) -> None:
        """Fetch a model from the hub in the background, so that no request has to."""
        if not self.is_downloading and any(map(on_hub, self.config.settings.sources)):
            self.download, self.percent_downloaded, self.error = Future(), 0, None
            arguments = (self.config, self.download)
            threading.Thread(
                target=self._fetch, args=arguments, name="download", daemon=True
            ).start()

    def release_files(self) -> None:
        if guard := self.file_guard:
            self.file_guard = None
            guard.close()

    def _fetch(self, config: ModelConfig, result: Future[None]) -> None:
        def on_progress(percent: int) -> None:
            self.percent_downloaded = percent

        settings = config.settings
        try:
            for source in settings.sources:
                find_model(source, weights=not settings.upstream, on_progress=on_progress)
            result.set_result(None)
        except Exception as error:
            log.error("Error: %s", error)
            if result is self.download:
                self.error = for_clients(error)
            result.set_exception(StartError(f"{error} SIGHUP or a restart tries again."))

    @property
    def _has_weights(self) -> bool:
        settings = self.config.settings
        return bool(settings.upstream_command or not settings.upstream)


def for_clients(cause: object) -> str:
    """On one line, and without the server's folders."""
    return _FOLDERS_OF_A_PATH.sub("", " ".join(str(cause).split()))
