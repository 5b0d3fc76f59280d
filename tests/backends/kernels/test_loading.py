"""Building the kernels once, and each way of falling back to the stock ones."""

import json
import logging
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from click.testing import CliRunner

from sessions.backends.llama_cpp.kernels import build, loading
from sessions.backends.loader import load_backend
from sessions.cli import main
from sessions.config.settings import ModelSettings
from tests.support.kernels import SHARED_BUILD
from tests.support.logits import TOKENS, run
from tests.support.tiny_gguf import write_gguf


class FirstStart:
    """A new process with an empty cache folder. To save time, its compiler copies a library."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder / "kernels"
        self.model = write_gguf(folder / "model.gguf", "gemma3", q8=True)
        self.library, _ = loading.checked_library(SHARED_BUILD, build.instruction_set())
        self._compiler = folder / "compiler"
        self._calls = folder / "calls"
        self._calls.touch()
        self._monkeypatch = monkeypatch
        self.compile_with(f'/bin/cp "{self.library}" "$output"')
        monkeypatch.setenv("CXX", str(self._compiler))
        monkeypatch.setattr(loading, "build_folder", lambda settings: self.folder)
        # Each copy of the library would stay loaded for the rest of the run.
        monkeypatch.setattr(loading, "Plugin", self._load)
        program = build.program
        monkeypatch.setattr(
            build,
            "program",
            lambda *a: [sys.executable, "-c", ""] if a[0] == "compiler" else program(*a),
        )

    def _load(self, library, kernels):
        self.loaded = [kernel.name for kernel in kernels]

    def compile_with(self, command):
        last_argument = "for output; do :; done"
        script = f'#!/bin/sh\necho >> "{self._calls}"\n{last_argument}\n{command}\n'
        self._compiler.write_text(script)
        self._compiler.chmod(0o755)

    @property
    def compilations(self):
        return len(self._calls.read_text())

    def choose(self):
        self._monkeypatch.setattr(loading, "_loaded", [])
        return loading.choose(ModelSettings()).description


@pytest.fixture
def start(cpu_kernels, tmp_path, monkeypatch):
    return FirstStart(tmp_path, monkeypatch)


def test_a_second_start_needs_no_compiler_and_runs_no_check(start, monkeypatch):
    assert start.choose().startswith("ours")
    monkeypatch.setattr(build, "run_step", None)
    monkeypatch.setattr(build, "find_compiler", None)
    assert start.choose().startswith("ours")


def test_two_starts_at_once_build_once(start):
    with ThreadPoolExecutor() as pool:
        both = pool.map(loading.checked_library, [start.folder] * 2, [build.instruction_set()] * 2)
        assert [library.read_bytes() for library, _ in both] == [start.library.read_bytes()] * 2
    assert start.compilations == 1


def test_an_interrupted_build_and_damaged_files_are_replaced(start):
    start.folder.mkdir(mode=0o755)
    library = start.folder / start.library.name
    library.with_suffix(".1.partial").write_bytes(b"\x7fELF")
    for count, damaged in enumerate([library, library, library.with_suffix(".json")], 1):
        damaged.write_bytes(b"\x7fELF\xff")
        assert start.choose().startswith("ours") and start.compilations == count
    assert {file.suffix for file in start.folder.iterdir()} <= {".so", ".json", ""}


def test_a_failure_is_remembered_but_not_for_ever(start):
    start.compile_with("echo 'x.cpp: fatal error: no space left' >&2; exit 1")
    assert "no space left" in start.choose()
    start.compile_with(f'cp "{start.library}" "$output"')
    assert "no space left" in start.choose() and start.compilations == 1
    [verdict] = start.folder.glob("*.json")
    earlier = time.time() - loading.RETRY_SECONDS
    os.utime(verdict, (earlier, earlier))
    assert start.choose().startswith("ours")


def test_a_faulty_kernel_is_left_out_alone(start):
    start.choose()
    everything = start.loaded
    [verdict] = start.folder.glob("*.json")
    faults = {"Q4_K product": "is slower, by 9%"}
    verdict.write_text(json.dumps(json.loads(verdict.read_text()) | {"faults": faults}))
    assert start.choose().endswith("; not the Q4_K product kernel, which is slower, by 9%")
    assert set(everything) - set(start.loaded) == {"Q4_K product"}
    os.utime(verdict, (0, 0))
    assert "not the Q4_K" in start.choose() and start.compilations == 1


def no_compiler(start, patch):
    patch.delenv("CXX")
    patch.setenv("PATH", str(start.folder))


def open_to_others(start, patch):
    start.folder.mkdir()
    start.folder.chmod(0o777)


FALLBACKS = {
    "install g++": no_compiler,
    "CPU with AVX2": lambda _, patch: patch.setattr(build, "_cpu_info", lambda _: "sse4_2 avx"),
    "on an x86-64": lambda _, patch: patch.setattr("platform.machine", lambda: "aarch64"),
    "llama-cpp-python 0": lambda _, patch: patch.setattr(build, "RELEASE", "0.0.1"),
    "that comes with": lambda _, patch: patch.setenv("LLAMA_CPP_LIB_PATH", sys.prefix),
    "File exists": lambda start, _: start.folder.touch(),
    "another user can write": open_to_others,
    "exit status 3": lambda start, _: start.compile_with("exit 3"),
    "checking ours failed (OSError": lambda start, _: start.compile_with('echo > "$output"'),
    "crashed with signal 4": lambda start, _: start.compile_with("kill -4 $$"),
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_a_fallback_is_one_log_line_and_the_stock_kernels(start, monkeypatch, caplog, reason):
    def logits(**settings):
        given = ModelSettings(model=str(start.model), length=300, **settings)
        with closing(load_backend(given)) as backend:
            return backend.fingerprint(), run(backend, 0, TOKENS[:20]).tolist()

    stock = logits(cpu_kernels=False)
    FALLBACKS[reason](start, monkeypatch)
    monkeypatch.setattr(loading, "_loaded", [])
    with caplog.at_level(logging.INFO, "sessions"):
        assert logits() == stock
    [line] = [line for line in caplog.messages if line.startswith("CPU kernels:")]
    assert "llama.cpp's own" in line and reason in line and "\n" not in line


def test_the_doctor_says_which_are_in_use(cpu_kernels, tmp_path):
    def doctor(*flags):
        return CliRunner().invoke(main, ["doctor", "-m", str(model), *flags]).output

    model = write_gguf(tmp_path / "model.gguf", "gemma3")
    assert f"CPU kernels: ours, for {build.instruction_set().name}\n" in doctor()
    assert "CPU kernels: llama.cpp's own, as --no-cpu-kernels" in doctor("--no-cpu-kernels")
