"""The GPUs that llama.cpp can use, and their free memory."""

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import llama_cpp as llama

from sessions.backends import hardware
from sessions.backends.fit import Card
from sessions.backends.llama_cpp import library
from sessions.config.settings import ModelSettings
from sessions.errors import RetryableStartError

Cards = dict[Card, int]
"""Each card with its handle in ggml."""

_GPU, _INTEGRATED_GPU = 1, 2  # Values of ggml_backend_dev_type.
_CUDA_BUILD = (
    "run `make llama-cpp`, or with a CUDA toolkit: CMAKE_ARGS=-DGGML_CUDA=on pip install "
    f"--force-reinstall --no-deps --no-cache-dir llama-cpp-python=={llama.__version__}"
)


def usable_cards(settings: ModelSettings) -> Cards:
    if settings.device == "cpu":
        return {}
    if handles := _handles(_GPU) or _handles(_INTEGRATED_GPU):
        return {_card(handle): handle for handle in handles}
    if settings.device == "cuda":
        raise RetryableStartError(
            "--device cuda was given, but llama.cpp finds no GPU. "
            f"Check the driver with nvidia-smi; if llama.cpp was built for the CPU, {_CUDA_BUILD}"
        )
    if hardware.has_nvidia_gpu():
        library.warn_once(
            f"The GPU is unused, as this build cannot see it. To use it, {_CUDA_BUILD}"
        )
    return {}


def _handles(kind: int) -> list[int]:
    """Those of the first API that has any: CUDA and Vulkan would both list the same card."""
    count = library.ggml("ggml_backend_dev_count", c_size_t)
    every = (library.ggml("ggml_backend_dev_get", c_void_p, c_size_t(n)) for n in range(count))
    found = [handle for handle in every if _ask(handle, "type", c_int) == kind]
    apis = [_ask(handle, "backend_reg", c_void_p) for handle in found]
    return [handle for handle, api in zip(found, apis, strict=True) if api == apis[0]]


def _card(handle: int) -> Card:
    free, total = c_size_t(), c_size_t()
    _ask(handle, "memory", None, ctypes.byref(free), ctypes.byref(total))
    name, description = (_ask(handle, each, c_char_p).decode() for each in ("name", "description"))
    return Card(f"{name} ({description})", free.value)


def _ask(handle: int, question: str, result: type | None, *arguments: object) -> Any:
    return library.ggml(f"ggml_backend_dev_{question}", result, c_void_p(handle), *arguments)
