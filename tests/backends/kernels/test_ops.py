"""Each kernel against a float64 reference, over seeded random shapes, masks, strides and threads.

tests/slow/test_kernels.py runs this file again on other builds, which it names in KERNEL_LIBRARY.
"""

import os
from pathlib import Path

import numpy as np
import pytest

from sessions.backends.llama_cpp.kernels.ops import Q8_0, Op
from sessions.backends.llama_cpp.kernels.plugin import Plugin

pytestmark = pytest.mark.slow  # It may have to compile.

THREADS = (1, 2, 3, 5, 8)


@pytest.fixture(scope="module")
def plugin(request):
    if library := os.environ.get("KERNEL_LIBRARY"):
        return Plugin(Path(library))
    return request.getfixturevalue("cpu_kernels").plugin


@pytest.fixture(scope="module")
def run(plugin):
    def run(op, threads, *, accepted=True):
        before = plugin.accepted_ops()
        plugin.enable(True)
        try:
            result = op.run(int(threads))
        finally:
            plugin.enable(False)
        assert plugin.accepted_ops() - before == accepted
        return result

    return run


def scattered(random, array):
    """The same values, with the outer dimensions in any order and gaps between the rows."""
    order = [*random.permutation(array.ndim - 1), array.ndim - 1]
    shape = [array.shape[axis] for axis in order]
    gap = random.choice([0, 0, 1, 3])
    memory = np.empty([*shape[:-1], shape[-1] + gap], array.dtype)
    memory.view(np.uint8).fill(0xFF)  # NaN
    view = memory[..., gap:].transpose(np.argsort(order))
    view[...] = array
    return view


def random_weights(random, rows, blocks):
    weights = np.empty((rows, blocks), Q8_0)
    weights["scale"] = random.normal(0, 0.01, (rows, blocks))
    weights["weights"] = random.integers(-128, 128, (rows, blocks, 32))
    return weights


def dequantised(weights):
    exact = weights["scale"].astype(np.float64)[..., None] * weights["weights"]
    return exact.reshape(len(weights), -1)


@pytest.mark.parametrize("seed", range(150))
def test_products(run, seed):
    random = np.random.default_rng(seed)
    weights = random_weights(random, random.integers(32, 400), random.integers(1, 20))
    tokens = random.integers(1, random.choice([4, 12, 70]))
    outer = random.choice([1, 1, 1, 2, 3], 2)
    x = random.standard_normal((*outer, tokens, 32 * weights.shape[1]))
    x *= 10 ** random.uniform(-6, 6, (*outer, tokens, 1))
    x[random.random(x.shape) < 0.002] *= 1000  # Real activations have such outliers.
    x[random.random(x.shape[:-1]) < 0.05] = 0
    x = x.astype(np.float32)
    with Op() as op:
        op.matmul(scattered(random, weights), scattered(random, x))
        got = run(op, random.choice(THREADS))
    exact = dequantised(weights)
    # Rounding to 16 bits gives errors with a deviation of 0.29 steps. This allows for 7 times that.
    step = np.abs(x).max(-1, keepdims=True) / 32767
    assert (np.abs(got - x @ exact.T) <= 2 * step * np.linalg.norm(exact, axis=1)).all()


def test_the_largest_products_do_not_overflow(run):
    weights = np.empty((32, 4), Q8_0)
    weights["scale"], weights["weights"] = 1, -128
    for tokens in (1, 20):
        with Op() as op:
            op.matmul(weights, np.full((tokens, 128), -3, np.float32))
            np.testing.assert_allclose(run(op, 1), 128 * 128 * 3, rtol=1e-6)


def test_a_tokens_product_is_the_same_in_any_batch(run):
    random = np.random.default_rng(0)
    weights = random_weights(random, 75, 9)
    x = random.standard_normal((40, 32 * 9), np.float32)
    results = []
    for tokens, threads in [(1, 1), (2, 3), (8, 2), (9, 1), (40, 5)]:
        with Op() as op:
            op.matmul(weights, x[:tokens])
            results.append(run(op, threads)[0, 0, 0])
    assert all(np.array_equal(result, results[0]) for result in results)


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
            np.nan_to_num(cache[sequence % len(cache)][:, cells].astype(np.float64)).repeat(
                len(queries) // cache.shape[1], axis=0
            )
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

    cells = columns + (50 if is_unified else 0)
    caches = 1 if is_unified else sequences
    q = random.standard_normal((sequences, heads, tokens, key_size), np.float32)
    k = random.standard_normal((caches, kv_heads, cells, key_size)).astype(np.float16)
    v = random.standard_normal((caches, kv_heads, cells, value_size)).astype(np.float16)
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
        cache[:, :, np.setdiff1d(np.arange(cells), used)] = np.nan
    options = {
        "scale": random.choice([1, 1, 20]) / np.sqrt(key_size),
        "cell_lists": cell_lists,
        "sinks": random.normal(0, 3, heads).astype(np.float32) if random.random() < 0.3 else None,
        "softcap": random.choice([0, 0, 2, 50]),
    }

    with Op() as op:
        op.attention(*(scattered(random, array) for array in (q, k, v)), mask, **options)
        got = run(op, random.choice(THREADS))
    np.testing.assert_allclose(got, reference_attention(q, k, v, mask, **options), atol=5e-4)


def attention_with(size=64, cache=np.float16, mask_heads=1, alibi=0):
    def define(op, random):
        q = random.standard_normal((1, 4, 3, size), np.float32)
        k, v = random.standard_normal((2, 1, 2, 40, size)).astype(cache)
        mask = random.standard_normal((1, mask_heads, 3, 40)).astype(np.float16)
        op.attention(q, k, v, mask if mask_heads else None, scale=0.1, alibi=alibi)

    return define


def product_with(weights):
    return lambda op, random: op.matmul(weights(random), np.ones((2, 3, 64), np.float32))


DECLINED = {
    "alibi": attention_with(alibi=8),
    "no mask": attention_with(mask_heads=0),
    "a mask for each head": attention_with(mask_heads=4),
    "an F32 cache": attention_with(cache=np.float32),
    "an odd head size": attention_with(size=40),
    "a large head": attention_with(size=576),
    "F16 weights": product_with(lambda random: random.random((64, 64)).astype(np.float16)),
    "few rows": product_with(lambda random: random_weights(random, 7, 2)),
    "two matrices": product_with(lambda random: random_weights(random, 128, 2).reshape(2, 64, 2)),
}


@pytest.mark.parametrize("case", DECLINED)
def test_anything_else_goes_to_the_stock_kernels(run, case):
    with Op() as op:
        DECLINED[case](op, np.random.default_rng(0))
        got = run(op, 2, accepted=False)
        assert np.isfinite(got).all() and np.array_equal(got, op.run(2))
