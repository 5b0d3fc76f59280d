"""Imports ExLlamaV2, which compiles its CUDA extension on first use."""

import logging
import os
import shutil
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sessions.backends.exllama import compiling
from sessions.backends.torch_support import cuda_problem, set_threads
from sessions.config.settings import ModelSettings
from sessions.errors import RetryableStartError, StartError

log = logging.getLogger(__name__)


def problem() -> str | None:
    """Why the library cannot run here and what to do about it, or None if it should."""
    if reason := cuda_problem():
        return f"it needs an NVIDIA GPU, and {reason}"
    if not _needs_compiling():
        return None
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda") / "bin"
    path = os.pathsep.join([_search_path(), str(toolkit)])
    tools = {"nvcc": "the CUDA toolkit", os.environ.get("CXX", "c++"): "g++", "ninja": "ninja"}
    for program, package in tools.items():
        if not shutil.which(program, path=path):
            return f"compiling its extension needs {program}; install {package}"
    return None


def load(settings: ModelSettings) -> Any:
    """Import and return the `exllamav2` module."""
    if settings.device == "cpu":
        raise StartError("ExLlamaV2 cannot start: it does not run under --device cpu.")
    if reason := problem():
        kind = RetryableStartError if cuda_problem() else StartError
        raise kind(f"ExLlamaV2 cannot start: {reason}.")
    if _needs_compiling():
        os.environ["PATH"] = _search_path()
        log.info("Loading ExLlamaV2's extension. The first time, it compiles for several minutes.")
    try:
        with compiling.exclusive_build() if _needs_compiling() else nullcontext():
            import exllamav2.attn
            import exllamav2.attn_params
    except ModuleNotFoundError:
        raise
    except Exception as error:
        raise compiling.failure(error) from error
    set_threads(settings)  # The import sets torch's thread count to 1.
    return exllamav2


def _needs_compiling() -> bool:
    return "exllamav2_ext" not in sys.modules and not find_spec("exllamav2_ext")


def _search_path() -> str:
    """PATH plus the interpreter's folder, where pip puts ninja. The venv may not be activated."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
