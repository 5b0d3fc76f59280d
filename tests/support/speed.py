"""The tests that `make test-fast` leaves out even without the marker `slow`.

Give that marker to any other test that builds a model, runs another program, starts a server of
its own or takes seconds. The scripted servers that conftest.py files share do not count.
"""

import re

from hypothesis import is_hypothesis_test

SLOW_FIXTURES = {"browser", "checkpoint", "cpu_kernels", "llama_cpp_models", "pristine", "tiny"}
_SLOW_IMPORT = re.compile(r"^(from|import) (llm|peft|playwright|torch|transformers)\b", re.M)


def is_slow_to_import(path):
    """Whether a test file, or a folder's conftest.py, imports a library that takes seconds."""
    file = path / "conftest.py" if path.is_dir() else path
    return file.suffix == ".py" and file.exists() and bool(_SLOW_IMPORT.search(file.read_text()))


def is_slow(item):
    return bool(SLOW_FIXTURES & set(item.fixturenames)) or is_hypothesis_test(item.function)
