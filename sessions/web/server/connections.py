"""Accepting connections up to a limit, at which the slowest client gives way to a new one."""

import logging
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing

from sessions.conversation.queue.fair_limit import FairLimit
from sessions.engine.base import Lane
from sessions.web.server.client_socket import ClientSocket

log = logging.getLogger(__name__)

TOLERATED_LAG_SECONDS = 0.25
"""A client that lags by less is not dropped to make room."""

_ADMISSION_SECONDS = 2 * TOLERATED_LAG_SECONDS
_RETRY_SECONDS = 0.02
_WARNING_INTERVAL_SECONDS = 60


class ClientLimit:
    """A fixed number of places. When all are taken, a slow client loses its place to a new one."""

    def __init__(self, places: int, noun: str, *, reserve: int = 0) -> None:
        self._description = f"{places} {noun}"
        self._limit = FairLimit(places, reserve)
        self._lanes: dict[ClientSocket, Lane] = {}
        self._released = threading.Condition()
        self._queues: dict[Lane, threading.Lock] = {}
        self._next_warning = 0.0

    @property
    def clients(self) -> list[ClientSocket]:
        with self._released:
            return list(self._lanes)

    def admit(self, client: ClientSocket, owner: str = "") -> bool:
        """Give the client a place. Returns False if none is free and no client can be dropped."""
        lane = Lane(owner)
        deadline = time.monotonic() + _ADMISSION_SECONDS
        # Only the first newcomer of each API key looks for a client to drop.
        with self._queues.setdefault(lane, threading.Lock()), self._released:
            while not self._limit.has_room(lane):
                if not self.drop_slowest(owner) and time.monotonic() >= deadline:
                    return False
                self._released.wait(_RETRY_SECONDS)
            self._limit.add(lane)
            self._lanes[client] = lane
        return True

    def release(self, client: ClientSocket) -> None:
        with self._released:
            self._limit.remove(self._lanes.pop(client))
            self._released.notify_all()

    def drop_slowest(self, owner: str = "") -> bool:
        """Drop a slow client, but none of an API key that holds fewer places than `owner`."""
        with self._released:
            held = self._limit.held
            own_places = held[Lane(owner)]
            candidates = [each for each, lane in self._lanes.items() if held[lane] >= own_places]
        candidates.sort(key=lambda client: client.lag, reverse=True)
        dropped = any(client.drop(TOLERATED_LAG_SECONDS) for client in candidates)
        if dropped and time.monotonic() > self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_INTERVAL_SECONDS
            log.warning("Dropping slow and idle clients, to stay within %s.", self._description)
        return dropped


class Acceptor:
    """Accepts connections in the background, and serves each on a thread of its own."""

    def __init__(
        self, listener: socket.socket, limit: ClientLimit, serve: Callable[[ClientSocket], None]
    ) -> None:
        self._listener = listener
        self._limit = limit
        self._serve = serve
        self._is_stopped = False
        listener.setblocking(False)
        threading.Thread(target=self._run, name="accept", daemon=True).start()

    def stop(self) -> None:
        """Accept no more connections. Those that are open go on."""
        self._is_stopped = True

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        with closing(self._listener):
            while not self._is_stopped:
                if poller.poll(1000) and not self._is_stopped:
                    try:
                        self._accept()
                    except (BlockingIOError, ConnectionError):  # The client has already left.
                        pass
                    except (OSError, RuntimeError):  # The system is out of files or threads.
                        self._limit.drop_slowest()
                        time.sleep(_RETRY_SECONDS)

    def _accept(self) -> None:
        client = ClientSocket(*self._listener.accept())
        while not self._limit.admit(client):  # Later connections wait in the kernel's backlog.
            pass
        try:
            threading.Thread(target=self._serve_and_close, args=(client,), daemon=True).start()
        except RuntimeError:
            self._close(client)
            raise

    def _serve_and_close(self, client: ClientSocket) -> None:
        try:
            self._serve(client)
        finally:
            self._close(client)

    def _close(self, client: ClientSocket) -> None:
        client.close()
        self._limit.release(client)
