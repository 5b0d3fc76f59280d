"""The ExLlamaV2 back end.

All slots share one KV cache, in which each has a contiguous range of pages. Chunks of equal
length share a forward pass, whose attention runs on flash-attn or on torch's SDPA.
"""

import logging
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sessions.backends import torch_support
from sessions.backends.base import (
    BASE_MODEL,
    Chunk,
    KeepsAllKeys,
    Logits,
    choose_cache,
    fingerprints,
    folder_stamps,
)
from sessions.backends.capacity import Capacity, context_length
from sessions.backends.exllama import attention, library, rope
from sessions.backends.exllama.adapters import load_adapter
from sessions.backends.exllama.config import stage, supported_config
from sessions.backends.footprint import Usage
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from sessions.model_files.checkpoint.files import UnsupportedModel, explain_errors, quantisation
from sessions.model_files.checkpoint.tokenizer import CheckpointTokenizer
from sessions.model_files.checkpoint.tokenizer_files import TokenizerFiles
from sessions.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_PAGE = 256  # The smallest page size that flash-attn accepts.
_CACHES = {"f16": "", "q8": "_Q8", "q6": "_Q6", "q4": "_Q4"}


@contextmanager
def _explain_library_errors(folder: Path, settings: ModelSettings) -> Iterator[None]:
    try:
        yield
    except StartError:
        raise
    except Exception as error:  # The library has no exception class of its own.
        if torch_support.is_out_of_memory(error):
            raise torch_support.too_little_memory(settings, "use --cache-type q4") from None
        reason = torch_support.one_line(error).strip(" #")
        raise StartError(f"ExLlamaV2 cannot load {folder}: {reason}.") from error


class ExLlamaBackend(KeepsAllKeys):
    """A `Backend` for EXL2, GPTQ and FP16 checkpoints on NVIDIA GPUs."""

    kind = "exllama"

    def __init__(self, folder: Path, adapters: Mapping[str, Path], settings: ModelSettings) -> None:
        cache_class = "ExLlamaV2Cache" + choose_cache(settings, _CACHES, "ExLlamaV2")
        model_config = supported_config(folder)
        self._library = exllama = library.load(settings)
        self.adapters = frozenset(adapters)
        self.slots = settings.slots
        self._lengths = [0] * self.slots
        video_before = torch_support.video_memory_in_use()
        with explain_errors(folder):
            source = TokenizerFiles(folder, model_config)
        with tempfile.TemporaryDirectory() as scratch:
            with _explain_library_errors(folder, settings):
                stage(folder, model_config, Path(scratch))
                config = exllama.ExLlamaV2Config(scratch)
            self.tokenizer: Tokenizer = CheckpointTokenizer(
                source, config.vocab_size, config.max_seq_len
            )
            with _explain_library_errors(folder, settings):
                self._configure(config, settings)
                rope.configure(exllama.rope, config, model_config["rope_scaling"])
                self._load(config, getattr(exllama, cache_class), settings)
                is_quantised = quantisation(folder, model_config) is not None
                loaded = {
                    name: load_adapter(exllama, self._model, path, is_quantised=is_quantised)
                    for name, path in adapters.items()
                }
        self._loras = {name: [adapter] for name, adapter in loaded.items()} | {BASE_MODEL: None}
        with _explain_library_errors(folder, settings):
            self._check_logits(folder)
        self.capacity = Capacity.separate(self._context, self.slots)
        self.usage = Usage(video=torch_support.video_memory_in_use() - video_before, uses_cpu=False)
        positions = (settings.scale, settings.ntk_scale, settings.rope_base, self._context)
        kernel = "flash-attn" if self.uses_flash_attn else "SDPA"
        log.info("Attention runs on %s.", kernel)
        runtime = (version("exllamav2"), kernel, config.arch.lm.headnorm)
        facts = (runtime, folder_stamps(folder), cache_class, positions)
        self._fingerprints = fingerprints(facts, adapters)

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk], adapter: str = BASE_MODEL) -> list[Logits]:
        def pass_key(chunk: Chunk) -> int:
            return len(chunk.tokens)

        results = {}
        for _, group in groupby(sorted(chunks, key=pass_key), key=pass_key):
            rows = list(group)
            logits = self._run(rows, self._loras[adapter])
            for chunk, row in zip(rows, logits, strict=True):
                results[chunk.slot] = row[len(row) - chunk.outputs :]
                self._lengths[chunk.slot] += len(chunk.tokens)
        return [results[chunk.slot] for chunk in chunks]

    def save(self, slot: int, suffix: bytes = b"") -> memoryview:
        length = self._lengths[slot]
        with torch.inference_mode():
            tensors = self._slot_tensors(slot, length) | {"length": torch.tensor(length)}
            return torch_support.with_suffix(torch_support.pack(tensors), suffix)

    def load(self, slot: int, state: memoryview) -> None:
        self._lengths[slot] = 0
        saved = torch_support.unpack(state)
        length = int(saved.pop("length", 0))
        with torch.inference_mode():
            torch_support.restore(self._slot_tensors(slot, length), saved)
        self._lengths[slot] = length

    def fingerprint(self, adapter: str = BASE_MODEL) -> str:
        return self._fingerprints[adapter]

    def close(self) -> None:
        self._model.unload()
        del self._cache, self._loras

    def _configure(self, config: Any, settings: ModelSettings) -> None:
        config.arch_compat_overrides(quiet=True)
        config.no_sdpa = True  # The library calls SDPA without a causal mask.
        if config.architecture.startswith("Qwen3"):
            config.arch.lm.headnorm = "rmsnorm"  # The library would use LayerNorm on q and k.
        if settings.cache_type != "f16" and config.head_dim % 32:
            # The kernels would write more scales than the library allocates.
            raise UnsupportedModel(
                "ExLlamaV2's quantised KV cache needs a head size that is a multiple of 32, and "
                f"this model's is {config.head_dim}. Use --cache-type f16."
            )
        self.uses_flash_attn = attention.configure(self._library.attn, config)
        learned = bool(config.arch.lm.keys["learned_pos_emb"])
        self._context = context_length(settings, config.max_seq_len, learned=learned)
        if 0 < config.sliding_window < self._context:
            config.sliding_window -= 1  # flash-attn does not count the token itself.
            # Otherwise the library ignores the window of Mistral and others.
            config.arch.lm.swa = True
        config.max_seq_len = max(self._context, self.slots)
        self.batch_size = min(max(settings.batch_size, self.slots), config.max_seq_len)
        config.max_input_len = self.batch_size
        config.rotary_embedding_base = settings.rope_base or config.rotary_embedding_base
        config.scale_pos_emb *= settings.scale
        config.scale_alpha_value = settings.ntk_scale

    def _load(self, config: Any, cache_class: Any, settings: ModelSettings) -> None:
        self._pages = math.ceil(self._context / _PAGE)
        cells = self.slots * self._pages * _PAGE
        self._model = model = self._library.ExLlamaV2(config)
        if settings.tensor_split:
            model.load(gpu_split=list(settings.tensor_split))
            self._cache = cache_class(model, max_seq_len=cells)
        else:
            self._cache = cache_class(model, max_seq_len=cells, lazy=True)
            reserved = None if self.uses_flash_attn else attention.RESERVED_BYTES
            model.load_autosplit(self._cache, reserve_vram=reserved)

    def _check_logits(self, folder: Path) -> None:
        """Warm up, and refuse a model whose activations do not fit FP16."""
        tokens = list(range(min(4, self._context, self.batch_size)))
        [logits] = self.forward([Chunk(0, tokens, len(tokens))])
        self.rewind(0, 0)
        if not np.isfinite(logits).all():
            self.close()
            raise UnsupportedModel(
                f"Cannot run {folder} on ExLlamaV2: its logits are not finite in FP16. "
                "Try --backend transformers, or a GGUF file of the model."
            )

    def _cells(self, slot: int, length: int) -> range:
        first = slot * self._pages * _PAGE
        return range(first, first + length)

    def _slot_tensors(self, slot: int, length: int) -> dict[str, Tensor]:
        block = max(self._cache.q_block, 1)
        # A damaged length must not reach into the next slot.
        cells = self._cells(slot, min(math.ceil(length / block) * block, self._pages * _PAGE))
        tensors = self._cache.all_tensors()
        return {str(n): tensor[0, cells.start : cells.stop] for n, tensor in enumerate(tensors)}

    def _run(self, rows: list[Chunk], loras: list[Any] | None) -> Logits:
        """Run chunks of equal length in one forward pass, and return their last logits."""
        ids = torch.tensor([list(chunk.tokens) for chunk in rows])
        lengths = [self._lengths[chunk.slot] for chunk in rows]
        end = max(lengths) + ids.shape[1]
        outputs = max(chunk.outputs for chunk in rows)
        if end > self._context or ids.numel() > self.batch_size:  # The kernels check no bounds.
            raise ValueError("the batch exceeds the context or the batch size")
        first_pages = [[chunk.slot * self._pages] for chunk in rows]
        table = (torch.tensor(first_pages) + torch.arange(math.ceil(end / _PAGE))).int()
        cached_lengths = torch.tensor(lengths, dtype=torch.int32)
        params = self._library.attn_params.PagedParams(
            len(rows), table, cached_lengths, max(lengths), _PAGE, q_len=ids.shape[1]
        )
        spans = [self._cells(row.slot, self._lengths[row.slot] + ids.shape[1]) for row in rows]
        self._cache.current_seq_len = lengths[0]
        with nullcontext() if self.uses_flash_attn else attention.on_sdpa(spans):
            result = self._model.forward_chunk(
                ids,
                self._cache,
                attn_params=params,
                loras=loras,
                preprocess_only=not outputs,
                # With several rows, this makes a strided tensor that a quantised head misreads.
                last_id_only=outputs == 1 and len(rows) == 1,
            )
        if not outputs:
            return np.empty((len(rows), 0, len(self.tokenizer)), np.float32)
        logits: Logits = result["logits"][:, -outputs:, : len(self.tokenizer)].float().cpu().numpy()
        return logits
