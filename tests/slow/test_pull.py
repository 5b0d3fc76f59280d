"""`sessions models pull` and `rm` beside a running service, against a mock of the hub."""

import hashlib
import random
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from sessions.backends.convert import checkpoint_to_gguf
from sessions.cli import main
from tests.backends import conftest
from tests.support.hub import Hub
from tests.support.server import BIN, SCRIPTED, Server, eventually
from tests.support.tiny_gguf import write_gguf

tiny = conftest.tiny

pytestmark = pytest.mark.slow

NAME, FILE = "repo:Q4_K_M", "m-Q4_K_M.gguf"


@pytest.fixture
def hub(tmp_path):
    header = write_gguf(tmp_path / "header", "llama").read_bytes()
    with Hub(tmp_path / "hub") as hub:
        hub.files = [FILE, "m-Q8_0.gguf"]
        hub.contents[FILE] = header + random.Random(0).randbytes(25 * 2**20 - len(header))
        hub.env |= {
            "SESSIONS_DATA_DIR": str(tmp_path / "data"),
            "SESSIONS_CACHE_DIR": str(tmp_path),
        }
        yield hub


def start(hub, *arguments):
    command = [BIN / "sessions", "models", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=hub.env, **pipes)


def models(hub, *arguments, status=0):
    output, _ = (process := start(hub, *arguments)).communicate()
    assert process.returncode == status, output
    return output


def disk_used(folder):
    return sum(file.stat().st_size for file in folder.glob("hub/hub/*/blobs/*")) // 2**20


def test_a_pull_resumes_is_offered_updates_and_is_removed(hub, tmp_path):
    def row():
        table = CliRunner().invoke(main, ["models", "--url", str(server.http.base_url)]).output
        return next((" ".join(line.split()) for line in table.splitlines() if NAME in line), "")

    with Server(tmp_path / "data", command=SCRIPTED) as server:
        hub.stalls_after = 11 * 2**20
        with start(hub, "pull", f"owner/{NAME}") as pull:
            eventually(lambda: row() == f"{NAME} chat downloading 40%")
            pull.send_signal(signal.SIGINT)
        assert "failed: The download was interrupted" in row()
        hub.stalls_after = 2**40
        assert f"Pulled {NAME}" in models(hub, "pull", NAME.lower())
        assert hub.ranges == [10 * 2**20]
        eventually(lambda: row() == f"{NAME} chat 26 MB Q4_K_M 32,768 unloaded")
        server.put(uuid="a", messages=[{"role": "system", "content": "s" * 300}])
        assert server.chat("a", "Hi", model=NAME)["model"] == NAME
        assert row().endswith("CPU loaded")

        hub.commit, hub.contents[FILE] = "b" * 40, hub.contents[FILE][: 2 * 2**20]
        models(hub, "pull", f"owner/{NAME}")
        eventually(lambda: " 2 MB " in row())
        assert disk_used(tmp_path) == 2 and set(hub.downloads()) == {FILE}
        assert server.chat("a", "Hi", model=NAME)["model"] == NAME

        assert "frees 2.0 MiB" in models(hub, "rm", NAME)
        eventually(lambda: not row() and len(list(server.folder.glob("cache/state/*"))) <= 1)
        assert disk_used(tmp_path) == 0 and "Traceback" not in server.log


def test_a_damaged_partial_file_is_noticed_and_mistakes_are_named(hub, tmp_path):
    blobs = tmp_path / "hub/hub/models--owner--repo/blobs"
    blobs.mkdir(parents=True)
    (blobs / f"{hashlib.sha256(hub.contents[FILE]).hexdigest()}.partial").write_bytes(bytes(99))
    assert "is damaged" in models(hub, "pull", "owner/repo", status=1)
    assert "Pulled repo." in models(hub, "pull", "owner/repo")
    assert "OWNER/REPO" in models(hub, "pull", "llama3:8b", status=1)
    assert "The pulled models are: repo." in models(hub, "rm", "rep", status=1)


def test_rm_takes_the_parts_of_an_interrupted_pull_and_nothing_else(hub, tmp_path):
    first, second = parts = [f"m-Q4_K_M-0000{n}-of-00002.gguf" for n in (1, 2)]
    hub.files, hub.stalls_after = [*parts, "m-Q8_0.gguf"], 11 * 2**20
    hub.contents |= {first: bytes(2**20), second: hub.contents[FILE]}
    with start(hub, "pull", f"owner/{NAME}") as pull:
        eventually(lambda: disk_used(tmp_path) == 11)
        pull.kill()
    assert "not a downloaded model" in models(hub, "rm", "owner/repo:Q8_0", status=1)
    assert "frees 11.0 MiB" in models(hub, "rm", NAME) and disk_used(tmp_path) == 0


def test_a_pull_updates_the_model_that_the_service_was_started_with(hub, tmp_path):
    hub.find(f"owner/{NAME}")
    with Server(tmp_path / "data", "-m", f"owner/{NAME}", command=SCRIPTED, **hub.env) as server:
        hub.commit, hub.contents[FILE] = "b" * 40, hub.contents[FILE][: 2 * 2**20]
        models(hub, "pull", f"owner/{NAME}")
        eventually(lambda: f"Unloaded {NAME}" in server.log)
        assert server.complete("Hi")["model"] == NAME and disk_used(tmp_path) == 2
        assert len(server.get("/v1/models")["data"]) == 1 and "not offered" not in server.log


def test_a_model_on_the_hub_is_described_without_its_weights(tiny, cache_dir, tmp_path):
    def run(model):
        command = [sys.executable, "-m", "sessions", "doctor", "--no-cpu-kernels", "-m", model]
        return subprocess.run(command, env=hub.env, capture_output=True, text=True)

    def doctor(model):
        report = run(model).stdout
        return report[report.index("  Cache: ") :]

    converted = checkpoint_to_gguf(tiny("llama"), cache_dir, "q8_0")
    with Hub(tmp_path) as hub:
        hub.contents = {file.name: file.read_bytes() for file in tiny("llama").iterdir()}
        hub.contents["q8/m-Q8_0.gguf"] = converted.read_bytes()
        hub.files = list(hub.contents)
        assert doctor("owner/repo:Q8_0") == doctor("owner/repo") == doctor(converted)
        hub.contents["q8/m-Q8_0.gguf"] = converted.read_bytes()[:-40]
        assert "m-Q8_0.gguf of owner/repo is truncated" in run("owner/repo:Q8_0").stderr
    assert not [file for file in tmp_path.rglob("*") if file.suffix in (".gguf", ".safetensors")]
