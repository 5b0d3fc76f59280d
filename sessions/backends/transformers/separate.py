"""One forward pass for each slot, on the model's own cache. Right for any architecture."""

import copy
import inspect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from sessions.backends.base import Chunk
from sessions.backends.torch_support import is_out_of_memory, pack, unpack
from sessions.backends.transformers.probe import Probe

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _Slot:
    tokens: list[int] = field(default_factory=list)
    cache: Any = None


class SeparateSlots:
    def __init__(self, model: Any, slots: int, probe: Probe) -> None:
        self._model = model
        self._slots = [_Slot() for _ in range(slots)]
        parameters = inspect.signature(model.forward).parameters
        self._trims_logits = "logits_to_keep" in parameters
        self._argument = next((name for name in _CACHE_ARGUMENTS if name in parameters), None)
        # Some recurrent models silently lose their state when several tokens follow it.
        at_once, one_by_one = (self._try(probe, token_by_token) for token_by_token in (False, True))
        self._token_by_token = at_once > min(5 * one_by_one + 1e-4, probe.tolerance)
        if self._token_by_token and one_by_one > probe.tolerance:
            self._argument, self._slots[0] = None, _Slot()  # No cache: each step reads everything.
        self._blank = self._slots[0].cache
        """A cache of the right structure, to pour saved state into."""
        self._slots[0] = _Slot()

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """The wanted logits of all chunks, in order."""
        return torch.cat([self._extend(self._slots[chunk.slot], chunk) for chunk in chunks])

    def rewind(self, slot: int, keep: int) -> int:
        held = self._slots[slot]
        if keep and keep >= len(held.tokens):
            return len(held.tokens)
        if keep and (held.cache is None or _can_crop(held.cache, len(held.tokens))):
            if held.cache is not None:
                held.cache.crop(keep - len(held.tokens))
            del held.tokens[keep:]
            return keep
        self._slots[slot] = _Slot()
        return 0

    def save(self, slot: int) -> memoryview:
        held = self._slots[slot]
        tensors = {path: torch.as_tensor(box[key]) for path, box, key in _leaves(held.cache)}
        return pack(tensors | {"tokens": torch.tensor(held.tokens)})

    def load(self, slot: int, state: memoryview) -> None:
        self._slots[slot] = _Slot()
        saved, cache = unpack(state), copy.deepcopy(self._blank)
        leaves = list(_leaves(cache))
        if saved.keys() != {"tokens", *(path for path, _, _ in leaves)}:
            raise ValueError("the state is of another cache")
        for path, box, key in leaves:
            old = box[key]
            box[key] = saved[path].to(old.device) if isinstance(old, Tensor) else saved[path].item()
        self._slots[slot] = _Slot(saved["tokens"].tolist(), cache)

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
        options = {self._argument: slot.cache, "use_cache": True} if self._argument else {}
        if self._trims_logits:
            options["logits_to_keep"] = outputs
        output = self._model(input_ids=ids, **options)
        if self._argument:
            slot.cache = next((output[name] for name in _CACHE_ARGUMENTS if name in output), None)
        logits: Tensor = output.logits[0, -outputs:]
        return logits

    def _try(self, probe: Probe, token_by_token: bool) -> float:
        self._slots[0], self._token_by_token = _Slot(), token_by_token
        try:
            return probe.error(self.forward)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return math.inf


def _can_crop(cache: Any, length: int) -> bool:
    """Whether the cache still holds every token's keys, and nothing else."""
    return all(
        type(layer) is DynamicLayer
        or (type(layer) is DynamicSlidingWindowLayer and length < layer.sliding_window)
        for layer in getattr(cache, "layers", [None])
    )


def _leaves(node: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each tensor and counter in a cache of any class: its path, its container and its key."""
    box = node if isinstance(node, list | dict) else getattr(node, "__dict__", {})
    for key, value in list(enumerate(box) if isinstance(box, list) else box.items()):
        if isinstance(value, Tensor | int):
            yield f"{path}/{key}", box, key
        elif not isinstance(value, type | PreTrainedConfig):
            yield from _leaves(value, f"{path}/{key}")
