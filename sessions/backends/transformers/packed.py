"""Runs all slots in one forward pass by sequence packing.

The batch's chunks are concatenated into one row, with explicit position ids. Only attention mixes
tokens, so it is replaced by a function that uses each slot's own KV cache.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from sessions.backends.attention import causal_attention
from sessions.backends.base import Chunk, KeepsAllKeys
from sessions.backends.torch_support import is_out_of_memory, pack, restore, unpack
from sessions.backends.transformers.loading import rope_tables
from sessions.backends.transformers.probe import Probe

_ATTENTION_NAME = "sessions_packed"
_UNHANDLED_INPUTS = ("s_aux", "position_bias", "alibi", "indices")


class PackedSlots(KeepsAllKeys):
    """Holds the KV cache of all slots, and runs their chunks as one packed sequence."""

    def __init__(self, model: Any, slots: int, context: int) -> None:
        self._model = model
        self._context = context
        self._lengths = [0] * slots
        self._cache: dict[Any, tuple[Tensor, Tensor]] = {}
        """Each attention module's keys and values, as (slot, head, position, dimension)."""
        self._windows: dict[Any, int | None] = {}
        self._chunks: Sequence[Chunk] = ()

    @classmethod
    def try_create(cls, model: Any, slots: int, context: int, probe: Probe) -> "PackedSlots | str":
        """Switch the model to packed attention, or return the reason why that fails.

        The switch is kept only if the logits on `probe` stay the same.
        """
        config = model.config.get_text_config()
        is_sliding = getattr(config, "sliding_window", None)
        default_types = ["sliding_attention" if is_sliding else "full_attention"]
        layer_types = (
            getattr(config, "layer_types", None) or default_types * config.num_hidden_layers
        )
        if not model._supports_attention_backend:
            return "its attention cannot be replaced"
        if set(layer_types) - {"full_attention", "sliding_attention"}:
            return "not all of its layers are plain attention"
        if any(rope["rope_type"] in ("dynamic", "longrope") for rope in rope_tables(config)):
            return "its RoPE depends on the longest sequence in a batch"
        original = model.config._attn_implementation
        packed = cls(model, slots, context)
        AttentionInterface.register(_ATTENTION_NAME, _attention)
        try:
            model.set_attn_implementation(_ATTENTION_NAME)
            packed._check(probe, layer_types)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            model.set_attn_implementation(original)
            return str(error)
        return packed

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Return the requested logits of all chunks, concatenated in order."""
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for chunk in chunks:
            start = self._lengths[chunk.slot]
            tokens += chunk.tokens
            positions += range(start, start + len(chunk.tokens))
            wanted += range(len(tokens) - chunk.outputs, len(tokens))
        self._chunks = chunks
        device = self._model.device
        logits: Tensor = self._model(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=torch.tensor([positions], device=device),
            logits_to_keep=wanted or [0],  # A tensor would be moved to the first of several GPUs.
            use_cache=False,
            packed_slots=self,
        ).logits
        for chunk in chunks:
            self._lengths[chunk.slot] += len(chunk.tokens)
        return logits[0, : len(wanted)]

    def save(self, slot: int) -> memoryview:
        return pack(self._views(slot, self._lengths[slot]))

    def load(self, slot: int, state: memoryview) -> None:
        self._lengths[slot] = 0
        saved = unpack(state)
        length = saved["0"].shape[1] if "0" in saved else 0
        restore(self._views(slot, length), saved)
        self._lengths[slot] = length

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> Tensor:
        """One layer's attention, from (head, token, dimension) to (token, head, dimension)."""
        if module not in self._cache:
            self._add_layer(module, key, value, options)
        keys, values = self._cache[module]
        window = self._windows[module]
        outputs = []
        edges = accumulate((len(chunk.tokens) for chunk in self._chunks), initial=0)
        for chunk, (begin, end) in zip(self._chunks, pairwise(edges), strict=True):
            slot = chunk.slot
            start = self._lengths[slot]
            stop = start + end - begin
            keys[slot, :, start:stop] = key[:, begin:end]
            values[slot, :, start:stop] = value[:, begin:end]
            first = max(0, start - window + 1) if window else 0
            output = causal_attention(
                query[:, begin:end],
                keys[slot, :, first:stop],
                values[slot, :, first:stop],
                window=window,
                scale=options.get("scaling") or query.shape[-1] ** -0.5,
                softcap=options.get("softcap"),
                capped_dtype=query.dtype,
            )
            outputs.append(output)
        return (torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]).transpose(0, 1)

    def _add_layer(self, module: Any, key: Tensor, value: Tensor, options: dict[str, Any]) -> None:
        if unhandled := [name for name in _UNHANDLED_INPUTS if options.get(name) is not None]:
            raise ValueError(f"its attention takes {unhandled[0]}")
        slots = len(self._lengths)
        keys, values = (
            t.new_empty(slots, t.shape[0], self._context, t.shape[2]) for t in (key, value)
        )
        self._cache[module] = keys, values
        self._windows[module] = options.get("sliding_window")

    def _views(self, slot: int, length: int) -> dict[str, Tensor]:
        tensors = (tensor for pair in self._cache.values() for tensor in pair)
        return {str(n): tensor[slot, :, :length] for n, tensor in enumerate(tensors)}

    def _check(self, probe: Probe, layer_types: list[str]) -> None:
        error = probe.error(self.forward, neighbour=len(self._lengths) > 1)
        self._lengths = [0] * len(self._lengths)
        # The probe is shorter than any sliding window, so check the windows against the config.
        has_window = [bool(window) for window in self._windows.values()]
        if has_window != [kind == "sliding_attention" for kind in layer_types]:
            raise ValueError("its layers do not pass their windows to the attention function")
        if error > probe.tolerance:
            raise ValueError("its logits changed when slots shared a pass")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    slots: PackedSlots | None = options.pop("packed_slots", None)
    if slots is None or mask is not None:
        raise ValueError("it makes its own attention mask, or drops further arguments")
    return slots.attend(module, query[0], key[0], value[0], **options)[None], None
