"""Clients that keep a server waiting, on bare sockets."""

import resource
import select
import socket
from contextlib import ExitStack, contextmanager, suppress

from tests.support.server import SCRIPTED

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
SLOW_CLIENTS = {
    "silent": b"",
    "half-a-header": b"POST /chat HTTP/1.1\r\nHost: loc",
    "half-a-body": b"POST /chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\n{",
    "half-a-chunk": (
        b"POST /chat HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nff\r\n{"
    ),
    "idle": HEALTH,
}
"""What each kind of client sends before it falls silent."""


def with_file_limit(options):
    """The scripted server's command, after `ulimit` with these options."""
    return ["sh", "-c", f'ulimit {options} && exec "$@"', "sh", *SCRIPTED]


@contextmanager
def crowd(port, count, sent):
    """Connections that have each sent the same bytes, and take in as little as they can."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with ExitStack() as stack:
        connections = [stack.enter_context(socket.socket()) for _ in range(count)]
        for connection in connections:
            connection.settimeout(60)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 128)
            connection.connect(("127.0.0.1", port))
            with suppress(ConnectionError):
                connection.sendall(sent)
        yield connections


def closed_count(connections):
    """How many of the connections the server has closed."""
    poller = select.poll()
    for connection in connections:
        poller.register(connection, select.POLLRDHUP)
    return len(poller.poll(0))
