"""The wheel and the repository, each installed alone, hold a conversation."""

import subprocess
import sys

import pytest

from tests.support import MODEL
from tests.support.server import ROOT, Server


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_holds_a_conversation(tmp_path, cache_dir, source):
    def run(*command):
        return subprocess.check_output(list(map(str, command)), cwd=tmp_path, text=True)

    run(sys.executable, "-m", "venv", "venv")
    pip, sessions = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/sessions"
    package = f"git+file://{ROOT}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "source")
        run(pip, "wheel", "--no-deps", "./source")
        [package] = tmp_path.glob("*.whl")
    run(pip, "install", "--constraint", ROOT / "requirements.txt", package)
    assert "torch" not in run(pip, "freeze")
    flags = ["-m", MODEL, "-c", 512, "--cache-dir", cache_dir]
    with Server(tmp_path / "data", *flags, command=[sessions, "serve"], cwd=tmp_path) as server:
        assert len(server.get("/templates")["templates"]) == 9
        assert server.http.get("/").is_success and server.http.get("/page/app.js").is_success
        server.put(uuid="a", template="chatml")
        reply = server.chat("a", "What is the capital of France?", temperature=0, max_length=16)
        assert "Paris" in reply["text"]
    assert "Wrote" in run(sessions, "service", "install", "--unit-dir", tmp_path)
