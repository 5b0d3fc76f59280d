"""Running under gunicorn: one worker process, which loads the model and is never replaced."""

import ctypes
import errno
import gc
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from gunicorn import util
from gunicorn.app.base import BaseApplication
from gunicorn.errors import HaltServer

from sessions.backends import hardware
from sessions.config.loading import load_settings
from sessions.config.settings import Settings
from sessions.errors import (
    RetryableStartError,
    StartError,
    UpstreamFailed,
)
from sessions.service import Service, build_service
from sessions.web.api.exllama_ws.server import WebsocketServer
from sessions.web.app import Application
from sessions.web.http.auth import is_loopback
from sessions.web.server.capacity import raise_file_limit
from sessions.web.server.reload import Reread, block_sighup, forward_sighup, reload_on_sighup
from sessions.web.server.systemd import JournalFormatter, Notifier, logs_to_journal
from sessions.web.server.worker import DRAIN_SECONDS, MAX_HEADER_BYTES, Worker, post_request

log = logging.getLogger(__name__)

_ENGINE_FAILED = 3  # gunicorn starts no other worker on this status, and systemd restarts.
_PR_SET_PDEATHSIG = 1
_WATCH_SECONDS = 0.25

Build = Callable[[Settings], Service]


def run(settings: Settings, build: Build = build_service, reread: Reread = load_settings) -> None:
    class Embedded(BaseApplication):  # type: ignore[misc]
        """Gunicorn configured from `settings`, and not from its own command line."""

        def load_config(self) -> None:
            for name, value in gunicorn_settings(settings, build, reread).items():
                self.cfg.set(name, value)

        def load(self) -> Application:
            return Application(settings)

    Embedded().run()


def settings_from_environment() -> Settings:
    try:
        return load_settings()
    except StartError as error:
        _exit_with(error)


def gunicorn_settings(
    settings: Settings, build: Build = build_service, reread: Reread = load_settings
) -> dict[str, Any]:
    ip, notifier = settings.ip.strip("[]"), Notifier()
    return {
        "bind": f"[{ip}]:{settings.port}" if ":" in ip else f"{ip}:{settings.port}",
        "workers": 1,
        "keepalive": 75,  # Longer than clients keep an idle connection, so that they close first.
        "timeout": 0,  # A long model load or forward pass must not get the worker killed.
        "graceful_timeout": DRAIN_SECONDS + 10,
        "limit_request_line": 8190,
        "limit_request_field_size": MAX_HEADER_BYTES,
        "control_socket_disable": True,
        "loglevel": "warning",
        "on_starting": lambda server: _on_starting(server, settings, notifier),
        "pre_fork": _pre_fork,
        "post_fork": lambda server, worker: block_sighup(),
        "post_worker_init": lambda worker: _start_worker(worker, build, reread, notifier),
        "post_request": post_request,
        "worker_exit": _worker_exit,
    }


def _on_starting(server: Any, settings: Settings, notifier: Notifier) -> None:
    server.worker_class = Worker  # Whichever class gunicorn's command line names.
    forward_sighup(server)
    notifier.mute_gunicorn()
    handler = logging.StreamHandler()
    handler.setFormatter(JournalFormatter() if logs_to_journal() else logging.Formatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("sessions").setLevel(logging.DEBUG if settings.verbose else logging.INFO)
    # The first three would hide the worker's own error. The others quote what a client sent.
    unwanted = (
        "Worker (pid:%s) exited",
        "Shutting down",
        "Reason:",
        "Invalid request",
        "Error handling request %s",
    )
    server.log.error_log.addFilter(lambda record: not str(record.msg).startswith(unwanted))
    if server.cfg.is_ssl:
        _exit_with(StartError("The service speaks plain HTTP. Put a reverse proxy in front."))
    if server.cfg.workers != 1:
        _exit_with(
            StartError("The service needs exactly one gunicorn worker. Use --slots instead.")
        )
    for address in server.cfg.address:
        if isinstance(address, tuple):
            _bind(*address, flag="--port").close()  # Fail in one line. Gunicorn would retry.
    raise_file_limit(settings)


def _bind(host: str, port: int, *, flag: str) -> socket.socket:
    try:
        bound = socket.socket(socket.AF_INET6 if util.is_ipv6(host) else socket.AF_INET)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((host, port))
        bound.listen(socket.SOMAXCONN)
    except OSError as error:
        advice = f"Choose another --ip or {flag}."
        if error.errno == errno.EADDRINUSE:
            advice = f"Stop what uses that port, or choose another with {flag}."
        _exit_with(
            RetryableStartError(f"Cannot listen on {host}, port {port}: {error.strerror}. {advice}")
        )
    return bound


def _open_websocket(app: Application) -> WebsocketServer | None:
    if (port := app.settings.ws_port) is None:
        return None
    if port and port == app.settings.port:
        _exit_with(StartError(f"--ws-port and --port are both {port}. Give each its own port."))
    return WebsocketServer(_bind(app.settings.ip.strip("[]"), port, flag="--ws-port"), app)


def _pre_fork(server: Any, worker: Any) -> None:
    if worker.age > 1:
        log.error("Error: The process that held the model has ended.")
        raise HaltServer("the model's process is not replaced in place", 1)


def _start_worker(worker: Any, build: Build, reread: Reread, notifier: Notifier) -> None:
    app: Application = worker.wsgi
    # After kill -9 of the arbiter, nothing may keep the port.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    hardware.use_one_malloc_arena()
    worker.websocket = _open_websocket(app)
    reload_on_sighup(app, worker.websocket, reread)

    def stop(number: int, frame: object) -> None:
        if app.service is None:
            os._exit(0)
        notifier.send("STOPPING=1")
        app.service.pool.stop(DRAIN_SECONDS if number == signal.SIGTERM else 0)
        worker.handle_exit(number, frame)

    def load() -> None:
        try:
            service = build(app.settings)
        except StartError as error:
            _exit_with(error)
        except BaseException:
            log.exception("Loading failed.")
            _exit_with(RetryableStartError("The service could not start; the cause is above."))
        gc.freeze()  # Otherwise every full collection pauses a turn to walk the loaded objects.
        app.serve(service)
        _announce(service, worker.sockets, worker.websocket)
        notifier.send("READY=1")
        _watch(service, notifier)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, stop)
    # In the background, so that requests get a 503 meanwhile and do not hang.
    threading.Thread(target=load, name="load", daemon=True).start()


def _announce(service: Service, listeners: list[Any], websocket: WebsocketServer | None) -> None:
    addresses = [listener.getsockname() for listener in listeners]
    if websocket:
        addresses.append(websocket.address)
        log.info("The ExLlamaV2 websocket is at %s", websocket.url)
    is_reachable = any(isinstance(a, tuple) and not is_loopback(a[0]) for a in addresses)
    if is_reachable and not service.settings.api_key:
        log.warning(
            "WARNING: NO API KEY IS SET, and the service listens beyond this machine. "
            "Anyone who can reach it can read and delete every conversation. Set --api-key."
        )
    if others := service.models.offered[1:]:
        log.info("Also offered: %s.", ", ".join(model.name for model in others))
    log.info("Conversations are kept in %s.", service.store.path)
    log.info("Ready: %s at %s", service.models.default.name, ", ".join(map(str, listeners)))


def _watch(service: Service, notifier: Notifier) -> None:
    """Feed systemd's watchdog, and end the process if the default model's engine fails."""
    period = notifier.watchdog_seconds
    ping_at = time.monotonic() + (period or math.inf)
    while not (failure := service.models.default.failure):
        time.sleep(min(period or math.inf, _WATCH_SECONDS))
        if period and time.monotonic() >= ping_at and not service.thread.is_stuck(period):
            notifier.send("WATCHDOG=1")
            ping_at = time.monotonic() + period
    if isinstance(failure, UpstreamFailed):
        log.error("Error: %s", failure)
    else:
        log.error("Error: The engine cannot go on.", exc_info=failure)
    time.sleep(0.5)  # Let the failed requests send their errors.
    os._exit(_ENGINE_FAILED)


def _exit_with(error: StartError) -> NoReturn:
    log.error("Error: %s", " ".join(str(error).split()))
    os._exit(error.exit_status)


def _drain(service: Service) -> None:
    """Wait until no reply is in progress, or the grace period is over."""
    service.pool.stop(DRAIN_SECONDS)
    while service.queue.request_count and not service.pool.shutdown.is_overdue:
        time.sleep(0.02)


def _worker_exit(server: Any, worker: Any) -> None:
    app = getattr(worker, "wsgi", None)
    if worker.pid == os.getpid() and app and app.service:
        if worker.websocket:  # Gunicorn has waited for its own requests only.
            _drain(app.service)
            worker.websocket.close()
        app.service.close()
