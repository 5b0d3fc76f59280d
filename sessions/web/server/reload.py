"""SIGHUP, which rereads the API key file, and the models and their adapters."""

import logging
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from sessions.backends.loader import find_adapters
from sessions.config.api_keys import ApiKeys
from sessions.config.loading import with_keys_from_file
from sessions.config.model_tables import ModelConfig
from sessions.config.settings import Settings
from sessions.errors import Busy, ModelFailed, SessionsError, StartError
from sessions.model_files.source import find_model, on_hub
from sessions.models.catalog import offered_models
from sessions.models.model import Model
from sessions.service import Service
from sessions.web.api.exllama_ws.server import WebsocketServer
from sessions.web.app import Application

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1

Reread = Callable[[], Settings]
"""Loads the settings again, from the flags, variables and file that the start had."""


def forward_sighup(arbiter: Any) -> None:
    """Have gunicorn's arbiter pass the signal on, where it would replace the worker."""
    arbiter.handle_hup = lambda: arbiter.kill_workers(signal.SIGHUP)


def block_sighup() -> None:
    """Call before the worker has threads. They inherit the block, and so do child processes.

    So a signal to the whole process group does not end a compiler or an upstream.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})


def reload_on_sighup(app: Application, websocket: WebsocketServer | None, reread: Reread) -> None:
    def wait_for_signals() -> None:
        while signal.sigwait({signal.SIGHUP}):
            _reload_keys(app, websocket)
            while app.service is None:
                # The start may have read the file already, and keys must not wait for the load.
                if signal.sigtimedwait({signal.SIGHUP}, _POLL_SECONDS):
                    _reload_keys(app, websocket)
            _reload_models(app.service, reread)

    threading.Thread(target=wait_for_signals, name="reload", daemon=True).start()


def _reload_models(service: Service, reread: Reread) -> None:
    models = service.models
    working = [model for model in models.offered if model.entry.engine or model.is_default]
    old_configs = {model: model.config for model in working}
    try:
        settings = reread()
        configs = offered_models(settings)
        for config in configs:  # A typing error must not take a working model away.
            is_default = config is configs[0]
            model = models.default if is_default else models.find(config.name)
            if model and model.entry.engine:
                _check_files(config.settings)
        changed = models.reconfigure(configs, settings.max_loaded)
    except (StartError, SessionsError) as error:
        log.error("Error: The models are unchanged. %s", error)
        return
    except Exception:  # This thread must live on, as it also rereads the API keys.
        log.exception("Error: The models could not be reread.")
        return
    offered = ", ".join(model.name for model in models.offered)
    log.info("Reread the models: %s. New or changed: %d.", offered, len(changed))
    for model in changed:
        if old := old_configs.get(model):
            threading.Thread(target=_load_or_go_back, args=(model, old), daemon=True).start()


def _check_files(settings: Settings) -> None:
    find_adapters(settings.lora)
    if not on_hub(settings.model):
        find_model(settings.model)


def _load_or_go_back(model: Model, old: ModelConfig) -> None:
    """Only a load shows whether a change works, as with an adapter for another model."""
    new = model.config
    try:
        for _heartbeat in model.wait_for_load(lambda: None):
            pass
    except ModelFailed:
        if model.config is new:
            model.reconfigure(old)
            log.error("Error: %s goes back to its earlier settings.", old.name)
    except Busy:  # The service is stopping.
        pass


def _reload_keys(app: Application, websocket: WebsocketServer | None) -> None:
    file = app.settings.api_key_file
    if file is None:
        return
    try:
        app.access.keys = ApiKeys(with_keys_from_file(app.settings).api_key)
    except StartError as error:
        log.error("Error: The API keys are unchanged, as %s cannot be used. %s", file, error)
        return
    if websocket:
        websocket.close_unauthorized()
    log.info("Reread the API keys in %s. Names: %s.", file, ", ".join(app.access.keys.owners))
    if str(file.parent) == os.environ.get("CREDENTIALS_DIRECTORY"):
        log.warning(
            "That file is systemd's copy of a credential, which may date from the start. "
            "Restart the service, or write a new unit with `sessions service install`."
        )
