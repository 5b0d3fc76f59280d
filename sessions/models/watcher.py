"""Follows what other programs do to models: `sessions models pull` and `rm`, or a `cp`."""

import logging
import shutil
import threading

from sessions.config.settings import Settings
from sessions.model_files.pulled import PulledModels
from sessions.models.model import Model
from sessions.models.names import Models
from sessions.models.pool import Pool
from sessions.models.reload import reload
from sessions.plumbing.periodic import Periodic
from sessions.prompt.affix_template import Templates

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 20  # For the replies of a model whose file a writer waits for.


class ModelWatcher(Periodic):
    def __init__(
        self, models: Models, pool: Pool, settings: Settings, templates: Templates
    ) -> None:
        self._models, self._pool = models, pool
        self._settings, self._templates = settings, templates
        self._pulled = PulledModels(settings.data_folder)
        self._paths: dict[str, str] = {}
        self._removed: set[Model] = set()
        self._lock = threading.Lock()
        super().__init__("Watching the models")

    def reload(self, settings: Settings) -> None:
        """Apply settings that were read again, or raise and change nothing."""
        with self._lock:
            reload(self._models, self._pool, settings, self._templates)
            self._settings = settings

    def pause(self) -> float:
        return _POLL_SECONDS

    def work(self) -> None:
        for model in self._pool.models:
            if (loaded := model.loaded) and model.is_file_wanted:
                loaded.engine.stop(_GRACE_SECONDS)
                self._pool.reconsider()
        with self._lock:
            if (paths := self._pulled.paths()) != self._paths:
                self._offer_pulled(paths)
        for model in [model for model in self._removed if model.state == "unloaded"]:
            self._removed.remove(model)
            if not model.is_offered:
                shutil.rmtree(model.kv_cache_folder, ignore_errors=True)

    def _offer_pulled(self, paths: dict[str, str]) -> None:
        before, self._paths = self._paths, paths
        offered = self._models.offered
        self._removed |= {model for model in offered if model.name in before.keys() - paths.keys()}
        is_current = paths.items() <= {(m.name, m.config.settings.model) for m in offered}
        if self._removed or not is_current:
            reload(self._models, self._pool, self._settings, self._templates)
