"""Paged attention on the kernels of torch's SDPA, for ExLlamaV2 without flash-attn.

The library's own fallback has no batching, mishandles sliding windows, and computes attention
scores in FP16, where those of Qwen2 overflow.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from sessions.backends.attention import causal_attention
from sessions.backends.exllama import flash

RESERVED_BYTES = 512 * 2**20
"""Video memory to leave free on each GPU for a block of queries and the activations."""

_BLOCK_VALUES = 2**24  # The largest mask or score matrix, whatever the context length.
_running: ContextVar["_Pass | None"] = ContextVar("running", default=None)


class _Dispatcher:
    """Replaces `flash_attn_with_kvcache` for the whole process, and holds nothing of any model."""

    def __init__(self, module: Any) -> None:
        self.flash_attn: Any = getattr(module, "flash_attn_with_kvcache", None)
        self.flash_has_softcap = bool(module.has_flash_attn_with_softcap)

    def __call__(self, **arguments: Any) -> Any:
        running = _running.get()
        return running.attend(**arguments) if running else self.flash_attn(**arguments)


def configure(module: Any, config: Any) -> bool:
    """Prepare `exllamav2.attn` and a model's config, and return whether it uses flash-attn."""
    if not isinstance(getattr(module, "flash_attn_with_kvcache", None), _Dispatcher):
        module.flash_attn_with_kvcache = _Dispatcher(module)
        # Without these, the library silently leaves out the window and the cap.
        module.has_flash_attn_with_window = module.has_flash_attn_with_softcap = True
    cards = range(torch.cuda.device_count())
    uses_flash = bool(
        module.has_flash_attn_with_paged
        and not config.no_flash_attn
        and (module.flash_attn_with_kvcache.flash_has_softcap or not config.attn_logit_softcapping)
        and all(torch.cuda.get_device_capability(card) >= (8, 0) for card in cards)
    )
    config.no_flash_attn = not uses_flash  # For the trial pass that spreads a model over GPUs.
    return uses_flash


@contextmanager
def on_sdpa(spans: Sequence[range]) -> Iterator[None]:
    """Run this thread's forward pass on SDPA. `spans` are each row's cache cells, new ones too.

    The library's page table and lengths are on the GPU, where reading them would stall each layer.
    """
    token = _running.set(_Pass(spans))
    try:
        yield
    finally:
        _running.reset(token)


@dataclass
class _Pass:
    """One forward pass's attention. Queries, keys and values are (rows, tokens, heads, dim)."""

    spans: Sequence[range]
    _layouts: dict[object, tuple[Tensor, flash.Rows]] = field(default_factory=dict)

    def attend(
        self,
        *,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        k_cache: Tensor,
        v_cache: Tensor,
        softmax_scale: float,
        window_size: tuple[int, int] | None = None,
        softcap: float = 0.0,
        **_: Any,
    ) -> Tensor:
        """The caches are (pages, page, heads, dim).

        `k` and `v` are None if the library has already put them in the cache.
        """
        keys, values = k_cache.flatten(0, 1), v_cache.flatten(0, 1)
        window = window_size[0] + 1 if window_size else None
        if k is not None and v is not None:
            cells = self._layout(q, window)[0]
            keys[cells] = k.flatten(0, 1)
            values[cells] = v.flatten(0, 1)
        if softcap or not flash.supports(q):
            return self._row_by_row(q, keys, values, window, softmax_scale, softcap)
        count = q.shape[1]
        # When decoding, `_visible` has already applied the window, so the kernel need not.
        kernel_window = window if count > 1 else None
        if len(self.spans) == 1:
            seen = _visible(self.spans[0], count, window)
            return flash.attend(
                q, keys[None, seen], values[None, seen], kernel_window, softmax_scale
            )
        rows = self._layout(q, window)[1]
        return flash.attend(
            q.flatten(0, 1), keys, values, kernel_window, softmax_scale, rows
        ).view_as(q)

    def _layout(self, q: Tensor, window: int | None) -> tuple[Tensor, flash.Rows]:
        """The cache cells of the new tokens, and where each row's queries and keys lie.

        All layers share these tensors, because each copy to the GPU would stall the pass.
        """
        if (q.device, window) not in self._layouts:
            count = q.shape[1]
            seen = [_visible(span, count, window) for span in self.spans]
            lengths = [each.stop - each.start for each in seen]
            lists = (
                [cell for span in self.spans for cell in span[-count:]],
                [count * row for row in range(len(seen) + 1)],
                [*(each.start for each in seen), seen[-1].stop],
                lengths,
            )
            numbers = torch.tensor([*chain(*lists)], dtype=torch.int32, device=q.device)
            cells, query_starts, key_starts, key_counts = torch.split(numbers, [*map(len, lists)])
            rows = flash.Rows(query_starts, key_starts, key_counts, count, max(lengths))
            self._layouts[q.device, window] = cells.long(), rows
        return self._layouts[q.device, window]

    def _row_by_row(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int | None,
        scale: float,
        softcap: float,
    ) -> Tensor:
        """The fallback for soft-capping and cards before Ampere. Blocks bound its memory."""
        count, heads = q.shape[1:3]
        # Fused kernels store only the mask, which the KV heads share.
        matrices = heads if softcap else heads // keys.shape[1]
        result = q.new_empty(q.shape)
        for row, span in enumerate(self.spans):
            past = len(span) - count
            block = max(_BLOCK_VALUES // (matrices * len(span)), 1)
            for start in range(0, count, block):
                stop = min(start + block, count)
                seen = _visible(span[: past + stop], stop - start, window)
                result[row, start:stop] = causal_attention(
                    q[row, start:stop].transpose(0, 1),
                    keys[seen].transpose(0, 1),
                    values[seen].transpose(0, 1),
                    window=window,
                    scale=scale,
                    softcap=softcap,
                    capped_dtype=torch.float32,  # The scores can overflow FP16.
                ).transpose(0, 1)
        return result


def _visible(span: range, queries: int, window: int | None) -> slice:
    """The cells of `span` that any of its last `queries` tokens attends to."""
    first = max(span.stop - queries - window + 1, span.start) if window else span.start
    return slice(first, span.stop)
