"""Runs each slot in its own forward pass, which works for any architecture."""

import copy
import inspect
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
)

from sessions.backends.base import Chunk
from sessions.backends.torch_support import is_out_of_memory, pack, unpack
from sessions.backends.transformers.probe import Probe

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")

_Leaf = tuple[str, Any, Any]
"""The path of a tensor or counter in a cache, its container, and its key in that container."""


@dataclass
class _Slot:
    tokens: list[int] = field(default_factory=list)
    cache: Any = None


class SeparateSlots:
    """Gives each slot its own instance of the model's cache class."""

    def __init__(self, model: Any, slots: int, probe: Probe) -> None:
        self._model = model
        self._slots = [_Slot() for _ in range(slots)]
        parameters = inspect.signature(model.forward).parameters
        self._trims_logits = "logits_to_keep" in parameters
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in parameters), None)
        # Some recurrent models silently lose their state when several tokens follow it.
        at_once = self._probe_error(probe, token_by_token=False)
        one_by_one = self._probe_error(probe, token_by_token=True)
        self._token_by_token = at_once > min(5 * one_by_one + 1e-4, probe.tolerance)
        if self._token_by_token and one_by_one > probe.tolerance:
            # The cache is unusable, so every forward pass recomputes the whole sequence.
            self._cache_argument = None
            self._slots[0] = _Slot()
        self._cache_template = self._slots[0].cache
        """A cache object that `load` copies and fills with saved tensors."""
        layers = getattr(self._cache_template, "layers", [])
        windows = [each.sliding_window for each in layers if getattr(each, "is_sliding", False)]
        self.sliding_window: int = min(windows) - 1 if windows else 0
        """Transformers keeps the keys of one token fewer than the window."""
        self._slots[0] = _Slot()

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Return the requested logits of all chunks, concatenated in order."""
        return torch.cat([self._extend(self._slots[chunk.slot], chunk) for chunk in chunks])

    def rewind(self, slot: int, keep: int) -> int:
        entry = self._slots[slot]
        if keep and keep >= len(entry.tokens):
            return len(entry.tokens)
        if keep and not self.rewind_limit(slot):
            if entry.cache is not None:
                entry.cache.crop(keep - len(entry.tokens))
            del entry.tokens[keep:]
            return keep
        self._slots[slot] = _Slot()
        return 0

    def rewind_limit(self, slot: int) -> int:
        entry = self._slots[slot]
        length = len(entry.tokens)
        return 0 if entry.cache is None or _can_crop(entry.cache, length) else length

    def checkpoint(self, slot: int) -> memoryview:
        return pack(_tensors(_checkpoint_leaves(self._slots[slot].cache)))

    def restore(self, slot: int, length: int, checkpoint: memoryview) -> None:
        entry = self._slots[slot]
        _assign(_checkpoint_leaves(entry.cache), unpack(checkpoint))
        for layer in _full_attention_layers(entry.cache):
            layer.keys = layer.keys[..., :length, :]
            layer.values = layer.values[..., :length, :]
        del entry.tokens[length:]

    def save(self, slot: int) -> memoryview:
        entry = self._slots[slot]
        return pack(_tensors(_leaves(entry.cache)) | {"tokens": torch.tensor(entry.tokens)})

    def load(self, slot: int, state: memoryview) -> None:
        self._slots[slot] = _Slot()
        saved = unpack(state)
        if "tokens" not in saved:
            raise ValueError("the saved KV cache has another layout")
        tokens = saved.pop("tokens").tolist()
        cache = copy.deepcopy(self._cache_template)
        _assign(list(_leaves(cache)), saved)
        self._slots[slot] = _Slot(tokens, cache)

    def _extend(self, slot: _Slot, chunk: Chunk) -> Tensor:
        one_by_one = self._token_by_token and slot.cache is not None
        parts = [[token] for token in chunk.tokens] if one_by_one else [chunk.tokens]
        logits = torch.cat([self._run(slot, part, max(chunk.outputs, 1)) for part in parts])
        return logits[len(logits) - chunk.outputs :]

    def _run(self, slot: _Slot, tokens: Sequence[int], outputs: int) -> Tensor:
        slot.tokens += tokens
        ids = torch.tensor(
            [slot.tokens if slot.cache is None else tokens], device=self._model.device
        )
        options = (
            {self._cache_argument: slot.cache, "use_cache": True} if self._cache_argument else {}
        )
        if self._trims_logits:
            options["logits_to_keep"] = outputs
        output = self._model(input_ids=ids, **options)
        if self._cache_argument:
            slot.cache = next((output[name] for name in _CACHE_ARGUMENTS if name in output), None)
        logits: Tensor = output.logits[0, -outputs:]
        return logits

    def _probe_error(self, probe: Probe, token_by_token: bool) -> float:
        self._slots[0] = _Slot()
        self._token_by_token = token_by_token
        try:
            return probe.error(self.forward)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return math.inf


def _can_crop(cache: Any, length: int) -> bool:
    """Whether the cache can be truncated: it has every token's keys and no recurrent state."""
    return all(
        type(layer) is DynamicLayer
        or (type(layer) is DynamicSlidingWindowLayer and length < layer.sliding_window)
        for layer in getattr(cache, "layers", [None])
    )


def _full_attention_layers(cache: Any) -> list[Any]:
    """The layers whose `keys` and `values` have one row for every token."""
    kinds = (DynamicLayer, LinearAttentionAndFullAttentionLayer)
    layers = getattr(cache, "layers", [])
    return [layer for layer in layers if type(layer) in kinds and layer.keys is not None]


def _checkpoint_leaves(cache: Any) -> list[_Leaf]:
    """All but the full-attention keys and values, which can be truncated instead."""
    truncatable = {id(vars(layer)) for layer in _full_attention_layers(cache)}
    return [
        (path, container, key)
        for path, container, key in _leaves(cache)
        if not (id(container) in truncatable and key in ("keys", "values"))
    ]


def _tensors(leaves: Iterable[_Leaf]) -> dict[str, Tensor]:
    return {path: torch.as_tensor(container[key]) for path, container, key in leaves}


def _assign(leaves: list[_Leaf], saved: dict[str, Tensor]) -> None:
    if saved.keys() != {path for path, _, _ in leaves}:
        raise ValueError("the saved KV cache has another layout")
    for path, container, key in leaves:
        old = container[key]
        container[key] = (
            saved[path].to(old.device) if isinstance(old, Tensor) else saved[path].item()
        )


def _leaves(node: Any, path: str = "") -> Iterator[_Leaf]:
    """Yield each tensor and counter in a cache of any class."""
    container = node if isinstance(node, list | dict) else getattr(node, "__dict__", {})
    for key, value in list(
        enumerate(container) if isinstance(container, list) else container.items()
    ):
        if isinstance(value, Tensor | int):
            yield f"{path}/{key}", container, key
        elif not isinstance(value, type | PreTrainedConfig):
            yield from _leaves(value, f"{path}/{key}")
