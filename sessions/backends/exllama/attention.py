"""Paged attention on torch's SDPA, for ExLlamaV2 without flash-attn.

The library's own fallback has no batching, mishandles sliding windows, and computes attention
scores in FP16, where those of Qwen2 overflow.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from sessions.backends.attention import causal_attention

RESERVED_BYTES = 512 * 2**20
"""Video memory to leave free on each GPU for a block of queries and the activations."""

_BLOCK_VALUES = 2**24  # The largest mask or score matrix, whatever the context length.
_spans: ContextVar[Sequence[range] | None] = ContextVar("spans", default=None)


class _Dispatcher:
    """Replaces `flash_attn_with_kvcache` for the whole process, and holds nothing of any model."""

    def __init__(self, module: Any) -> None:
        self.flash: Any = getattr(module, "flash_attn_with_kvcache", None)
        self.flash_has_softcap = bool(module.has_flash_attn_with_softcap)

    def __call__(self, **arguments: Any) -> Any:
        spans = _spans.get()
        return self.flash(**arguments) if spans is None else _paged(spans, **arguments)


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
    token = _spans.set(spans)
    try:
        yield
    finally:
        _spans.reset(token)


def _paged(
    spans: Sequence[range],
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
    """`q`, `k` and `v` are (rows, tokens, heads, dim), and the caches (pages, page, heads, dim).

    `k` and `v` are None if the library has already put them in the cache.
    """
    count, heads = q.shape[1:3]
    # Fused kernels store only the mask, which the KV heads share.
    matrices = heads if softcap else heads // k_cache.shape[2]
    result = q.new_empty(q.shape)
    for row, span in enumerate(spans):
        keys = k_cache.flatten(0, 1)[span.start : span.stop]
        values = v_cache.flatten(0, 1)[span.start : span.stop]
        if k is not None and v is not None:
            keys[-count:] = k[row]
            values[-count:] = v[row]
        past = len(span) - count
        reach = window_size[0] if window_size else len(span)
        block = max(_BLOCK_VALUES // (matrices * len(span)), 1)
        for start in range(0, count, block):
            stop = min(start + block, count)
            seen = slice(max(past + start - reach, 0), past + stop)
            result[row, start:stop] = causal_attention(
                q[row, start:stop].transpose(0, 1),
                keys[seen].transpose(0, 1),
                values[seen].transpose(0, 1),
                window=reach + 1,
                scale=softmax_scale,
                softcap=softcap,
                capped_dtype=torch.float32,  # The scores can overflow FP16.
            ).transpose(0, 1)
    return result
