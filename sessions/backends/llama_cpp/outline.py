"""A GGUF model without its weights, whose memory llama.cpp works out without allocating any."""

import ctypes
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_char_p, c_int64, c_size_t, c_void_p
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp as llama

from sessions.backends.fit import Buffers, Layer
from sessions.backends.llama_cpp import library, parameters
from sessions.backends.llama_cpp.tokenizer import LlamaTokenizer
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from sessions.model_files import gguf_names

# The C interface has no call for these sizes, so they are read from the log.
_CACHED_LAYER = re.compile(r"layer +(\d+): dev = ")
_CACHE_SIZE = re.compile(r"[:,] size = +([\d.]+) MiB")
_COMPUTE_SIZE = re.compile(r"(\S+) compute buffer size = +([\d.]+) MiB")
_LAYER_TENSOR = re.compile(r"blk\.(\d+)\.")


class _GgufOptions(ctypes.Structure):
    """`gguf_init_params`."""

    _fields_ = (("no_alloc", ctypes.c_bool), ("context", c_void_p))


class Weights(NamedTuple):
    """In bytes."""

    embeddings: int
    layers: list[Layer]
    """The output counts as the last layer."""
    largest_tensor: int

    @property
    def total(self) -> int:
        return self.embeddings + sum(map(sum, self.layers))


class Outline:
    """Only the header is read, but the file must be whole."""

    def __init__(self, path: Path, settings: ModelSettings, cards: Sequence[int]) -> None:
        """`cards` are the handles of the cards that may be used."""
        self.path = path
        on_one_card = dict.fromkeys(cards[:1], parameters.ALL_LAYERS)
        unmapped = replace(settings, mmap=False, mlock=False)
        params = parameters.for_model(unmapped, on_one_card, with_head=True)
        params.no_alloc = True
        with library.captured_log() as lines:
            self.tokenizer = LlamaTokenizer(path, params)
        self.model = self.tokenizer.model
        self._tensors = dict(tensor_sizes(path))
        # llama.cpp skips the head of an architecture for which it cannot run one.
        is_skipped = any("unused tensor" in line and "eh_proj" in line for line in lines)
        self.has_head = any("nextn." in name for name in self._tensors) and not is_skipped
        self._trunk_layers: int = llama.llama_model_n_layer(self.model)
        self._all_layers: int = self._trunk_layers + llama.llama_model_n_layer_nextn(self.model)

    @property
    def is_only_a_head(self) -> bool:
        has_trunk = self._trunk_layers and any(name.startswith("blk.0.") for name in self._tensors)
        return self.has_head and not has_trunk

    def weights(self, *, with_head: bool) -> Weights:
        dense, experts, others = Counter[int](), Counter[int](), Counter[str]()
        largest = 0
        for name, size in self._tensors.items():
            if not (layer := _LAYER_TENSOR.match(name)):
                others[name] = size
            elif with_head or int(layer[1]) < self._trunk_layers:
                (experts if parameters.EXPERT_TENSOR.search(name) else dense)[int(layer[1])] += size
                largest = max(largest, size)
        if "output.weight" not in others:  # The weights are tied.
            others["output.weight"] = others.pop("token_embd.weight", 0)
        embeddings = sum(size for name, size in others.items() if "_embd" in name)
        # llama.cpp counts the layers of a head even if it is not loaded.
        layers = [Layer(dense[n], experts[n]) for n in range(self._all_layers)]
        return Weights(embeddings, [*layers, Layer(others.total() - embeddings)], largest)

    @contextmanager
    def context(self, params: llama.llama_context_params) -> Iterator[tuple[Any, Buffers]]:
        """Yields a context that computes nothing, and the memory that a real one would take."""
        with library.captured_log() as lines:
            handle = llama.llama_init_from_model(self.model, params)
        if not handle:
            raise StartError(
                f"Cannot make a KV cache of {params.n_ctx:,} tokens: "
                f"{library.failure_reason()}. Lower --length, or change --cache-type."
            )
        compute = {name: _bytes(size) for name, size in _COMPUTE_SIZE.findall("\n".join(lines))}
        on_card = next(iter(compute.values()), 0)  # The CPU comes last.
        caches = _caches(lines, self._all_layers + 1)
        try:
            yield handle, Buffers(caches, on_card, sum(compute.values()) - on_card)
        finally:
            with library.captured_log():
                llama.llama_free(handle)


def tensor_sizes(path: Path) -> Iterator[tuple[str, int]]:
    for part in gguf_names.split_parts(path.name):
        name = os.fsencode(path.with_name(part))
        file = c_void_p(library.ggml("gguf_init_from_file", c_void_p, name, _GgufOptions(True)))
        if not file:
            raise StartError(f"Cannot read {part}: {library.failure_reason()}.")
        try:
            for index in map(c_int64, range(library.ggml("gguf_get_n_tensors", c_int64, file))):
                tensor = library.ggml("gguf_get_tensor_name", c_char_p, file, index)
                size = library.ggml("gguf_get_tensor_size", c_size_t, file, index)
                yield tensor.decode(errors="replace"), size
        finally:
            library.ggml("gguf_free", None, file)


def _caches(lines: Sequence[str], layer_count: int) -> list[int]:
    """Each kind of cache logs its layers, and then their size."""
    caches = [0] * layer_count
    layers = []
    for line in lines:
        if layer := _CACHED_LAYER.search(line):
            layers.append(int(layer[1]))
        elif size := _CACHE_SIZE.search(line):
            layers = layers or list(range(layer_count - 1))
            for index in layers:
                caches[index] += _bytes(size[1]) // len(layers)
            layers = []
    return caches


def _bytes(mebibytes: str) -> int:
    return round(float(mebibytes) * 2**20)
