"""Follows what other programs do to models: `sessions models pull` and `rm`, or a `cp`."""

import logging
import shutil
import threading
from dataclasses import replace
from pathlib import Path

from sessions.config.model_tables import ModelConfig
from sessions.config.settings import Settings
from sessions.model_files.pulled import PulledModels
from sessions.model_files.source import on_hub, present_model
from sessions.models.catalog import pulled_config
from sessions.models.model import Model
from sessions.models.names import Models
from sessions.models.pool import Pool
from sessions.models.reload import offer_further, reload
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
        """Unlike a reload, this leaves every other model as it is."""
        default, *further = self._models.offered
        configs = {model: self._updated(model, paths) for model in self._models.offered}
        self._pool.reconfigure(default, configs.pop(default) or default.config)
        self._removed |= {model for model in further if not configs[model]}
        kept = list(filter(None, configs.values()))
        taken = {config.name.casefold(): config for config in (default.config, *kept)}
        for name in paths.keys() - self._paths.keys():
            if not (other := taken.get(name.casefold())):
                kept.append(pulled_config(self._settings, name, paths[name]))
            elif present_model(other.settings.model, weights=True) != Path(paths[name]):
                log.warning("The pulled %s is not offered, as another model has that name.", name)
        offer_further(self._models, self._pool, kept)
        self._paths = paths

    def _updated(self, model: Model, paths: dict[str, str]) -> ModelConfig | None:
        """None if it was pulled, and is removed."""
        config, source = model.config, model.config.settings.model
        for name, old_path in self._paths.items():
            if source == old_path != paths.get(name):
                if name not in paths:
                    return None
                return config._replace(settings=replace(config.settings, model=paths[name]))
        newest = present_model(source, weights=True) if model.is_local and model.loaded else None
        if on_hub(source) and newest != model.path and str(newest) in paths.values():
            self._pool.reconfigure(model, config._replace())  # The same settings, for new files.
        return model.config
