"""Translates our settings into llama.cpp's model and context parameters."""

import ctypes
import logging
import math
from typing import Any

import llama_cpp as llama

from sessions.backends import hardware
from sessions.backends.base import choose_cache, ntk_base
from sessions.backends.llama_cpp import library
from sessions.config.settings import ModelSettings
from sessions.errors import RetryableStartError, StartError

log = logging.getLogger(__name__)

NUMA = {
    "distribute": llama.GGML_NUMA_STRATEGY_DISTRIBUTE,
    "isolate": llama.GGML_NUMA_STRATEGY_ISOLATE,
    "numactl": llama.GGML_NUMA_STRATEGY_NUMACTL,
}
FLASH_ATTENTION = {
    "auto": llama.LLAMA_FLASH_ATTN_TYPE_AUTO,
    "on": llama.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    "off": llama.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}
_LOAD_MODES = {  # By (mmap, mlock).
    (False, False): llama.LLAMA_LOAD_MODE_NONE,
    (True, False): llama.LLAMA_LOAD_MODE_MMAP,
    (False, True): llama.LLAMA_LOAD_MODE_MLOCK,
    (True, True): llama.LLAMA_LOAD_MODE_MMAP_MLOCK,
}
# Values of ggml_type.
_CACHE_TYPES = {"f16": 1, "bf16": 30, "f32": 0, "q8": 8, "q5_1": 7, "q5_0": 6, "q4_1": 3, "q4": 2}
_NO_DEVICES = ctypes.c_void_p()  # An empty null-terminated list.

_CUDA_BUILD = (
    "install the CUDA toolkit and run `make llama-cpp`, or: CMAKE_ARGS=-DGGML_CUDA=on pip install "
    f"--force-reinstall --no-deps --no-cache-dir llama-cpp-python=={llama.__version__}"
)


def for_model(settings: ModelSettings) -> llama.llama_model_params:
    params: llama.llama_model_params = llama.llama_model_default_params()
    params.n_gpu_layers = settings.gpu_layers if _uses_gpu(settings) else 0
    params.load_mode = _LOAD_MODES[settings.mmap, settings.mlock]
    if shares := settings.tensor_split:
        devices = llama.llama_max_devices()
        if len(shares) > devices or min(shares) < 0 or not any(shares):
            raise StartError(f"--tensor-split takes up to {devices} positive shares, such as 3,1.")
        params.tensor_split = (ctypes.c_float * devices)(*shares)
    if settings.device == "cpu":
        params.devices = ctypes.addressof(_NO_DEVICES)  # type: ignore[assignment]
    return params


def for_context(
    settings: ModelSettings, model: Any, context: int, batch_size: int
) -> llama.llama_context_params:
    params: llama.llama_context_params = llama.llama_context_default_params()
    if context * settings.slots >= 2**31:
        raise StartError(f"{settings.slots} slots of {context} tokens are too many. Lower either.")
    params.n_ctx = math.ceil(context / 256) * 256 * settings.slots  # Slots are padded to 256 cells.
    params.n_seq_max = settings.slots
    params.n_batch = params.n_ubatch = batch_size
    params.n_threads = settings.threads or hardware.usable_cores()
    params.n_threads_batch = settings.batch_threads or params.n_threads
    params.flash_attn_type = FLASH_ATTENTION[settings.flash_attention]
    # A unified KV cache can batch any slots, but only flash attention skips the other slots' cells.
    params.kv_unified = settings.flash_attention != "off" and not _needs_short_rope(model, context)
    params.type_k = params.type_v = choose_cache(settings, _CACHE_TYPES, "llama.cpp")
    params.offload_kqv = settings.kv_offload
    params.swa_full = False  # Sliding-window layers keep only their window. Checkpoints go back.
    params.no_perf = True

    params.rope_freq_base = settings.rope_base
    if settings.ntk_scale != 1:
        base = settings.rope_base or library.architecture_number(model, "rope.freq_base") or 1e4
        head_size = library.architecture_number(model, "rope.dimension_count") or _head_size(model)
        params.rope_freq_base = ntk_base(base, settings.ntk_scale, int(head_size))
    if settings.scale != 1:
        params.rope_scaling_type = llama.LLAMA_ROPE_SCALING_TYPE_LINEAR
        params.rope_freq_scale = llama.llama_model_rope_freq_scale_train(model) / settings.scale
    return params


def _needs_short_rope(model: Any, context: int) -> bool:
    """llama.cpp chooses LongRoPE's factors by the size of a unified KV cache, and not of a slot."""
    original = library.architecture_number(model, "rope.scaling.original_context_length") or 0
    kind = library.architecture_text(model, "rope.scaling.type")
    return context <= original and kind in (None, "longrope")


def _head_size(model: Any) -> float:
    stated = library.architecture_number(model, "attention.key_length")
    return stated or llama.llama_model_n_embd(model) / max(1, llama.llama_model_n_head(model))


def _uses_gpu(settings: ModelSettings) -> bool:
    if settings.device == "cpu":
        return False
    if library.gpu_support():
        return True
    if settings.device == "cuda":
        raise RetryableStartError(
            "--device cuda was given, but llama.cpp finds no GPU. "
            f"Check the driver with nvidia-smi; if llama.cpp was built for the CPU, {_CUDA_BUILD}"
        )
    if hardware.has_nvidia_gpu():
        log.warning("The GPU is unused, as llama.cpp cannot see it. To use it, %s", _CUDA_BUILD)
    return False
