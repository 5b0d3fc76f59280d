"""The FlashAttention kernel inside torch's SDPA.

Called directly, it needs no mask and takes sequences of different lengths in one call.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """Where the sequences of a packed batch lie. The tensors are int32, on the GPU."""

    query_starts: Tensor
    key_starts: Tensor
    """Both have one entry more than there are sequences."""
    most_queries: int
    most_keys: int
    key_counts: Tensor


def supports(queries: Tensor) -> bool:
    size = queries.shape[-1]
    return size % 8 == 0 and size <= 256 and _runs_on(queries.device)


@cache
def _runs_on(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    window: int | None,
    scale: float,
    rows: Rows | None = None,
) -> Tensor:
    """Tensors are FP16 (1, token, head, dimension), or with `rows`, (token, head, dimension).

    The queries are those of the last keys, and each sees `window` keys, its own included.
    """
    layout: Any = rows[:4] if rows else (None, None, queries.shape[1], keys.shape[1])
    output: Tensor = torch.ops.aten._flash_attention_forward.default(
        queries,
        keys,
        values,
        *layout,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window - 1 if window else None,
        seqused_k=rows.key_counts if rows else None,
    )[0]
    return output.contiguous()
