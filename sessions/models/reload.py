"""Offering the models that the settings list: at the start, and again at each reload."""

import logging
import threading
from collections.abc import Sequence
from functools import partial

from sessions.backends.loader import find_adapters
from sessions.config.model_tables import ModelConfig
from sessions.config.settings import Settings
from sessions.engine.cancellation import Cancellation
from sessions.engine.kv_cache.files import further_folder
from sessions.errors import Busy, ModelFailed
from sessions.model_files.source import find_model, on_hub
from sessions.models.catalog import offered_models, recognised
from sessions.models.model import Model
from sessions.models.names import Models
from sessions.models.pool import Pool
from sessions.prompt.affix_template import Templates

log = logging.getLogger(__name__)


def checked_configs(settings: Settings, templates: Templates) -> list[ModelConfig]:
    """The default model's come first."""
    configs = offered_models(settings)
    for config in configs:
        templates.get(config.settings.template)
    return configs


def offer_further(models: Models, pool: Pool, configs: Sequence[ModelConfig]) -> None:
    """Make `configs` the models beside the default one."""
    known = _further_by_name(pool)
    further = []
    for config in configs:
        if model := known.pop(config.name.casefold(), None):
            _reconfigure(pool, model, config)
        else:
            folder = further_folder(models.default.kv_cache_folder, config.name)
            pool.add(model := Model(config, folder, is_default=False))
        model.start_download()
        if model.download and not config.states_kind:
            model.download.add_done_callback(partial(_recognise, pool, model))
        further.append(model)
    models.offered = [models.default, *further]
    for model in known.values():
        pool.reconfigure(model, None)


def reload(models: Models, pool: Pool, settings: Settings, templates: Templates) -> None:
    """Apply settings that were read again, or raise and change nothing."""
    default, *further = configs = checked_configs(settings, templates)
    known = _further_by_name(pool)
    for config in configs:  # A typing error must not take a working model away.
        model = models.default if config is default else known.get(config.name.casefold())
        if model and model.loaded:
            find_adapters(config.settings.lora)
            for source in config.settings.sources:
                if not on_hub(source):
                    find_model(source)

    before = {model: model.config for model in models.offered}
    working = [model for model in before if model.loaded or model.is_default]
    pool.max_loaded = settings.max_loaded
    _reconfigure(pool, models.default, default)
    if not (models.default.profile and models.default.loaded):
        models.default.start_download()
    offer_further(models, pool, further)

    changed = [model for model in models.offered if model.config is not before.get(model)]
    offered = ", ".join(model.name for model in models.offered)
    log.info("Reread the models: %s. New or changed: %d.", offered, len(changed))
    for model in set(changed).intersection(working):
        arguments = (pool, model, before[model])
        threading.Thread(target=_load_or_go_back, args=arguments, daemon=True).start()


def _recognise(pool: Pool, model: Model, _: object) -> None:
    if model.is_offered:
        pool.reconfigure(model, recognised(model.config))


def _further_by_name(pool: Pool) -> dict[str, Model]:
    return {model.name.casefold(): model for model in pool.models if not model.is_default}


def _reconfigure(pool: Pool, model: Model, new: ModelConfig) -> None:
    old = model.config
    is_same = (old.is_embedding, old.settings.of_model) == (new.is_embedding, new.settings.of_model)
    pool.reconfigure(model, old if is_same else new)


def _load_or_go_back(pool: Pool, model: Model, old: ModelConfig) -> None:
    """Only a load shows whether a change works, as with an adapter for another model."""
    new = model.config
    try:
        pool.load(model, Cancellation())
    except ModelFailed:
        if model.config is new and model.is_offered:
            pool.reconfigure(model, old)
            log.error("Error: %s goes back to its earlier settings.", old.name)
    except Busy:  # The service is stopping.
        pass
