"""The llama.cpp back end."""

import ctypes
import logging
import os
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
    context_length,
    fingerprints,
    gguf_stamps,
)
from sessions.backends.llama_cpp import library, parameters
from sessions.backends.llama_cpp.kernels import loading
from sessions.backends.llama_cpp.tokenizer import LlamaTokenizer
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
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
        model_params = parameters.for_model(settings)
        # The tokenizer has its own handle on the file, because it outlives an unload.
        self.tokenizer: Tokenizer = LlamaTokenizer(path)
        self.kernels = loading.choose(settings)
        log.info("CPU kernels: %s.", self.kernels.description)
        with self.kernels.in_use():  # They decide which weights llama.cpp repacks.
            self._model = model = library.open_model(path, model_params)
        self._free_model = weakref.finalize(self, llama.llama_model_free, model)
        self._free_model.atexit = False
        self._batch: Any = None
        if llama.llama_model_has_encoder(model) or llama.llama_model_is_diffusion(model):
            raise StartError(f"{path} is not a causal language model, so it cannot be served.")
        self._adapters = {name: self._open_adapter(file) for name, file in adapters.items()}
        self.adapters = frozenset(adapters)
        self.slots = settings.slots
        learned = llama.llama_model_rope_type(model) == llama.LLAMA_ROPE_TYPE_NONE
        self.context = context_length(settings, self.tokenizer.trained_context, learned=learned)
        self.batch_size = max(settings.batch_size, self.slots)

        params = parameters.for_context(settings, model, self.context, self.batch_size)
        context: Any = llama.llama_init_from_model(model, params)
        if not context:
            raise StartError(
                f"Cannot make {self.slots} slots of {self.context} tokens: "
                f"{library.failure_reason()}. Lower --length or --slots, or change --cache-type."
            )
        self._context = context
        self._memory: Any = llama.llama_get_memory(context)
        if not self._memory:
            self.close()
            raise StartError(f"{path} is not a causal language model, so it cannot be served.")
        self.batch_size = min(self.batch_size, llama.llama_n_batch(context))
        self._batch = llama.llama_batch_init(self.batch_size, 0, 1)
        self._lengths = [0] * self.slots
        self._adapter = BASE_MODEL
        self.sliding_window: int = llama.llama_model_n_swa(model)

        layout = (params.flash_attn_type, params.kv_unified, settings.cache_type, self.slots)
        rope = (params.rope_freq_base, params.rope_freq_scale, self.context)
        facts = (llama.__version__, gguf_stamps(path), model_params.n_gpu_layers, layout, rope)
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
        if self._context:
            llama.llama_free(self._context)
            self._context = None
        if self._batch:
            llama.llama_batch_free(self._batch)
            self._batch = None
        self._free_model()  # Its adapters go with it.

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

    def _open_adapter(self, path: Path) -> Any:
        adapter = llama.llama_adapter_lora_init(self._model, os.fsencode(path))
        if not adapter:
            raise StartError(
                f"Cannot load the adapter {path}: {library.failure_reason()}. "
                "Give --lora an adapter that was trained on this model."
            )
        if llama.llama_adapter_get_alora_n_invocation_tokens(adapter):
            raise StartError(f"The adapter {path} is an activated LoRA, which is not supported.")
        return adapter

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
