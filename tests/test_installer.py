"""The installer's decisions. `.ci/run` covers a real install, as `make test` begins with one."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from installer import cuda, llama_cpp_build, needs_torch, prerequisites
from installer.environment import Environment
from sessions.backends import cuda_toolkit, hardware
from tests.support.cuda import fake_driver, fake_toolkit
from tests.support.server import ROOT
from tests.support.tiny import build_model

DRIVER = cuda.Driver(Path("libcuda.so.1"), 13000, [86, 89])
BOTH_TOOLKITS_FAIL = [("cuda", False), "pip's toolkit", ("cuda", False), ("cpu", True)]


class RecordingEnvironment:
    """Notes each build instead of compiling. Its libllama.so cannot be loaded."""

    def __init__(self, folder, fails=None):
        self.folder, self.fails, self.builds = folder, fails, []
        library = folder / "lib/python3/site-packages/llama_cpp/lib/libllama.so"
        library.parent.mkdir(parents=True)
        library.touch()

    def version_of(self, package):
        return None

    def install(self, package):
        assert package.startswith("cuda-toolkit[nvcc")
        (self.folder / "lib/python3/site-packages/nvidia/cu13").mkdir(parents=True)
        self.builds.append("pip's toolkit")

    def compile(self, *arguments, variables):
        kind = "cpu" if "QUICK_BUILD" in variables["SKBUILD_CMAKE_DEFINE"] else "custom"
        if "-DCMAKE_CUDA_ARCHITECTURES=86-real;89-real" in shlex.split(variables["CMAKE_ARGS"]):
            kind = "cuda"
        self.builds.append((kind, "--no-cache-dir" not in arguments))
        assert any(each == "--no-cache-dir" or "/sessions/pip/" in each for each in arguments)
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
    "driver, has_toolkit, fails, builds, line",
    [
        (None, True, None, [("cpu", True)], "for the CPU"),
        (DRIVER, False, None, ["pip's toolkit", ("cuda", False)], "for CUDA"),
        (DRIVER._replace(cuda_version=12080), False, None, [("cpu", True)], "older than 580"),
        (DRIVER._replace(architectures=[61]), False, None, [("cpu", True)], "CUDA 12 toolkit"),
        (DRIVER._replace(cuda_version=12080), True, None, [("cuda", False)], "for CUDA"),
        (DRIVER, True, "compile", BOTH_TOOLKITS_FAIL, "CUDA build failed"),
        (DRIVER, True, "load", BOTH_TOOLKITS_FAIL, "CUDA build failed"),
    ],
)
def test_llama_cpp_is_built_for_the_machine(
    tmp_path, capsys, monkeypatch, driver, has_toolkit, fails, builds, line
):
    monkeypatch.setattr(cuda, "find_driver", lambda: driver)
    if has_toolkit:
        fake_toolkit(tmp_path / "cuda", "13.0")
    venv = RecordingEnvironment(tmp_path / "venv", fails)
    llama_cpp_build.build(venv, has_card=bool(driver), use_cache=True)
    assert venv.builds == builds
    assert line in capsys.readouterr().out


@pytest.mark.slow
def test_the_users_own_build_options_replace_the_choice(tmp_path, monkeypatch):
    fake_toolkit(tmp_path / "cuda", "13.0")
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_VULKAN=on")
    venv = RecordingEnvironment(tmp_path / "venv")
    llama_cpp_build.build(venv, has_card=True, use_cache=True)
    assert venv.builds == [("custom", False)]


@pytest.mark.slow
@pytest.mark.parametrize("status, said", [(0, "13000, architectures=[120]"), (803, "error 803")])
def test_the_driver_is_asked_about_the_card(tmp_path, status, said):
    folder = fake_driver(tmp_path, architecture=120, status=status)
    command = [sys.executable, "-c", "from installer import cuda; print(cuda.find_driver())"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert said in result.stdout + result.stderr


def test_a_compile_shows_its_progress_and_only_a_failures_output(tmp_path, capsys):
    python = tmp_path / "bin/python"
    python.parent.mkdir()
    python.write_text('#!/bin/sh\nprintf "  [1/40] a\\n  [21/40] b\\nerror: c\\n"; exit $STATUS')
    python.chmod(0o755)
    Environment(tmp_path).compile(variables={"STATUS": "0"})
    assert capsys.readouterr() == ("  Compiled 50%\n", "")
    with pytest.raises(subprocess.CalledProcessError):
        Environment(tmp_path).compile(variables={"STATUS": "1"})
    assert "error: c" in capsys.readouterr().err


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
    [venv] = prerequisites.missing(needs_venv=True)
    assert "-venv" in venv and "Python.h" in prerequisites.missing_headers()
    assert prerequisites.missing(needs_venv=False) == []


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
    assert needs_torch.reason(["-m", "llama"]).endswith("there is an NVIDIA card")
    assert needs_torch.reason(["-m", "model.gguf"]) is None
    assert needs_torch.reason(["-m", "llama", "--device", "cpu"]) is None
