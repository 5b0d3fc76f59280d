"""Translates our settings into llama.cpp's model and context parameters."""

import ctypes
import re
from collections.abc import Mapping
from typing import Any, cast

import llama_cpp as llama

from sessions.backends import hardware
from sessions.backends.base import choose_cache, ntk_base
from sessions.backends.capacity import Capacity
from sessions.backends.drafted import DRAFT_BATCH
from sessions.backends.llama_cpp import library
from sessions.config.settings import ModelSettings
from sessions.errors import StartError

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
ALL_LAYERS = 2**16
EXPERT_TENSOR = re.compile(r"ffn_(up|down|gate|gate_up)_(ch|)exps")


class _Override(ctypes.Structure):
    """`llama_model_tensor_buft_override`."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def for_model(
    settings: ModelSettings,
    layers_by_handle: Mapping[int, int],
    cpu_experts: int = 0,
    *,
    with_head: bool = False,
) -> llama.llama_model_params:
    """`layers_by_handle` has the cards to use. Each takes that many of the last layers."""
    params: Any = llama.llama_model_default_params()
    params.load_mode = _LOAD_MODES[settings.mmap, settings.mlock]
    params.load_mtp = with_head
    counts = list(layers_by_handle.values())
    params.n_gpu_layers = sum(counts)
    params.tensor_split = (ctypes.c_float * llama.llama_max_devices())(*counts)
    handles = (ctypes.c_void_p * (len(counts) + 1))(*layers_by_handle)  # Null ends each list.
    overrides = (_Override * 2)()
    if counts and cpu_experts:
        layers = "|".join(map(str, range(cpu_experts)))
        overrides[0].pattern = rf"^blk\.({layers})\.{EXPERT_TENSOR.pattern}".encode()
        overrides[0].buffer_type = library.ggml("ggml_backend_cpu_buffer_type", ctypes.c_void_p)
    params.devices = ctypes.addressof(handles)
    params.tensor_buft_overrides = ctypes.addressof(overrides)
    params.kept_alive = handles, overrides
    return cast("llama.llama_model_params", params)


def can_share(settings: ModelSettings, model: Any, share: int) -> bool:
    """Whether the slots can have one unified KV cache, which also batches any of them."""
    if settings.flash_attention == "off":  # Only flash attention skips the other slots' cells.
        return False
    # llama.cpp chooses LongRoPE's factors by the size of a unified KV cache, and not of a slot.
    original = library.architecture_number(model, "rope.scaling.original_context_length") or 0
    is_long_rope = library.architecture_text(model, "rope.scaling.type") in (None, "longrope")
    return not (is_long_rope and share <= original < share * settings.slots)


def for_context(
    settings: ModelSettings, model: Any, capacity: Capacity, rollback: int = 0
) -> llama.llama_context_params:
    params: llama.llama_context_params = llama.llama_context_default_params()
    if capacity.total >= 2**31:
        raise StartError(f"{capacity.total:,} tokens are too many. Lower --length or --slots.")
    params.n_ctx = capacity.total
    params.n_seq_max = settings.slots
    params.n_batch = params.n_ubatch = max(settings.batch_size, settings.slots)
    params.n_rs_seq = min(rollback, max(params.n_batch - 2, 0))  # llama.cpp asserts this limit.
    params.n_threads = settings.threads or hardware.usable_cores()
    params.n_threads_batch = settings.batch_threads or params.n_threads
    params.flash_attn_type = FLASH_ATTENTION[settings.flash_attention]
    params.kv_unified = capacity.is_shared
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


def for_head(
    settings: ModelSettings, model: Any, capacity: Capacity, target: Any
) -> llama.llama_context_params:
    """For the MTP head in `model`, which drafts for the context `target`."""
    params = for_context(settings, model, capacity)
    params.ctx_type, params.ctx_other = llama.LLAMA_CONTEXT_TYPE_MTP, target
    params.n_batch = params.n_ubatch = max(DRAFT_BATCH, settings.slots)
    params.n_outputs_max = settings.slots
    params.swa_full = has_own_cache(model)
    return params


def has_own_cache(head: Any) -> bool:
    """A head that is a whole architecture, with no trunk, reads its target's KV cache."""
    return bool(llama.llama_model_n_layer(head))


def _head_size(model: Any) -> float:
    stated = library.architecture_number(model, "attention.key_length")
    return stated or llama.llama_model_n_embd(model) / max(1, llama.llama_model_n_head(model))
