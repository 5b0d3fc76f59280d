"""All slots in one forward pass.

The step's chunks are laid end to end as one row, each token with its own position. Only attention
mixes tokens, so it is the one part that is replaced: by a function that keeps the slots apart.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from sessions.backends.base import Chunk
from sessions.backends.torch_support import is_out_of_memory, pack, restore, unpack
from sessions.backends.transformers.loading import rope_tables
from sessions.backends.transformers.probe import Probe

_NAME = "sessions_packed"
_UNHANDLED_INPUTS = ("s_aux", "position_bias", "alibi", "indices")


class PackedSlots:
    def __init__(self, model: Any, slots: int, context: int) -> None:
        self._model, self._context = model, context
        self._lengths = [0] * slots
        self._cache: dict[Any, tuple[Tensor, Tensor]] = {}
        """Each attention module's keys and values, as (slot, head, position, dimension)."""
        self._windows: dict[Any, int | None] = {}
        self._chunks: Sequence[Chunk] = ()

    @classmethod
    def adopt(cls, model: Any, slots: int, context: int, probe: Probe) -> "PackedSlots | str":
        """Switch the model over if that leaves its logits on `probe` the same, or say why not."""
        config = model.config.get_text_config()
        kinds = getattr(config, "layer_types", None) or config.num_hidden_layers * [
            "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
        ]
        if not model._supports_attention_backend:
            return "its attention cannot be replaced"
        if set(kinds) - {"full_attention", "sliding_attention"}:
            return "not all of its layers are plain attention"
        if any(rope["rope_type"] in ("dynamic", "longrope") for rope in rope_tables(config)):
            return "its RoPE depends on the longest sequence in a step"
        original, packed = model.config._attn_implementation, cls(model, slots, context)
        AttentionInterface.register(_NAME, _attention)
        try:
            model.set_attn_implementation(_NAME)
            packed._check(probe, kinds)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            model.set_attn_implementation(original)
            return str(error)
        return packed

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """The wanted logits of all chunks, in order."""
        ends = list(accumulate(len(chunk.tokens) for chunk in chunks))
        tokens = [token for chunk in chunks for token in chunk.tokens]
        positions = [self._lengths[c.slot] + n for c in chunks for n in range(len(c.tokens))]
        wanted = [
            n for c, end in zip(chunks, ends, strict=True) for n in range(end - c.outputs, end)
        ]
        device, self._chunks = self._model.device, chunks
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

    def rewind(self, slot: int, keep: int) -> int:
        self._lengths[slot] = min(self._lengths[slot], keep)
        return self._lengths[slot]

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
        """Takes (head, token, dimension), and gives (token, head, dimension)."""
        if module not in self._cache:
            self._add_layer(module, key, value, options)
        keys, values = self._cache[module]
        window, outputs = self._windows[module], []
        edges = accumulate((len(chunk.tokens) for chunk in self._chunks), initial=0)
        for chunk, (begin, end) in zip(self._chunks, pairwise(edges), strict=True):
            slot, start = chunk.slot, self._lengths[chunk.slot]
            stop = start + end - begin
            keys[slot, :, start:stop], values[slot, :, start:stop] = (
                key[:, begin:end],
                value[:, begin:end],
            )
            first = max(0, start - window + 1) if window else 0
            past = keys[slot, :, first:stop], values[slot, :, first:stop]
            outputs.append(_causal(query[:, begin:end], *past, window, options))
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

    def _check(self, probe: Probe, kinds: list[str]) -> None:
        error = probe.error(self.forward, neighbour=len(self._lengths) > 1)
        self._lengths = [0] * len(self._lengths)
        # The probe is too short to reach a window, so those are checked against the configuration.
        if [bool(w) for w in self._windows.values()] != [k == "sliding_attention" for k in kinds]:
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


def _causal(
    query: Tensor, keys: Tensor, values: Tensor, window: int | None, options: dict[str, Any]
) -> Tensor:
    """Attention for queries that are the last of the keys."""
    heads, count, size = query.shape
    group, total = heads // keys.shape[0], keys.shape[1]
    # The heads that share keys become further rows, so that no key is copied.
    rows, visible = query.reshape(-1, group * count, size), None
    if count > 1:
        visible = query.new_ones(count, total, dtype=torch.bool).tril(total - count)
        visible = (visible.triu(total - count - window + 1) if window else visible).repeat(group, 1)
    scale = options.get("scaling") or size**-0.5
    output: Tensor
    if cap := options.get("softcap"):
        scores = cap * torch.tanh(rows @ keys.mT * (scale / cap))
        if visible is not None:
            scores = scores.masked_fill(~visible, -torch.inf)
        output = scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
    else:
        output = scaled_dot_product_attention(
            rows[None], keys[None], values[None], visible, scale=scale
        )
    return output.reshape(heads, count, -1)
