"""Finds what the machine lacks, so that it is named before a long download or compile."""

import os
import shlex
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"


def missing(*, needs_venv: bool) -> list[str]:
    """One line for each thing without which the install, or the first start, would fail."""
    lines = []
    if needs_venv and not (find_spec("venv") and find_spec("ensurepip")):
        lines.append(_line("Python's venv module", f"{_PYTHON}-venv", "python3-pip"))
    if not _has_compiler("CC", "cc", "gcc", "clang"):
        lines.append(_line("A C compiler, for llama.cpp", "gcc", "gcc"))
    if not _has_compiler("CXX", "c++", "g++", "clang++"):
        lines.append(_line("A C++ compiler, for llama.cpp", "g++", "gcc-c++"))
    return lines


def missing_headers() -> str | None:
    if Path(sysconfig.get_path("include"), "Python.h").is_file():
        return None
    return _line("Python.h, for ExLlamaV2 on an NVIDIA card", f"{_PYTHON}-dev", f"{_PYTHON}-devel")


def _has_compiler(variable: str, *programs: str) -> bool:
    """CMake takes the variable if it is set, and otherwise looks for the programs."""
    named = shlex.split(os.environ.get(variable, ""))[:1]
    return any(map(shutil.which, named or programs))


def _line(what: str, debian: str, fedora: str) -> str:
    return f"{what}: apt install {debian}, or dnf install {fedora}"
