"""Causal attention over one slot's KV cache, for the two back ends that run on torch."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def causal_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    window: int | None,
    scale: float,
    softcap: float | None,
    capped_dtype: torch.dtype,
) -> Tensor:
    """All tensors are (head, token, dimension), and the queries are those of the last keys.

    A query sees `window` keys, its own included. With `softcap`, the scores are computed here in
    `capped_dtype`, because SDPA cannot cap them.
    """
    heads, count, size = queries.shape
    kv_heads, length, _ = keys.shape
    group = heads // kv_heads
    # Heads that share a KV head become extra rows, so that the cache is not copied for each.
    rows = queries.reshape(kv_heads, group * count, size)
    visible = None
    if count > 1:
        visible = queries.new_ones(count, length, dtype=torch.bool).tril(length - count)
        if window:
            visible = visible.triu(length - count - window + 1)
        visible = visible.repeat(group, 1)
    if softcap:
        scores = rows.to(capped_dtype) @ keys.to(capped_dtype).mT
        scores.mul_(scale / softcap).tanh_().mul_(softcap)
        if visible is not None:
            scores.masked_fill_(~visible, -torch.inf)
        output = scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
    else:
        output = scaled_dot_product_attention(
            rows[None], keys[None], values[None], visible, scale=scale
        )
    return output.reshape(heads, count, -1)
