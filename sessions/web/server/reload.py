"""SIGHUP, which rereads the API key file."""

import logging
import os
import signal
import threading
from typing import Any

from sessions.config.api_keys import ApiKeys
from sessions.config.loading import with_keys_from_file
from sessions.errors import StartError
from sessions.web.api.exllama_ws.server import WebsocketServer
from sessions.web.app import Application

log = logging.getLogger(__name__)


def forward_sighup(arbiter: Any) -> None:
    """Have gunicorn's arbiter pass the signal on, where it would replace the worker."""
    arbiter.handle_hup = lambda: arbiter.kill_workers(signal.SIGHUP)


def block_sighup() -> None:
    """Call before the worker has threads. They inherit the block, and so do child processes.

    So a signal to the whole process group does not end a compiler or an upstream.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})


def reload_on_sighup(app: Application, websocket: WebsocketServer | None) -> None:
    def wait_for_signals() -> None:
        while signal.sigwait({signal.SIGHUP}):
            _reload(app, websocket)

    threading.Thread(target=wait_for_signals, name="reload", daemon=True).start()


def _reload(app: Application, websocket: WebsocketServer | None) -> None:
    file = app.settings.api_key_file
    if file is None:
        log.info("SIGHUP changes nothing, as there is no --api-key-file to reread.")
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
