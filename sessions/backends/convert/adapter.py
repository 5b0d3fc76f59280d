"""Converts a PEFT LoRA folder to a GGUF adapter."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType as GgmlType

from sessions.backends.convert.architecture import Dimensions, Weight, layer_weights
from sessions.backends.convert.families import BY_GGUF_ARCHITECTURE, Family
from sessions.backends.convert.weights import Block, StoredTensor, tensors_in
from sessions.backends.convert.writer import Tensor, write_gguf
from sessions.backends.llama_cpp import library
from sessions.backends.llama_cpp.tokenizer import LlamaTokenizer
from sessions.errors import StartError
from sessions.model_files.checkpoint import lora
from sessions.model_files.checkpoint.files import (
    InvalidFile,
    Json,
    UnsupportedFeature,
    explain_errors,
)

# An alpha of 0 turns off llama.cpp's scaling. Each module's scale is multiplied into its B matrix.
_METADATA = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 0.0}
_ALTERNATIVE = (
    "Merge it into its model, or give --lora a GGUF adapter "
    "if llama.cpp's convert_lora_to_gguf.py can make one."
)


def write_adapter(folder: Path, base_gguf: Path, target: Path) -> None:
    with explain_errors(folder, "convert {} to GGUF", _ALTERNATIVE):
        config = lora.plain_config(folder)
        pairs = _lora_matrices(folder)
        family, base = _base_model(base_gguf)
        weights = {m: layer_weights(family, base, _layer(m))[f"{m}.weight"] for m in pairs}
        if mismatch := _mismatch(pairs, weights, base, config):
            raise StartError(
                f"The adapter {folder} is for another model: {mismatch}. "
                f"Use it with {config.get('base_model_name_or_path') or 'its own base model'}."
            )
        tensors = []
        for module, (a, b) in pairs.items():
            name, _, reordered = weights[module]
            scale = _scale(config, module, rank=a.shape[0])
            scaled = _scaled(b, scale, base.head_size if reordered else 0)
            tensors.append(Tensor(f"{name}.lora_a", a.shape, GgmlType.F32, a.blocks()))
            tensors.append(Tensor(f"{name}.lora_b", b.shape, GgmlType.F32, scaled))
        title = f"Converting the adapter {folder.name}"
        write_gguf(target, family.gguf_architecture, _METADATA, tensors, title)


def _lora_matrices(folder: Path) -> dict[str, tuple[StoredTensor, StoredTensor]]:
    """The A and B matrices of each adapted module."""
    file = lora.weights_file(folder)
    halves: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in tensors_in(file).items():
        module, half = lora.module_and_half(name)
        halves.setdefault(module, {})[half] = tensor
    if not halves:
        raise InvalidFile(f"{file.name} holds no tensors")
    for module, pair in halves.items():
        shapes = [pair[half].shape for half in "AB" if half in pair]
        if list(map(len, shapes)) != [2, 2] or not 0 < shapes[0][0] == shapes[1][1]:
            raise InvalidFile(f"{module} has no matching A and B matrices")
    return {module: (pair["A"], pair["B"]) for module, pair in halves.items()}


def _base_model(base_gguf: Path) -> tuple[Family, Dimensions]:
    opened = LlamaTokenizer(base_gguf)  # Reads only the header.
    architecture = library.metadata(opened.model, "general.architecture")
    if architecture not in BY_GGUF_ARCHITECTURE:
        known = ", ".join(BY_GGUF_ARCHITECTURE)
        raise UnsupportedFeature(f"the model's architecture is {architecture}, not one of {known}")

    def number(key: str, default: int = 0) -> int:
        if value := int(library.architecture_number(opened.model, key) or default):
            return value
        raise UnsupportedFeature(f"the model has no single {key}")

    width, heads = number("embedding_length"), number("attention.head_count")
    return BY_GGUF_ARCHITECTURE[architecture], Dimensions(
        layers=number("block_count"),
        width=width,
        feed_forward=number("feed_forward_length"),
        heads=heads,
        kv_heads=number("attention.head_count_kv", heads),
        head_size=number("attention.key_length", width // heads),
    )


def _mismatch(
    pairs: dict[str, tuple[StoredTensor, StoredTensor]],
    weights: dict[str, Weight],
    base: Dimensions,
    config: Json,
) -> str | None:
    """Describe how the adapter does not fit the base model, or return None."""
    layers = max(map(_layer, pairs)) + 1
    targets = config.get("target_modules")
    in_every_layer = (
        isinstance(targets, list)
        and not any(re.search(r"\d", target) for target in targets)
        and config.get("layers_to_transform") in (None, [])
        and not config.get("exclude_modules")
    )
    if layers > base.layers or (in_every_layer and layers < base.layers):
        return f"it has {layers} layers and the model {base.layers}"
    for module, (a, b) in pairs.items():
        shape = (b.shape[0], a.shape[1])
        wanted = weights[module].shape
        if shape != wanted:
            return f"its {module} has the shape {shape} and the model's {wanted}"
    return None


def _layer(module: str) -> int:
    return int(module.split(".")[2])


def _scale(config: Json, module: str, rank: int) -> float:
    stated_rank = _for_module(config.get("rank_pattern"), module, config.get("r", 8))
    if stated_rank != rank:
        raise InvalidFile(f"{module} has rank {rank}; adapter_config.json says {stated_rank}")
    alpha = _for_module(config.get("alpha_pattern"), module, config.get("lora_alpha", 8))
    if not isinstance(alpha, int | float) or not abs(alpha) < 1e38:
        raise InvalidFile(f"{module} has an alpha of {alpha!r}")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _for_module(patterns: Json | None, module: str, default: float) -> Any:
    """Look up a per-module override. As in PEFT, the first pattern to match a suffix applies."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return value
        except re.error as error:
            raise InvalidFile(f"{pattern!r} in adapter_config.json is not a pattern") from error
    return default


def _scaled(matrix: StoredTensor, scale: float, head_size: int) -> Iterator[Block]:
    return (block * scale for block in matrix.blocks(head_size))
