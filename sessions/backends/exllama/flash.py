"""The FlashAttention kernel inside torch's SDPA.

Unlike SDPA, the kernel needs no mask, and takes sequences of different lengths in one call.
Its operator is private to torch, so the tests call a stand-in through the real signature.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """Where the sequences of a packed batch lie. The tensors are int32, on the GPU."""

    query_starts: Tensor
    key_starts: Tensor
    """The kernel wants one more entry in each `starts` tensor than there are sequences."""
    key_counts: Tensor
    most_queries: int
    most_keys: int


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

    The queries belong to the last tokens. Each query sees `window` keys, its own included.
    """
    output: Tensor = torch.ops.aten._flash_attention_forward.default(
        queries,
        keys,
        values,
        cum_seq_q=rows.query_starts if rows else None,
        cum_seq_k=rows.key_starts if rows else None,
        max_q=rows.most_queries if rows else queries.shape[1],
        max_k=rows.most_keys if rows else keys.shape[1],
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window - 1 if window else None,
        seqused_k=rows.key_counts if rows else None,
    )[0]
    return output.contiguous()
