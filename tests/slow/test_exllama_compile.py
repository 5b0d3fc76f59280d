"""The import that compiles, with torch's real builder and one line of C++ as the extension."""

import logging
import sys
import threading

import pytest
from torch.utils import cpp_extension

from sessions.backends.exllama import compiling, library
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from tests.support import exllama_on_cpu

PACKAGE = """
from torch.utils.cpp_extension import load
built = load("exllamav2_ext", [__path__[0] + "/extension.cpp"], is_python_module=False)
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    """The C++ file of a package that takes ExLlamaV2's place."""
    package = tmp_path / "exllamav2"
    package.mkdir()
    (package / "__init__.py").write_text(PACKAGE)
    for name in ("attn", "attn_params"):
        (package / f"{name}.py").touch()
    (package / "extension.cpp").write_text("int answer() { return 42; }")
    with exllama_on_cpu.card(paged=False):  # Imports the real modules, to be put back afterwards.
        for name in ("exllamav2", "exllamav2.attn", "exllamav2.attn_params", "exllamav2_ext"):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "build"))
    monkeypatch.setenv("PATH", compiling._search_path())
    monkeypatch.setattr(library, "problem", lambda: None)
    monkeypatch.setattr(cpp_extension.JIT_EXTENSION_VERSIONER, "entries", {})
    return package / "extension.cpp"


def test_the_lock_of_a_killed_compile_does_not_block_the_next(source, tmp_path, monkeypatch):
    folder = tmp_path / "build/exllamav2_ext"
    folder.mkdir(parents=True)
    (folder / "lock").touch()
    monkeypatch.setattr(cpp_extension.FileBaton, "wait", lambda _: pytest.fail("It would hang."))
    assert library.load(ModelSettings()).built == str(folder / "exllamav2_ext.so")


def test_the_lock_of_a_running_compile_is_left_alone(source, tmp_path, monkeypatch):
    waiting = threading.Event()
    monkeypatch.setattr(compiling.log, "info", lambda _: waiting.set())
    torch_lock = tmp_path / "build/exllamav2_ext/lock"

    def second_start():
        with compiling.exclusive_build():
            pass

    second = threading.Thread(target=second_start)
    with compiling.exclusive_build():
        torch_lock.touch()
        second.start()
        assert waiting.wait(60) and torch_lock.exists()
    second.join()
    assert not torch_lock.exists()


def test_a_failed_compile_shows_the_compilers_error_each_time(source, tmp_path, caplog):
    source.write_text("#include <absent.h>")
    file = tmp_path / "build/exllamav2_ext/compile.log"
    for _ in range(2):
        with caplog.at_level(logging.DEBUG, "sessions"), pytest.raises(StartError) as raised:
            library.load(ModelSettings())
        assert "absent.h" in str(raised.value) and str(file) in str(raised.value)
        assert "\n" not in str(raised.value)
    assert "build stopped" in file.read_text() and "build stopped" in caplog.text
