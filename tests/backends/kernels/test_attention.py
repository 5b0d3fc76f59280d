"""Attention against float64, over seeded random shapes, masks, strides and thread counts."""

import numpy as np
import pytest

from sessions.backends.llama_cpp.kernels.ops import Op, quantised
from tests.support.tensors import THREADS, dequantised, scattered

pytestmark = pytest.mark.slow  # It may have to compile.


def random_mask(random, sequences, tokens, columns):
    ends = random.integers(0, columns, (sequences, 1, 1, 1)) + np.arange(tokens)[:, None]
    distance = ends - np.arange(columns)
    visible = {
        "causal": distance >= 0,
        "window": (distance >= 0) & (distance < random.integers(1, 150)),
        "sparse": random.random(distance.shape) < random.choice([0.003, 0.5]),
    }[random.choice(["causal", "window", "sparse"])]
    bias = random.normal(0, random.choice([0, 0, 2]), visible.shape)
    return np.where(visible, bias, -np.inf).astype(np.float16)


def reference_attention(q, k, v, mask, *, scale, cell_lists, sinks, softcap):
    results = []
    for sequence, queries in enumerate(q.astype(np.float64)):
        cells = slice(None) if cell_lists is None else cell_lists[sequence]
        keys, values = (
            cache[sequence % len(cache)][:, cells].repeat(len(queries) // cache.shape[1], axis=0)
            for cache in (k, v)
        )
        scores = scale * queries @ keys.swapaxes(1, 2)
        if softcap:
            scores = softcap * np.tanh(scores / softcap)
        scores += mask[sequence % len(mask)]
        sink = -1e300 if sinks is None else sinks.astype(np.float64)[:, None, None]
        top = np.maximum(scores.max(-1, keepdims=True), sink)
        weights = np.exp(scores - top)
        results.append(weights @ values / (weights.sum(-1, keepdims=True) + np.exp(sink - top)))
    return np.stack(results).swapaxes(1, 2)


@pytest.mark.parametrize("seed", range(200))
def test_attention(run, seed):
    random = np.random.default_rng(seed)
    sequences, kv_heads = random.choice([1, 1, 2, 3], 2)
    heads = kv_heads * random.choice([1, 2, 3, 4, 7, 8])
    tokens = random.integers(1, random.choice([2, 6, 80]))
    columns = random.integers(1, random.choice([70, 400]))
    key_size, value_size = random.choice([16, 64, 64, 80, 96, 112, 128, 128, 192, 256, 512], 2)
    is_unified = random.random() < 0.6
    type_name = random.choice(["F16", "Q8_0"]) if key_size % 32 == value_size % 32 == 0 else "F16"

    cells = columns + (50 if is_unified else 0)
    caches = 1 if is_unified else sequences
    q = random.standard_normal((sequences, heads, tokens, key_size), np.float32)
    k, v = (
        quantised(random.standard_normal((caches, kv_heads, cells, size), np.float32), type_name)
        for size in (key_size, value_size)
    )
    # The kernel computes with F16 keys and values, which is finer than Q8_0.
    exact = [dequantised(cache).astype(np.float16) for cache in (k, v)]
    masks = sequences if is_unified else random.choice([1, sequences])
    mask = random_mask(random, masks, tokens, columns)
    is_seen = np.isfinite(mask).any(axis=(1, 2))
    cell_lists = None
    used = np.flatnonzero(is_seen.any(axis=0))
    if is_unified:
        cell_lists = np.stack([random.permutation(cells)[:columns] for _ in range(sequences)])
        used = cell_lists[is_seen]
        cell_lists[~is_seen & (random.random(is_seen.shape) < 0.5)] = -1
        cell_lists = cell_lists.astype(np.int32)
    for cache in (k, v):
        cache[type_name][:, :, np.setdiff1d(np.arange(cells), used)] = 0xFF  # NaN
    options = {
        "scale": random.choice([1, 1, 20]) / np.sqrt(key_size),
        "cell_lists": cell_lists,
        "sinks": random.normal(0, 3, heads).astype(np.float32) if random.random() < 0.3 else None,
        "softcap": random.choice([0, 0, 2, 50]),
    }

    with Op() as op:
        op.attention(*(scattered(random, array) for array in (q, k, v)), mask, **options)
        got = run(op, random.choice(THREADS))
    np.testing.assert_allclose(got, reference_attention(q, *exact, mask, **options), atol=5e-4)
