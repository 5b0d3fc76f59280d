"""Imports ExLlamaV2, which compiles its CUDA extension on first use."""

import logging
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

from sessions.backends.exllama import compiling
from sessions.backends.torch_support import configure_torch, cuda_problem
from sessions.config.settings import ModelSettings
from sessions.errors import RetryableStartError, StartError

log = logging.getLogger(__name__)


def problem() -> str | None:
    """Why the library cannot run here and what to do about it, or None if it should."""
    if reason := cuda_problem():
        return f"it needs an NVIDIA GPU, and {reason}"
    return compiling.missing_tool() if _needs_compiling() else None


def load(settings: ModelSettings) -> Any:
    """Import and return the `exllamav2` module."""
    if settings.device == "cpu":
        raise StartError("ExLlamaV2 cannot start: it does not run under --device cpu.")
    if reason := problem():
        kind = RetryableStartError if cuda_problem() else StartError
        raise kind(f"ExLlamaV2 cannot start: {reason}.")
    exllamav2 = import_library()
    configure_torch(settings)  # The import sets torch's thread count to 1.
    return exllamav2


def import_library() -> Any:
    if _needs_compiling():
        log.info("Loading ExLlamaV2's extension. The first time, it compiles for several minutes.")
    try:
        with compiling.exclusive_build() if _needs_compiling() else nullcontext():
            import exllamav2.attn
            import exllamav2.attn_params
    except ModuleNotFoundError:
        raise
    except Exception as error:
        raise compiling.failure(error) from error
    return exllamav2


def _needs_compiling() -> bool:
    return "exllamav2_ext" not in sys.modules and not find_spec("exllamav2_ext")
