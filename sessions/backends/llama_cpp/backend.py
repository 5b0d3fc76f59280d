"""The llama.cpp back end."""

import ctypes
import logging
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import llama_cpp as llama
import numpy as np

from sessions.backends.base import (
    BASE_MODEL,
    Backend,
    Chunk,
    Logits,
    Vision,
    fingerprints,
    gguf_stamps,
)
from sessions.backends.capacity import Capacity
from sessions.backends.drafted import DraftedBackend, draft_settings
from sessions.backends.llama_cpp import library, mtp, parameters
from sessions.backends.llama_cpp.allocation import allocate, planning
from sessions.backends.llama_cpp.context import Context
from sessions.backends.llama_cpp.dry_run import DryRun
from sessions.backends.llama_cpp.kernels import loading
from sessions.backends.llama_cpp.positions import Positions
from sessions.config.settings import ModelSettings
from sessions.hashing import digest
from sessions.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def load(
    path: Path, adapters: Mapping[str, Path], settings: ModelSettings, draft: Path | None
) -> Backend:
    """The model with its MTP head or its `draft` model, for which the model's plan leaves room."""
    with ExitStack() as undo:
        target = LlamaBackend(path, adapters, settings, draft)
        undo.callback(target.close)
        backend: Backend = target
        if target.head:
            backend = DraftedBackend(target, target.head, len(target.tokenizer), mtp.MAX_LAG)
        elif draft:
            own = draft_settings(settings, target.capacity.window)
            model = LlamaBackend(draft, {}, own, capacity=target.capacity)
            undo.callback(model.close)
            backend = DraftedBackend(target, model, len(model.tokenizer))
        undo.pop_all()
        return backend


class LlamaBackend(Context):
    """A `Backend` for GGUF files."""

    kind = "gguf"

    def __init__(
        self,
        path: Path,
        adapters: Mapping[str, Path],
        settings: ModelSettings,
        draft: Path | None = None,
        capacity: Capacity | None = None,
    ) -> None:
        """All paths are GGUF files. `capacity` is for a draft model, which has its target's."""
        library.initialise()
        if settings.numa != "off":
            llama.llama_numa_init(parameters.NUMA[settings.numa])
        kernels = loading.choose(settings)
        if not capacity:
            log.info("CPU kernels: %s.", kernels.description)
        # The kernels decide which weights llama.cpp repacks.
        with planning, kernels.in_use():
            dry_run = DryRun(path, settings, draft, capacity)
            plan, model, self._adapters, context, head, projector, resources = allocate(
                dry_run, path, adapters, settings, kernels
            )
        self._free = weakref.finalize(self, resources.close)
        self._free.atexit = False
        super().__init__(context, kernels)
        # The tokenizer has its own handle on the file, because it outlives an unload.
        self.tokenizer: Tokenizer = dry_run.tokenizer
        self.vision: Vision | None = projector
        self.adapters = frozenset(adapters)
        self.capacity, self.usage = plan.capacity, plan.usage
        self._adapter = BASE_MODEL

        # A saved KV cache suits any placement, which may differ at each start.
        params = parameters.for_context(settings, model, plan.capacity)
        layout = (params.flash_attn_type, params.kv_unified, settings.cache_type, self.slots)
        rope = (params.rope_freq_base, params.rope_freq_scale, plan.capacity.window)
        facts: tuple[object, ...] = (llama.__version__, gguf_stamps(path), layout, rope)
        if projector and dry_run.projector:
            facts += (gguf_stamps(dry_run.projector), settings.image_max_tokens, self.batch_size)
        self._fingerprints = fingerprints((facts, kernels.name), adapters)
        self.head: mtp.MtpHead | None = None
        if head and dry_run.head:
            kind = (
                mtp.MtpHead if parameters.has_own_cache(dry_run.head.model) else mtp.CachelessHead
            )
            self.head = kind(head, self, digest(gguf_stamps(dry_run.head.path)))

    def forward(self, chunks: Sequence[Chunk], adapter: str = BASE_MODEL) -> list[Logits]:
        self._choose_adapter(adapter)
        if encoding := chunks[0].encoding:
            for count in self.decode_tile(chunks[0].slot, encoding):
                self._record([Chunk(chunks[0].slot, [0] * count)])
            return [np.empty((0, len(self.tokenizer)), np.float32)]
        logits = self.decode(chunks)
        self._record(chunks)
        return logits

    def save(self, slot: int, suffix: bytes = b"") -> memoryview:
        footer = self.positions[slot].footer(self.lengths[slot]) if self.vision else b""
        return super().save(slot, footer + suffix)

    def load(self, slot: int, state: memoryview) -> None:
        if not self.vision:
            super().load(slot, state)
            return
        positions = Positions()
        state, length = positions.read_footer(state)
        super().load(slot, state)
        self.positions[slot], self.lengths[slot] = positions, length

    def fingerprint(self, adapter: str = BASE_MODEL) -> str:
        return self._fingerprints[adapter]

    def close(self) -> None:
        self.handle = self.head = None
        self._free()

    def _record(self, chunks: Sequence[Chunk]) -> None:
        if self.head:
            self.head.record_target(chunks)

    def _choose_adapter(self, name: str) -> None:
        if name == self._adapter:
            return
        chosen = [] if name == BASE_MODEL else [self._adapters[name]]
        handles = (llama.llama_adapter_lora_p_ctypes * len(chosen))(*chosen)
        if llama.llama_set_adapters_lora(self.handle, handles, len(chosen), ctypes.c_float(1)):
            raise RuntimeError(f"llama.cpp could not set the adapter: {library.failure_reason()}")
        self._adapter = name
