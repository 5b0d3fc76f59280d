"""SIGHUP, which rereads the API key file, and the models and their adapters."""

import logging
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from sessions.config.api_keys import ApiKeys
from sessions.config.loading import with_keys_from_file
from sessions.config.settings import Settings
from sessions.errors import SessionsError, StartError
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
    try:
        service.watcher.reload(reread())
    except (StartError, SessionsError) as error:
        log.error("Error: The models are unchanged. %s", error)
    except Exception:  # This thread must live on, as it also rereads the API keys.
        log.exception("Error: The models could not be reread.")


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
