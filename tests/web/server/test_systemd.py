"""The notifications, against a real socket."""

import socket

import pytest

from tests.support.server import SCRIPTED, Server, eventually, free_port

pytestmark = pytest.mark.slow


@pytest.fixture(params=["path", "abstract"])
def systemd(request, tmp_path_factory):
    """The variables that systemd sets, and a function that gives what has arrived since."""
    name = str(tmp_path_factory.mktemp("n") / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.bind(name if request.param == "path" else f"\0{name}")

        def received(seconds):
            channel.settimeout(seconds)
            try:
                return channel.recv(1000).decode()
            except TimeoutError:
                return None

        address = name if request.param == "path" else f"@{name}"
        yield {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": 200_000}, received


def test_ready_comes_after_the_load_and_the_watchdog_follows_the_engine(tmp_path, systemd):
    variables, received = systemd
    (tmp_path / "keep-loading").touch()
    port = free_port()
    with Server(tmp_path, "--port", port, command=SCRIPTED, wait=False, **variables) as server:
        eventually((tmp_path / "sessions.db").exists)
        assert received(0.3) is None
        (tmp_path / "keep-loading").unlink()
        assert received(60) == "READY=1"
        server.wait_until_ready()
        assert server.complete("a")["text"] == "ok"
        assert [received(60) for _ in range(3)] == ["WATCHDOG=1"] * 3
        (tmp_path / "hang").touch()
        with server.send("/complete", {"query": "a"}):
            eventually(lambda: received(0.5) is None)
            (tmp_path / "hang").unlink()
            assert received(60) == "WATCHDOG=1"
        server.process.terminate()
        eventually(lambda: received(1) == "STOPPING=1")
        assert server.process.wait(60) == 0


def test_lines_for_the_journal_carry_their_level(tmp_path):
    (log := tmp_path / "log").touch()
    stream = f"{log.stat().st_dev}:{log.stat().st_ino}"
    with Server(tmp_path, command=SCRIPTED, JOURNAL_STREAM=stream) as server:
        assert {line[:3] for line in server.log.splitlines()} == {"<6>"}
