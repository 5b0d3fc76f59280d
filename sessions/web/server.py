"""Running under gunicorn: one worker process, which loads the model and is never replaced."""

import ctypes
import errno
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from gunicorn import util
from gunicorn.app.base import BaseApplication
from gunicorn.errors import HaltServer
from gunicorn.http.errors import ParseException

from sessions.config import load_settings
from sessions.errors import InvalidRequest, SessionsError, StartError, TooLarge
from sessions.service import Service, build_service
from sessions.settings import Settings
from sessions.web.app import Application
from sessions.web.responses import encode

log = logging.getLogger(__name__)

DRAIN_SECONDS = 10
"""How long running turns get to finish after SIGTERM."""

_SPARE_THREADS = 32  # For /health, reads and refusals while every waiting request holds a thread.
_CANNOT_START = 4  # The status on which gunicorn halts instead of starting another worker.
_CANNOT_GO_ON = 3  # Halts it too.
_DISCARD_SECONDS = 2
_PR_SET_PDEATHSIG = 1

Build = Callable[[Settings], Service]


def run(settings: Settings, build: Build = build_service) -> None:
    class Embedded(BaseApplication):  # type: ignore[misc]
        def load_config(self) -> None:
            for name, value in gunicorn_settings(settings, build).items():
                self.cfg.set(name, value)

        def load(self) -> Application:
            return Application(settings)

    Embedded().run()


def settings_from_environment() -> Settings:
    try:
        return load_settings()
    except StartError as error:
        sys.exit(f"Error: {error}")


def gunicorn_settings(settings: Settings, build: Build = build_service) -> dict[str, Any]:
    ip = settings.ip.strip("[]")
    return {
        "bind": f"[{ip}]:{settings.port}" if ":" in ip else f"{ip}:{settings.port}",
        "workers": 1,
        "worker_class": "gthread",
        "threads": (threads := settings.slots + settings.max_waiting + _SPARE_THREADS),
        "worker_connections": threads + 700,
        "keepalive": 75,  # Longer than clients keep an idle connection, so that they close first.
        "timeout": 0,  # A long call into a runtime is no hang.
        "graceful_timeout": DRAIN_SECONDS + 10,
        "limit_request_line": 8190,
        "control_socket_disable": True,
        "loglevel": "warning",
        "on_starting": _on_starting,
        "pre_fork": _pre_fork,
        "post_worker_init": lambda worker: _start_worker(worker, build),
        "post_request": _post_request,
        "worker_exit": _worker_exit,
    }


def _on_starting(server: Any) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("sessions").setLevel(logging.INFO)
    # The worker has said why it failed; the arbiter's account of that would bury the line.
    retold = ("Worker (pid:%s) exited", "Shutting down", "Reason:")
    server.log.error_log.addFilter(lambda record: not str(record.msg).startswith(retold))
    if server.cfg.workers != 1:
        sys.exit("Error: The service needs exactly one gunicorn worker. Use --slots instead.")
    for address in server.cfg.address:
        if isinstance(address, tuple):
            _check_free(*address)


def _check_free(host: str, port: int) -> None:
    """Gunicorn would retry for five seconds, in a dozen lines."""
    try:
        family = socket.AF_INET6 if util.is_ipv6(host) else socket.AF_INET
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        advice = "Choose another --ip or --port."
        if error.errno == errno.EADDRINUSE:
            advice = "Stop what uses that port, or choose another with --port."
        sys.exit(f"Error: Cannot listen on {host}, port {port}: {error.strerror}. {advice}")


def _pre_fork(server: Any, worker: Any) -> None:
    if worker.age > 1:
        log.error("Error: The process that held the model has ended or was asked to reload.")
        raise HaltServer("the model's process is not replaced in place", 1)


def _start_worker(worker: Any, build: Build) -> None:
    app: Application = worker.wsgi
    util.write_error = _write_error
    if sys.platform == "linux":  # After kill -9 of the arbiter, nothing may keep the port.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def stop(number: int, frame: object) -> None:
        if app.service is None:
            os._exit(0)
        app.service.engine.stop(DRAIN_SECONDS if number == signal.SIGTERM else 0)
        worker.handle_exit(number, frame)

    def load() -> None:
        try:
            service = build(app.settings)
        except StartError as error:
            _give_up(" ".join(str(error).split()))
        except BaseException:
            log.exception("Loading failed.")
            _give_up("The service could not start; the cause is above.")
        gc.freeze()  # Or each full collection walks all that was loaded, in the middle of a turn.
        app.serve(service)
        log.info("Conversations are kept in %s.", service.store.path)
        log.info("Ready: %s at %s", service.model_name, ", ".join(map(str, worker.sockets)))
        if failure := service.engine.wait():
            log.error("Error: The engine cannot go on.", exc_info=failure)
            os._exit(_CANNOT_GO_ON)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, stop)
    # In the background, so that requests get a 503 meanwhile and do not hang.
    threading.Thread(target=load, name="load", daemon=True).start()


def _give_up(reason: str) -> NoReturn:
    log.error("Error: %s", reason)
    os._exit(_CANNOT_START)


def _post_request(worker: Any, request: Any, environ: dict[str, Any], response: Any) -> None:
    if response and response.status_code == 413:
        _discard_body(environ)
    if response and response.should_close():
        _stop_reading(environ["gunicorn.socket"])


def _discard_body(environ: dict[str, Any]) -> None:
    """Some clients read the refusal only once they have sent everything."""
    deadline = time.monotonic() + _DISCARD_SECONDS
    with suppress(OSError, ParseException):
        environ["gunicorn.socket"].settimeout(_DISCARD_SECONDS)
        while time.monotonic() < deadline and environ["wsgi.input"].read(2**16):
            pass


def _stop_reading(connection: socket.socket) -> None:
    """Or the accept loop waits up to two seconds for this client to close, and everyone with it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RD)


def _worker_exit(server: Any, worker: Any) -> None:
    app = getattr(worker, "wsgi", None)
    if worker.pid == os.getpid() and app and app.service:
        app.service.close()


def _write_error(connection: socket.socket, status: int, reason: str, detail: str) -> None:
    """Takes the place of gunicorn's HTML page for requests that never reach the application."""
    kind = {414: TooLarge, 431: TooLarge, 500: SessionsError}.get(status, InvalidRequest)
    body = encode(kind(f"{detail or reason}.").as_json())
    head = (
        f"HTTP/1.1 {status} {reason}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    util.write_nonblock(connection, head.encode() + body)
    _stop_reading(connection)
