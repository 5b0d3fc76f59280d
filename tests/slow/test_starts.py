"""The three ways to start, and each way in which a start can fail."""

import os
import signal
import socket
import sys

import httpx
import pytest

from tests.support.kernels import share_kernels
from tests.support.server import BIN, ROOT, SCRIPTED, SERVE, Server, eventually, free_port
from tests.support.tiny import build_adapter, build_model

COMMANDS = {
    "sessions serve": SERVE,
    "python app.py": [sys.executable, "app.py"],
    "gunicorn app:app": [BIN / "gunicorn", "app:app"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("model"))


def failure(folder, *flags, status=4, **options):
    """The one line that a failed start ends in. systemd retries on status 3, and not on 4."""
    with Server(folder, *flags, wait=False, **options) as server:
        assert server.process.wait(120) == status
    progress = (
        "Converting",
        "Compiling",
        "CPU kernels",
        "CPU:",
        "KV cache",
        "Back end",
        "Measuring",
    )
    [line] = [line for line in server.log.splitlines() if not line.startswith(progress)]
    assert line.startswith("Error: ")
    return line


def health(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)
    except httpx.TransportError:
        return None


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_each_command_serves_and_fails_alike(tmp_path, model, command):
    share_kernels(tmp_path / "cache")
    with Server(
        tmp_path, command=command, SESSIONS_MODEL=model, SESSIONS_MODEL_NAME="tiny"
    ) as server:
        server.put(uuid="a")
        assert server.chat("a", "Hi", max_length=3)["model"] == "tiny"
        assert "tokens in 4 slots" in server.log
        assert "Address already in use" in failure(
            tmp_path / "second", command=command, status=3, SESSIONS_PORT=server.port
        )
        assert server.stop() == 0
    assert "absent.gguf" in failure(tmp_path, command=command, SESSIONS_MODEL="absent.gguf")
    assert "SESSIONS_SLOTS" in failure(tmp_path, command=command, SESSIONS_SLOTS="many")


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("-m {junk}", "not a GGUF file"),
        ("-l {tmp}/absent", "adapter {tmp}/absent does not exist"),
        ("-l {junk}", "Cannot load the adapter"),
        ("-l {model}", "adapter_config.json"),
        ("-l a={junk} -l a={junk}", "Two adapters"),
        ("--data-dir {junk}/data", "--data-dir"),
        ("--cache-dir {junk}/cache", "--cache-dir"),
        ("--template-dir {tmp}/absent", "template folder"),
        ("--template absent", "no template 'absent'"),
        ("--config {tmp}/absent.toml", "Cannot read"),
        ('--generation {{"lora":"absent"}}', "lora names no adapter"),
        ("--cache-type q8_0 --flash-attention off", "--cache-type"),
    ],
)
def test_a_failed_start_is_one_clear_line(tmp_path, model, flags, cause):
    (junk := tmp_path / "junk.gguf").write_text("not a model")
    paths = {"junk": junk, "tmp": tmp_path, "model": model}
    line = failure(tmp_path, *flags.format(**paths).split(), SESSIONS_MODEL=model)
    assert cause.format(**paths) in line


def test_an_adapter_for_another_model_is_refused(tmp_path, model):
    other = build_model(tmp_path / "other", hidden_size=32)
    adapter = build_adapter(other, tmp_path / "adapter")
    assert str(adapter) in failure(tmp_path, "-m", model, "-l", adapter)


def test_a_damaged_database_is_left_alone(tmp_path):
    (tmp_path / "sessions.db").write_text("someone's notes " * 100)
    assert "not a database" in failure(tmp_path, command=SCRIPTED)
    assert (tmp_path / "sessions.db").read_text() == "someone's notes " * 100


@pytest.mark.parametrize("backend", ["auto", "transformers", "exllamav2"])
def test_cuda_fails_rather_than_run_on_the_cpu(tmp_path, model, backend):
    flags = ["-m", model, "--device", "cuda", "--backend", backend]
    assert "GPU" in failure(tmp_path, *flags, status=3, CUDA_VISIBLE_DEVICES="")


def test_a_second_server_on_the_same_data_folder_is_refused(tmp_path):
    with Server(tmp_path, command=SCRIPTED) as first:
        line = failure(tmp_path / "second", "--data-dir", tmp_path, command=SCRIPTED)
        assert "Another server uses" in line and first.put()["created"]


def test_a_back_end_that_cannot_go_on_ends_the_process(tmp_path):
    with Server(tmp_path, command=SCRIPTED) as server:
        (tmp_path / "broken").touch()
        assert server.http.post("/complete", json={"query": "a"}).status_code == 500
        assert server.process.wait(60) == 3


def test_health_is_503_until_the_model_is_loaded(tmp_path):
    (tmp_path / "keep-loading").touch()
    port = free_port()
    with Server(tmp_path, "--port", port, command=SCRIPTED, wait=False) as server:
        loading = eventually(lambda: health(port))
        assert (loading.status_code, loading.json()["error"]) == (503, "busy")
        (tmp_path / "keep-loading").unlink()
        server.wait_until_ready()
        assert health(port).status_code == 200


def test_a_stop_during_the_load_does_not_wait_for_it(tmp_path):
    (tmp_path / "keep-loading").touch()
    port = free_port()
    with Server(tmp_path, "--port", port, command=SCRIPTED, wait=False) as server:
        eventually(lambda: health(port))
        assert server.stop() == 0 and "Ready" not in server.log


def test_a_killed_worker_is_not_respawned(tmp_path):
    with Server(tmp_path, command=SCRIPTED) as server:
        os.kill(server.worker_pid, signal.SIGKILL)
        assert server.process.wait(60) != 0
        assert server.log.count("Ready") == 1
    socket.create_server(("127.0.0.1", server.port)).close()


def test_gunicorn_without_its_settings_says_what_is_missing(tmp_path):
    port = free_port()
    flags = ["--bind", f"127.0.0.1:{port}", "--pythonpath", ROOT, "--no-control-socket"]
    with Server(tmp_path, *flags, command=COMMANDS["gunicorn app:app"], wait=False, cwd=tmp_path):
        assert "gunicorn_config" in eventually(lambda: health(port)).json()["message"]
