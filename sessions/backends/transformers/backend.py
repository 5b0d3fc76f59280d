"""The Transformers back end."""

import logging
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
import transformers

from sessions.backends.base import (
    BASE_MODEL,
    Chunk,
    Logits,
    Vision,
    choose_cache,
    fingerprints,
    folder_stamps,
)
from sessions.backends.capacity import Capacity, context_length
from sessions.backends.footprint import Usage
from sessions.backends.torch_support import (
    configure_torch,
    is_out_of_memory,
    too_little_memory,
    video_memory_in_use,
    with_suffix,
)
from sessions.backends.transformers import loading
from sessions.backends.transformers.packed import PackedSlots
from sessions.backends.transformers.probe import Probe
from sessions.backends.transformers.separate import SeparateSlots
from sessions.config.settings import ModelSettings
from sessions.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class TransformersBackend:
    """A `Backend` for any causal model. It batches slots if the architecture allows."""

    kind = "transformers"
    rollback = 0
    vision: Vision | None = None

    def __init__(self, folder: Path, adapters: Mapping[str, Path], settings: ModelSettings) -> None:
        choose_cache(settings, {"f16": None}, "Transformers")
        configure_torch(settings)
        self.adapters = frozenset(adapters)
        self.slots = settings.slots
        self.batch_size = max(settings.batch_size, self.slots)
        device = loading.choose_device(settings)
        quantize = loading.choose_quantisation(folder, settings, device)
        video_before = video_memory_in_use()
        try:
            model = loading.load_model(folder, settings, device, quantize)
            self.tokenizer: Tokenizer = loading.load_tokenizer(folder, model, settings)
            learned = not loading.rope_tables(model.config.get_text_config())
            context = context_length(settings, self.tokenizer.trained_context, learned=learned)
            self.capacity = Capacity.separate(context, self.slots)
            self._adapters = loading.Adapters(model, adapters)
            self._runner = self._choose_runner(model)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise too_little_memory(settings, "use --quantize nf4") from None
        self.usage = Usage(ram=model.get_memory_footprint())
        if device == "cuda":
            self.usage = Usage(video=video_memory_in_use() - video_before, uses_cpu=False)
        self.sliding_window: int = self._runner.sliding_window
        runtime = (transformers.__version__, str(torch.__version__), type(self._runner).__name__)
        rope = (settings.scale, settings.ntk_scale, settings.rope_base)
        facts = (runtime, folder_stamps(folder), device, str(model.dtype), quantize, rope)
        self._fingerprints = fingerprints(facts, adapters)

    @property
    def batches(self) -> bool:
        return isinstance(self._runner, PackedSlots)

    def forward(self, chunks: Sequence[Chunk], adapter: str = BASE_MODEL) -> list[Logits]:
        self._adapters.choose(adapter)
        with torch.inference_mode():
            logits = self._runner.forward(chunks)[:, : len(self.tokenizer)].float().cpu().numpy()
        return np.split(logits, list(accumulate(chunk.outputs for chunk in chunks[:-1])))

    def rewind(self, slot: int, keep: int) -> int:
        return self._runner.rewind(slot, keep)

    def rewind_limit(self, slot: int) -> int:
        return self._runner.rewind_limit(slot)

    def checkpoint(self, slot: int) -> memoryview:
        with torch.inference_mode():
            return self._runner.checkpoint(slot)

    def restore(self, slot: int, length: int, checkpoint: memoryview) -> None:
        with torch.inference_mode():
            self._runner.restore(slot, length, checkpoint)

    def save(self, slot: int, suffix: bytes = b"") -> memoryview:
        with torch.inference_mode():
            return with_suffix(self._runner.save(slot), suffix)

    def load(self, slot: int, state: memoryview) -> None:
        with torch.inference_mode():
            self._runner.load(slot, state)

    def fingerprint(self, adapter: str = BASE_MODEL) -> str:
        return self._fingerprints[adapter]

    def close(self) -> None:
        del self._runner, self._adapters

    def _choose_runner(self, model: torch.nn.Module) -> PackedSlots | SeparateSlots:
        with torch.inference_mode():
            probe = Probe(model, self.tokenizer)
            packed = PackedSlots.try_create(model, self.slots, self.capacity.context, probe)
            if isinstance(packed, PackedSlots):
                return packed
            log.info("This model's slots run one after another, as %s.", packed)
            return SeparateSlots(model, self.slots, probe)
