"""Has llama.cpp work out a model's memory from its metadata, without allocating any."""

import ctypes
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from ctypes import c_char_p, c_int64, c_size_t, c_void_p
from dataclasses import replace
from pathlib import Path

import llama_cpp as llama

from sessions.backends import hardware
from sessions.backends.capacity import Capacity, capacities, context_length
from sessions.backends.fit import CARD_MARGIN, Buffers, Layer, Plan, Planner, Sizes
from sessions.backends.footprint import Footprint
from sessions.backends.llama_cpp import devices, library, parameters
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


class DryRun:
    """A GGUF model without its weights. Only the header is read, but the file must be whole."""

    def __init__(self, path: Path, settings: ModelSettings) -> None:
        shares = settings.tensor_split
        if shares and (min(shares) < 0 or not any(shares)):
            raise StartError("--tensor-split takes a share for each GPU, such as 3,1.")
        self._path, self._settings = path, settings
        self.cards = devices.usable_cards(settings)
        on_one_card = dict.fromkeys(list(self.cards.values())[:1], parameters.ALL_LAYERS)
        params = parameters.for_model(replace(settings, mmap=False, mlock=False), on_one_card)
        params.no_alloc = True
        with library.captured_log():
            self.tokenizer = LlamaTokenizer(path, params)
        self._model = model = self.tokenizer.model
        if llama.llama_model_has_encoder(model) or llama.llama_model_is_diffusion(model):
            raise self._not_causal()
        trained = self.tokenizer.trained_context
        learned = llama.llama_model_rope_type(model) == llama.LLAMA_ROPE_TYPE_NONE
        share = context_length(settings, trained, learned=learned)
        can_share = parameters.can_share(settings, model, share)
        self._capacities = list(capacities(settings, share, trained, can_share=can_share))
        self._buffers: dict[Capacity, Buffers] = {}
        self._embeddings, self._layers, self._largest_tensor = self._weights()

    def plan(self, margin: int = CARD_MARGIN) -> Plan:
        sizes = Sizes(self._embeddings, self._layers, self._buffers_at, self._largest_tensor)
        planner = Planner(sizes, self._settings, list(self.cards), hardware.free_memory(), margin)
        return planner.plan(self._capacities)

    def fits(self) -> bool:
        """Whether more free memory would neither speed it up nor lengthen its conversations."""
        plan = self.plan()
        is_forced = self._settings.gpu_layers >= 0 or self._settings.cpu_experts >= 0
        spills = bool(self.cards and plan.cpu_weights) and not is_forced
        return not (spills or plan.excess or plan.capacity.window < self._capacities[0].window)

    def footprint(self) -> Footprint:
        plan, model = self.plan(), self._model
        buffers = self._buffers_at(plan.capacity)
        is_recurrent = llama.llama_model_is_recurrent(model)
        return Footprint(
            capacity=plan.capacity,
            has_attention=not is_recurrent,
            has_recurrent_state=is_recurrent or llama.llama_model_is_hybrid(model),
            sliding_window=llama.llama_model_n_swa(model),
            weights=llama.llama_model_size(model),
            kv_cache=sum(buffers.caches),
            compute=buffers.compute + buffers.staging,
            placement=list(plan.describe()) if self.cards else (),
            ram=plan.ram,
        )

    def _weights(self) -> tuple[int, list[Layer], int]:
        """The bytes of the embeddings, of each layer, and of the layers' largest tensor."""
        dense, experts, others = Counter[int](), Counter[int](), Counter[str]()
        largest = 0
        for name, size in _tensor_sizes(self._path):
            if layer := _LAYER_TENSOR.match(name):
                (experts if parameters.EXPERT_TENSOR.search(name) else dense)[int(layer[1])] += size
                largest = max(largest, size)
            else:
                others[name] = size
        if "output.weight" not in others:  # The weights are tied.
            others["output.weight"] = others.pop("token_embd.weight", 0)
        embeddings = sum(size for name, size in others.items() if "_embd" in name)
        layers = [
            Layer(dense[n], experts[n]) for n in range(llama.llama_model_n_layer(self._model))
        ]
        # An MTP head is not loaded, but llama.cpp counts its layers.
        layers += [Layer(0)] * llama.llama_model_n_layer_nextn(self._model)
        return embeddings, [*layers, Layer(others.total() - embeddings)], largest

    def _buffers_at(self, capacity: Capacity) -> Buffers:
        if capacity not in self._buffers:
            lines = self._log_of_a_context(capacity)
            compute = {name: _bytes(size) for name, size in _COMPUTE_SIZE.findall("\n".join(lines))}
            on_card = next(iter(compute.values()), 0)  # The CPU comes last.
            caches = _caches(lines, len(self._layers))
            self._buffers[capacity] = Buffers(caches, on_card, sum(compute.values()) - on_card)
        return self._buffers[capacity]

    def _log_of_a_context(self, capacity: Capacity) -> list[str]:
        params = parameters.for_context(self._settings, self._model, capacity)
        with library.captured_log() as lines:
            context = llama.llama_init_from_model(self._model, params)
            if not context:
                raise StartError(
                    f"Cannot make a KV cache of {capacity.total:,} tokens: "
                    f"{library.failure_reason()}. Lower --length, or change --cache-type."
                )
            has_cache = bool(llama.llama_get_memory(context))
            llama.llama_free(context)
        if not has_cache:
            raise self._not_causal()
        return lines

    def _not_causal(self) -> StartError:
        return StartError(
            f"{self._settings.model} is not a causal language model, so it cannot be served."
        )


def _tensor_sizes(path: Path) -> Iterator[tuple[str, int]]:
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
