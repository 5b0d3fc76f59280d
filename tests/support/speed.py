"""Decides which tests are slow, so that `make test-fast` needs no list of tests.

A test is slow if it downloads or builds a model, runs another program, starts a server of its own
or is a Hypothesis test. The scripted servers that conftest.py files share do not count.
A few others take seconds, and are marked `slow` by hand.
"""

import inspect
import re

from hypothesis import is_hypothesis_test

SLOW_FIXTURES = {"browser", "checkpoint", "cpu_kernels", "llama_cpp_models", "pristine", "tiny"}
SLOW_NAMES = {"MODEL", "build_model", "Server", "LlamaServer", "subprocess", "which"}
_SLOW_IMPORT = re.compile(r"^(from|import) (llm|peft|playwright|torch|transformers)\b", re.M)


def is_slow_to_import(path):
    """Whether a test file, or a folder's conftest.py, imports a library that takes seconds."""
    file = path / "conftest.py" if path.is_dir() else path
    return file.suffix == ".py" and file.exists() and bool(_SLOW_IMPORT.search(file.read_text()))


def is_slow(item):
    if SLOW_FIXTURES & set(item.fixturenames) or is_hypothesis_test(item.function):
        return True
    return bool(SLOW_NAMES & _names_used(item))


def _names_used(item):
    """The names in a test's code, and in the fixtures and helpers of its own file that it uses."""
    seen = set()
    pending = [item.originalname, *item.fixturenames]
    while pending:
        name = pending.pop()
        if name not in seen:
            seen.add(name)
            definition = vars(item.module).get(name)
            if callable(definition):
                pending += _names_in(inspect.unwrap(definition), item.module)
    return seen


def _names_in(definition, module):
    if getattr(definition, "__module__", None) != module.__name__:
        return []
    members = vars(definition).values() if inspect.isclass(definition) else [definition]
    codes = [member.__code__ for member in members if inspect.isfunction(member)]
    names = []
    while codes:
        code = codes.pop()
        names += code.co_names
        codes += filter(inspect.iscode, code.co_consts)  # Nested functions.
    return names
