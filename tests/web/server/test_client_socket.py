"""Deadlines and dropping, on a pair of sockets."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sessions.web.server import client_socket, connections
from sessions.web.server.client_socket import ClientSocket
from sessions.web.server.connections import ClientLimit
from tests.support.server import eventually


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def connect(threads):
    """Makes a ClientSocket and its peer."""
    pairs = []

    def make():
        ours, peer = socket.socketpair()
        pairs.append((ClientSocket(ours, ""), peer))
        return pairs[-1]

    yield make
    for client, peer in pairs:
        peer.close()
        client.close()


def read_all(client):
    return b"".join(iter(lambda: client.recv(2**16), b""))


def test_a_trickle_does_not_extend_the_deadline_and_late_bytes_are_never_read(connect, threads):
    client, peer = connect()
    client.expect(0.1)
    reading = threads.submit(read_all, client)
    eventually(lambda: peer.send(b"a") and reading.done())
    peer.send(b"late")
    client.expect(60)
    assert client.recv(4) == b""


def test_a_pause_ends_the_input_before_the_deadline(connect):
    client, peer = connect()
    client.expect(3600, max_pause=0.05)
    peer.send(b"a")
    assert read_all(client) == b"a"


def test_a_write_arrives_whole_or_fails_at_its_deadline(connect, threads, monkeypatch):
    client, peer = connect()
    data = bytes(range(256)) * 2**14
    received = threads.submit(peer.makefile("rb").read, len(data))
    client.sendall(data)
    assert received.result() == data
    monkeypatch.setattr(client_socket, "STALL_SECONDS", 0.05)
    with pytest.raises(BrokenPipeError):
        client.sendall(data)


@pytest.mark.parametrize("sent, is_dropped", [(1, True), (100_000, False)])
def test_only_a_brisk_transfer_makes_up_for_lag(connect, threads, monkeypatch, sent, is_dropped):
    client, peer = connect()
    later = time.monotonic() + 5
    monkeypatch.setattr(client_socket, "time", type("Clock", (), {"monotonic": lambda: later}))
    peer.sendall(b"a" * sent)
    threads.submit(read_all, client)
    eventually(lambda: client.waiting_for)
    assert client.drop(1) == is_dropped


def test_the_slowest_client_gives_way_and_one_being_served_never_does(
    connect, threads, monkeypatch
):
    def hold_place(client):
        read_all(client)
        limit.release(client)

    limit = ClientLimit(3, "places")
    served, slowest, slow, first, second, third = (connect()[0] for _ in range(6))
    assert all(map(limit.admit, (served, slowest, slow)))
    for client in (slow, slowest):
        threads.submit(hold_place, client)
    eventually(lambda: slow.lag and slowest.lag)
    monkeypatch.setattr(connections, "_RETRY_SECONDS", 0.3)
    assert limit.admit(first) and set(limit.clients) == {served, slow, first}
    assert limit.admit(second)
    monkeypatch.setattr(connections, "_ADMISSION_SECONDS", 0.01)
    assert not limit.admit(third) and set(limit.clients) == {served, first, second}
