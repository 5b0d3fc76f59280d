"""How many connections and requests may be open, given the limit on open files."""

import logging
import resource
from dataclasses import dataclass

from sessions.config.settings import Settings
from sessions.conversation.queue.places import RESERVED_REQUESTS

log = logging.getLogger(__name__)

MAX_WEBSOCKETS = 128

_QUICK_REQUESTS = 32  # Beside those that generate or wait for a slot.
_SPARE_CONNECTIONS = 700  # For other keys, /health, refusals and keep-alive.
_RESERVED_WEBSOCKETS = 16
_WEBSOCKET_CONNECTIONS = MAX_WEBSOCKETS + _RESERVED_WEBSOCKETS + 16  # The rest is for handshakes.
_FILES_PER_WEBSOCKET = 4
_RESERVED_FILES = 128  # For the database, KV cache files, the model and child processes.


@dataclass(frozen=True)
class Capacity:
    """The most that may be open at once. Each reserve is that of a `FairLimit`."""

    connections: int
    requests: int
    """Fewer than `connections`, so that /health is answered when the service is full."""
    reserved_requests: int
    websocket_connections: int
    """This includes those whose handshake is unfinished or refused."""
    websockets: int
    reserved_websockets: int


def capacity_for(settings: Settings) -> Capacity:
    """What the settings call for, scaled down if the hard limit on open files is too low."""
    _, file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    available = max(file_limit - _reserved_files(settings), file_limit // 2)
    share = min(1, available / _connection_files(settings))
    connections = int(share * (_requests(settings) + _SPARE_CONNECTIONS))
    reserved_requests = min(RESERVED_REQUESTS, connections // 4)
    return Capacity(
        connections=connections,
        requests=min(_requests(settings), connections - 2 * reserved_requests),
        reserved_requests=reserved_requests,
        websocket_connections=int(share * _WEBSOCKET_CONNECTIONS),
        websockets=int(share * MAX_WEBSOCKETS),
        reserved_websockets=int(share * _RESERVED_WEBSOCKETS),
    )


def raise_file_limit(settings: Settings) -> None:
    """Raise the soft limit on open files as far as is useful, and say if the hard limit is low."""
    needed = _reserved_files(settings) + _connection_files(settings)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * needed, hard)), hard))
    if hard < needed:
        log.warning(
            "The limit of %d open files allows only %d HTTP connections. "
            "Raise it to %d with `ulimit -n` or LimitNOFILE.",
            hard,
            capacity_for(settings).connections,
            needed,
        )


def _requests(settings: Settings) -> int:
    """More than the queue holds with its reserve, so that a full queue still lets a cancel in."""
    return settings.slots + settings.max_waiting + RESERVED_REQUESTS + _QUICK_REQUESTS


def _reserved_files(settings: Settings) -> int:
    return _RESERVED_FILES + 2 * settings.slots  # A slot may have connections to an upstream.


def _connection_files(settings: Settings) -> int:
    files = _requests(settings) + _SPARE_CONNECTIONS
    if settings.ws_port is not None:
        files += _FILES_PER_WEBSOCKET * _WEBSOCKET_CONNECTIONS
    return files
