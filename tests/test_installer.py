"""The installer's decisions. `.ci/run` covers a real install, as `make test` begins with one."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from installer import llama_cpp_build, needs_torch, prerequisites
from installer.environment import Environment
from sessions.backends import cuda_toolkit, hardware
from tests.support.cuda import fake_toolkit
from tests.support.server import ROOT
from tests.support.tiny import build_model


class RecordingEnvironment:
    """Notes each build instead of compiling. Its libllama.so cannot be loaded."""

    def __init__(self, folder, fails=None):
        self.folder, self.fails, self.builds = folder, fails, []
        library = folder / "lib/python3/site-packages/llama_cpp/lib/libllama.so"
        library.parent.mkdir(parents=True)
        library.touch()

    def install(self, *arguments, variables):
        defines = dict(each.split("=") for each in variables["SKBUILD_CMAKE_DEFINE"].split(";"))
        kind = "cuda" if "GGML_CUDA" in defines else "cpu" if len(defines) > 2 else "custom"
        self.builds.append((kind, "--no-cache-dir" not in arguments))
        assert any(each == "--no-cache-dir" or each.endswith("/sessions/pip") for each in arguments)
        if self.fails == "compile" and kind == "cuda":
            raise subprocess.CalledProcessError(1, "pip")

    def python(self, *arguments):
        if self.fails == "load":
            subprocess.run([sys.executable, *arguments], check=True)


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "has_nvidia_gpu", lambda: False)
    monkeypatch.setattr(cuda_toolkit, "_USUAL_FOLDER", tmp_path / "none")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.delenv("CMAKE_ARGS", raising=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "has_card, has_toolkit, fails, builds, line",
    [
        (False, True, None, [("cpu", True)], "for the CPU"),
        (True, False, None, [("cpu", True)], "no CUDA toolkit"),
        (True, True, None, [("cuda", False)], "for CUDA"),
        (True, True, "compile", [("cuda", False), ("cpu", True)], "CUDA build failed"),
        (True, True, "load", [("cuda", False), ("cpu", True)], "CUDA build failed"),
    ],
)
def test_llama_cpp_is_built_for_the_machine(
    tmp_path, capsys, has_card, has_toolkit, fails, builds, line
):
    if has_toolkit:
        fake_toolkit(tmp_path / "cuda", "13.0")
    venv = RecordingEnvironment(tmp_path / "venv", fails)
    llama_cpp_build.build(venv, has_card=has_card, use_cache=True)
    assert venv.builds == builds
    assert line in capsys.readouterr().out


@pytest.mark.slow
def test_the_users_own_build_options_replace_the_choice(tmp_path, monkeypatch):
    fake_toolkit(tmp_path / "cuda", "13.0")
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_VULKAN=on")
    venv = RecordingEnvironment(tmp_path / "venv")
    llama_cpp_build.build(venv, has_card=True, use_cache=True)
    assert venv.builds == [("custom", False)]


def test_an_installed_llama_cpp_is_kept(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    assert llama_cpp_build.is_installed(Environment(Path(sys.prefix)))
    assert not llama_cpp_build.is_installed(Environment(tmp_path))


@pytest.mark.slow
def test_missing_compilers_are_named_before_anything_is_installed(tmp_path):
    for name in ("Makefile", "pyproject.toml", "requirements.txt", "installer", "sessions"):
        (tmp_path / name).symlink_to(ROOT / name)
    command = [shutil.which("make"), "run", f"PYTHON={sys.executable} -S"]  # -S hides our packages.
    result = subprocess.run(command, cwd=tmp_path, env={"PATH": "/none"}, capture_output=True)
    assert result.returncode
    assert b"apt install gcc" in result.stderr and b"apt install g++" in result.stderr
    assert not (tmp_path / ".venv").exists()


def test_missing_parts_of_python_are_named_where_they_are_needed(monkeypatch, tmp_path):
    monkeypatch.setattr(prerequisites, "find_spec", lambda name: name != "ensurepip")
    monkeypatch.setattr(prerequisites.sysconfig, "get_path", lambda name: tmp_path)
    venv, headers = prerequisites.missing(needs_venv=True, has_card=True)
    assert "-venv" in venv and "Python.h" in headers
    assert prerequisites.missing(needs_venv=False, has_card=False) == []


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("tiny") / "model")


@pytest.fixture
def models(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in [name for name in os.environ if name.startswith("SESSIONS_")]:
        monkeypatch.delenv(variable)
    Path("llama").symlink_to(tiny)
    Path("model.gguf").write_bytes(b"GGUF")
    changes = {
        "gpt2": {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]},
        "gptq": {"quantization_config": {"quant_method": "gptq", "bits": 4}},
    }
    for name, change in changes.items():
        config = Path(shutil.copytree("llama", name), "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | change))
    Path("two.toml").write_text('[models.other]\nmodel = "gpt2"\n')


@pytest.mark.parametrize(
    "flags, needing",
    [
        ("-m llama", None),
        ("-m model.gguf", None),
        ("-m gpt2", "gpt2"),
        ("-m gptq", "gptq"),
        ("-m llama --backend transformers", "llama"),
        ("-m model.gguf --config two.toml", "other"),
        ("-m model.gguf --embedding-model llama", "llama"),
        ("-m gpt2 --backend llama.cpp", None),
        ("-m gpt2 --upstream http://127.0.0.1:1", None),
        ("-m ./missing", None),
        ("-m gpt2 --no-such-flag", None),
        ("-m gpt2 --help", None),
    ],
)
def test_torch_is_installed_for_the_models_that_need_it(models, flags, needing):
    assert needs_torch.reason(flags.split()) == (needing and f"llama.cpp does not run {needing}")


def test_torch_is_installed_for_a_card_that_may_be_used(models, monkeypatch):
    monkeypatch.setattr(hardware, "has_nvidia_gpu", lambda: True)
    assert needs_torch.reason(["-m", "llama"]) == "there is an NVIDIA card"
    assert needs_torch.reason(["-m", "llama", "--device", "cpu"]) is None
