"""The llama.cpp back end."""

import ctypes
import logging
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np

from sessions.backends.base import (
    BASE_MODEL,
    Chunk,
    Logits,
    fingerprints,
    gguf_stamps,
)
from sessions.backends.llama_cpp import library, parameters
from sessions.backends.llama_cpp.allocation import allocate, planning
from sessions.backends.llama_cpp.dry_run import DryRun
from sessions.backends.llama_cpp.kernels import loading
from sessions.config.settings import ModelSettings
from sessions.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_WHOLE_STATE = 0  # No llama_state_seq_flags.


class LlamaBackend:
    """A `Backend` for GGUF files. Each slot is one llama.cpp sequence."""

    kind = "gguf"

    def __init__(self, path: Path, adapters: Mapping[str, Path], settings: ModelSettings) -> None:
        """`path` and the values of `adapters` are GGUF files."""
        library.initialise()
        if settings.numa != "off":
            llama.llama_numa_init(parameters.NUMA[settings.numa])
        self.kernels = loading.choose(settings)
        log.info("CPU kernels: %s.", self.kernels.description)
        # The kernels decide which weights llama.cpp repacks.
        with planning, self.kernels.in_use():
            dry_run = DryRun(path, settings)
            plan, model, self._adapters, self._context, resources = allocate(
                dry_run, path, adapters, settings
            )
        self._free = weakref.finalize(self, resources.close)
        self._free.atexit = False
        # The tokenizer has its own handle on the file, because it outlives an unload.
        self.tokenizer: Tokenizer = dry_run.tokenizer
        self.adapters = frozenset(adapters)
        self.slots = settings.slots
        self.capacity, self.usage = plan.capacity, plan.usage
        self.batch_size: int = llama.llama_n_batch(self._context)
        self.sliding_window: int = llama.llama_model_n_swa(model)
        self._memory: Any = llama.llama_get_memory(self._context)
        self._batch: Any = llama.llama_batch_init(self.batch_size, 0, 1)
        resources.callback(llama.llama_batch_free, self._batch)
        self._lengths = [0] * self.slots
        self._adapter = BASE_MODEL

        # A saved KV cache suits any placement, which may differ at each start.
        params = parameters.for_context(settings, model, plan.capacity)
        layout = (params.flash_attn_type, params.kv_unified, settings.cache_type, self.slots)
        rope = (params.rope_freq_base, params.rope_freq_scale, plan.capacity.window)
        facts = (llama.__version__, gguf_stamps(path), layout, rope)
        self._fingerprints = fingerprints((facts, self.kernels.name), adapters)

    def forward(self, chunks: Sequence[Chunk], adapter: str = BASE_MODEL) -> list[Logits]:
        if sum(len(chunk.tokens) for chunk in chunks) > self.batch_size:
            raise ValueError(f"a batch holds at most {self.batch_size} tokens")
        self._choose_adapter(adapter)
        batch = self._batch
        # Each access to a ctypes field builds a new object, so look them up once.
        tokens, positions, wants_logits = batch.token, batch.pos, batch.logits
        sequence_counts, sequences = batch.n_seq_id, batch.seq_id
        size = 0
        rows = 0
        first_row = {}
        # llama.cpp batches sequences together only if they come in ascending order.
        for chunk in sorted(chunks, key=lambda chunk: chunk.slot):
            start = self._lengths[chunk.slot]
            first_output = len(chunk.tokens) - chunk.outputs
            for offset, token in enumerate(chunk.tokens):
                tokens[size] = token
                positions[size] = start + offset
                sequence_counts[size] = 1
                sequences[size][0] = chunk.slot
                wants_logits[size] = offset >= first_output
                size += 1
            self._lengths[chunk.slot] += len(chunk.tokens)
            first_row[chunk.slot] = rows
            rows += chunk.outputs
        batch.n_tokens = size
        with self.kernels.in_use():
            status = llama.llama_decode(self._context, batch)
        if status:
            raise RuntimeError(f"llama.cpp failed with status {status}: {library.failure_reason()}")
        logits = self._logits_view(rows)
        return [logits[first_row[c.slot] : first_row[c.slot] + c.outputs] for c in chunks]

    def rewind(self, slot: int, keep: int) -> int:
        if 0 < self._lengths[slot] <= keep:
            return self._lengths[slot]
        can_truncate = 0 < keep < self._lengths[slot] and keep >= self.rewind_limit(slot)
        if not (can_truncate and llama.llama_memory_seq_rm(self._memory, slot, keep, -1)):
            llama.llama_memory_seq_rm(self._memory, slot, -1, -1)
            keep = 0
        self._lengths[slot] = keep
        return keep

    def rewind_limit(self, slot: int) -> int:
        # This is the oldest position that all layers hold. For recurrent state, it is the newest.
        oldest = llama.llama_memory_seq_pos_min(self._memory, slot)
        if oldest <= 0:
            return 0
        if not self.sliding_window:
            return self._lengths[slot]
        return min(oldest + self.sliding_window - 1, self._lengths[slot])

    def checkpoint(self, slot: int) -> memoryview:
        return self._get_state(slot, llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)

    def restore(self, slot: int, length: int, checkpoint: memoryview) -> None:
        self._set_state(slot, checkpoint, llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)
        # Only the full-attention layers still have later tokens to remove.
        is_truncated = llama.llama_memory_seq_rm(self._memory, slot, length, -1)
        if not is_truncated or llama.llama_memory_seq_pos_max(self._memory, slot) != length - 1:
            raise ValueError("the checkpoint is for another position")
        self._lengths[slot] = length

    def save(self, slot: int) -> memoryview:
        return self._get_state(slot, _WHOLE_STATE)

    def load(self, slot: int, state: memoryview) -> None:
        self.rewind(slot, 0)
        self._set_state(slot, state, _WHOLE_STATE)
        self._lengths[slot] = llama.llama_memory_seq_pos_max(self._memory, slot) + 1

    def fingerprint(self, adapter: str = BASE_MODEL) -> str:
        return self._fingerprints[adapter]

    def close(self) -> None:
        self._context = self._batch = None
        self._free()

    def _logits_view(self, rows: int) -> Logits:
        """The last batch's logits, as a view of llama.cpp's own buffer."""
        shape = (rows, len(self.tokenizer))
        if not rows:
            return np.empty(shape, np.float32)
        address = ctypes.addressof(llama.llama_get_logits(self._context).contents)
        buffer: Any = (ctypes.c_float * (rows * shape[1])).from_address(address)
        return np.ndarray(shape, np.float32, buffer)

    def _get_state(self, slot: int, flags: Any) -> memoryview:
        context = self._context
        state = np.empty(llama.llama_state_seq_get_size_ext(context, slot, flags), np.uint8)
        size = llama.llama_state_seq_get_data_ext(context, _pointer(state), state.size, slot, flags)
        if not size:
            raise RuntimeError(f"llama.cpp could not save a slot: {library.failure_reason()}")
        return state[:size].data

    def _set_state(self, slot: int, state: memoryview, flags: Any) -> None:
        data = np.frombuffer(state, np.uint8)
        pointer = _pointer(data)
        if not llama.llama_state_seq_set_data_ext(self._context, pointer, data.size, slot, flags):
            self.rewind(slot, 0)
            raise ValueError(f"llama.cpp refused the saved KV cache: {library.failure_reason()}")

    def _choose_adapter(self, name: str) -> None:
        if name == self._adapter:
            return
        chosen = [] if name == BASE_MODEL else [self._adapters[name]]
        handles = (llama.llama_adapter_lora_p_ctypes * len(chosen))(*chosen)
        if llama.llama_set_adapters_lora(self._context, handles, len(chosen), ctypes.c_float(1)):
            raise RuntimeError(f"llama.cpp could not set the adapter: {library.failure_reason()}")
        self._adapter = name


def _pointer(array: np.ndarray) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
