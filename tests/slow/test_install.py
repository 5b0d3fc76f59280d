"""A plain `pip install` of the wheel or of a git URL gives a working service.

The installs use no constraints file, so they test the version ranges in pyproject.toml.
"""

import subprocess
import sys
import tomllib

import pytest

from tests.support.server import ROOT, Server


def oldest_dependencies():
    """Each dependency pinned to the lower end of its range."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [spec.split(",")[0].replace(">=", "==") for spec in project["dependencies"]]


@pytest.mark.parametrize(
    "source, versions", [("wheel", "newest"), ("git", "newest"), ("wheel", "oldest")]
)
def test_a_clean_install_serves_the_default_model(tmp_path, monkeypatch, source, versions):
    def run(*command):
        return subprocess.check_output(list(map(str, command)), cwd=tmp_path, text=True)

    monkeypatch.delenv("PYTHONPATH", raising=False)  # It could shadow the installed package.
    run(sys.executable, "-m", "venv", "venv")
    pip = tmp_path / "venv/bin/pip"
    sessions = tmp_path / "venv/bin/sessions"
    package = f"git+file://{ROOT}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "source")
        run(pip, "wheel", "--no-deps", "./source")
        [package] = tmp_path.glob("*.whl")
    pins = oldest_dependencies() if versions == "oldest" else []
    run(pip, "install", package, *pins)
    assert "torch" not in run(pip, "freeze")

    # No flags and an empty cache folder, so this install converts the default model itself.
    with Server(tmp_path / "data", command=[sessions, "serve"], cwd=tmp_path) as server:
        assert len(server.get("/templates")["templates"]) == len(list(ROOT.glob("templates/*")))
        for path in ("/", "/page/app.js", "/page/base.css", "/page/icon.svg", "/metrics"):
            assert server.http.get(path).is_success, path
        assert "CPU kernels: ours" in server.log
        server.put(uuid="a")
        question = "What is the capital of France?"
        assert "Paris" in server.chat("a", question, temperature=0, max_length=16)["text"]
        assert server.chat("a", question, choices=["Paris"])["text"].strip() == "Paris"
    assert "Wrote" in run(sessions, "service", "install", "--unit-dir", tmp_path)
