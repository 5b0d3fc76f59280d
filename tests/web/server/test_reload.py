"""SIGHUP."""

import os
import signal
import subprocess
import sys

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support.server import SCRIPTED, Server, eventually, forever, response_on

pytestmark = pytest.mark.slow

ANN, BOB, FLAG = "secret-of-ann", "secret-of-bob", "secret-in-a-flag"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reload")
    (folder / "keys").write_text(f"ann={ANN}")
    flags = ["--api-key-file", folder / "keys", "--api-key", FLAG, "--ws-port", 0]
    with Server(folder, *flags, command=SCRIPTED) as server:
        yield server
        assert server.stop() == 0
    assert "secret" not in server.log and server.log.count("Ready") == 1


@pytest.fixture
def server(running):
    reload(running, f"ann={ANN}")
    return running


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def reload(server, content, pid=None):
    """Replace the key file and send the signal. Returns the log's line about it."""

    def lines():
        return [line for line in server.log.splitlines() if "API keys" in line]

    file, before = server.folder / "keys", len(lines())
    file.unlink(missing_ok=True)
    if content is not None:
        file.write_text(content)
    os.kill(pid or server.process.pid, signal.SIGHUP)
    return eventually(lambda: lines()[before:])[0]


def accepted(server):
    keys = (ANN, BOB, FLAG, "none")
    return {key for key in keys if server.http.get("/sessions", headers=bearer(key)).is_success}


@pytest.mark.parametrize("process", ["arbiter", "worker"])
def test_either_process_rereads_the_keys_while_a_turn_goes_on(server, process):
    server.http.put("/prompt", json={"uuid": "a"}, headers=bearer(FLAG))
    pid = server.worker_pid if process == "worker" else server.process.pid
    with forever(server, "a", headers=bearer(FLAG)) as turn:
        assert "Names: bob, default." in reload(server, f"bob={BOB}", pid)
        assert accepted(server) == {BOB, FLAG}
        assert server.http.post("/sessions/a/cancel", headers=bearer(FLAG)).json()["cancelled"]
        assert response_on(turn).status == 200


@pytest.mark.parametrize(
    "content, cause",
    [
        (None, "No such file"),
        ("# Nobody.\n", "holds no API key"),
        (f"bob={BOB}\nann=secret", "at least 12"),
        (f"bob={FLAG}", "also another name's"),
    ],
)
def test_a_broken_file_keeps_the_old_keys_and_says_why(server, content, cause):
    assert cause in reload(server, content)
    assert accepted(server) == {ANN, FLAG}


@pytest.mark.parametrize("content", [f"bob={BOB}", f"bob={ANN}"], ids=["removed", "renamed"])
def test_a_websocket_ends_with_its_key(server, content):
    with (
        connect(server.ws_url, additional_headers=bearer(ANN), proxy=None) as revoked,
        connect(server.ws_url, additional_headers=bearer(FLAG), proxy=None) as kept,
    ):
        reload(server, content)
        with pytest.raises(ConnectionClosed) as closed:
            revoked.recv(60)
        kept.send('{"action": "echo"}')
        assert closed.value.rcvd.code == 1008 and "echo" in kept.recv(60)


def test_a_credential_that_vanishes_does_not_open_the_service(tmp_path):
    (tmp_path / "api-key").write_text(ANN)
    with Server(tmp_path, command=SCRIPTED, CREDENTIALS_DIRECTORY=tmp_path) as server:
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: "systemd's copy of a credential" in server.log)
        (tmp_path / "api-key").unlink()
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: "keys are unchanged" in server.log)
        assert accepted(server) == {ANN}


def test_a_signal_during_the_load_and_without_a_key_file_is_harmless(tmp_path):
    (tmp_path / "keep-loading").touch()
    with Server(tmp_path, command=SCRIPTED, wait=False) as server:
        eventually((tmp_path / "sessions.db").exists)
        server.process.send_signal(signal.SIGHUP)
        (tmp_path / "keep-loading").unlink()
        server.wait_until_ready()
        eventually(lambda: "Reread the models" in server.log)
        assert server.complete("a")["text"] == "ok"


def test_a_child_of_the_worker_survives_the_signal():
    child = "import os, signal; os.kill(os.getpid(), signal.SIGHUP)"
    worker = (
        "import subprocess, sys; from sessions.web.server.reload import block_sighup; "
        f"block_sighup(); subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    )
    assert subprocess.run([sys.executable, "-c", worker]).returncode == 0
