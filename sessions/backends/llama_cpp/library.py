"""Initialises llama.cpp, captures its log and opens GGUF files."""

import ctypes
import logging
import os
import re
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import llama_cpp as llama

from sessions.errors import StartError
from sessions.model_files.headers import check_not_truncated

log = logging.getLogger(__name__)

SPACE_PREFIX_KEY = "tokenizer.ggml.add_space_prefix"
_WARNING_LEVEL, _ERROR_LEVEL = 3, 4  # Values of ggml_log_level.
# It takes all slots for one context, is surprised by a picture's positions, notes what it has
# mended itself, and draws frames of stars.
_NO_CAUSE_FOR_ALARM = re.compile(
    r"n_ctx_seq|non-consecutive|control-looking|special_eo|EOG list|override|: *\**$"
)
_OUT_OF_MEMORY = re.compile(
    r"out of (device )?memory|(failed|unable) to allocate|alloc.* failed", re.I
)


class _Log(threading.local):
    """llama.cpp gives the reason for a failure only in its log. Two threads may load at once."""

    def __init__(self) -> None:
        self.errors: deque[str] = deque(maxlen=8)
        self.captured: list[str] | None = None


_log = _Log()


class OutOfMemory(StartError):
    """llama.cpp could not allocate a buffer."""


def _on_log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    if level == _ERROR_LEVEL:
        _log.errors.append(line)
    if _log.captured is not None:
        _log.captured.append(line)
        return
    log.debug("%s", line)
    if level == _WARNING_LEVEL and not _NO_CAUSE_FOR_ALARM.search(line):
        warn_once(" ".join(line.split(": ", 1)[-1].split()))


@lru_cache(maxsize=256)
def warn_once(text: str) -> None:
    log.warning("llama.cpp: %s", text)


log_callback = llama.llama_log_callback(_on_log)


@cache
def initialise() -> None:
    llama.llama_log_set(log_callback, ctypes.c_void_p(0))
    llama.llama_backend_init()


def ggml(name: str, result: type | None, *arguments: object) -> Any:
    """Call a function that the binding lacks."""
    initialise()
    function = llama.llama_cpp._lib[name]
    function.restype = result
    return function(*arguments)


@contextmanager
def captured_log() -> Iterator[list[str]]:
    """Yields a list that takes the lines that llama.cpp logs within the block."""
    lines: list[str] = []
    _log.captured = lines
    try:
        yield lines
    finally:
        _log.captured = None


def gpu_support() -> bool:
    """Whether this build can use a GPU, and finds one."""
    initialise()
    return bool(llama.llama_supports_gpu_offload())


def failure_reason() -> str:
    """The first error logged since the last call. Later errors are usually its consequences."""
    errors = _log.errors
    reason = errors[0].split(": ", 1)[-1] if errors else "llama.cpp gave no reason"
    errors.clear()
    return " ".join(reason.split())


def raise_if_out_of_memory() -> None:
    if any(map(_OUT_OF_MEMORY.search, _log.errors)):
        raise OutOfMemory(failure_reason())


def open_model(path: Path, params: llama.llama_model_params, *, leading_space: bool = False) -> Any:
    """Load a GGUF file. llama.cpp's leading space is off by default; `LlamaTokenizer` adds it."""
    initialise()
    overrides = (llama.llama_model_kv_override * 2)()  # An empty key ends the list.
    overrides[0].key = SPACE_PREFIX_KEY.encode()
    overrides[0].tag = llama.LLAMA_KV_OVERRIDE_TYPE_BOOL
    overrides[0].value.val_bool = False  # type: ignore[union-attr]
    if not leading_space:
        params.kv_overrides = overrides
    _log.errors.clear()
    model = llama.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        raise_if_out_of_memory()
        check_not_truncated(path)  # Reading the header again is too slow for every start.
        raise StartError(f"Cannot load {path} as a GGUF model: {failure_reason()}.")
    return model


def metadata(model: Any, key: str) -> str | None:
    """A GGUF metadata value as text, or None if the key is missing."""
    size = llama.llama_model_meta_val_str(model, key.encode(), b"", 0)
    if size < 0:
        return None
    buffer = ctypes.create_string_buffer(size + 1)
    llama.llama_model_meta_val_str(model, key.encode(), buffer, size + 1)
    return buffer.value.decode(errors="replace")


def architecture_text(model: Any, key: str) -> str | None:
    """A hyperparameter such as `rope.freq_base`, whose key starts with the architecture's name."""
    return metadata(model, f"{metadata(model, 'general.architecture')}.{key}")


def architecture_number(model: Any, key: str) -> float | None:
    value = architecture_text(model, key)
    return None if value is None else float(value)
