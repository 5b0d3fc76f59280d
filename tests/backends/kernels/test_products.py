"""Products against float64, over seeded random types, shapes, strides and thread counts."""

import numpy as np
import pytest

from sessions.backends.llama_cpp.kernels.catalogue import WEIGHT_TYPES
from sessions.backends.llama_cpp.kernels.ops import Op, quantised
from tests.support.tensors import THREADS, block_size, dequantised, random_blocks, scattered

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("type_name", WEIGHT_TYPES)]


def random_inputs(random, type_name, *shape):
    """Whole multiples of a step in each block, so that rounding loses nothing."""
    *outer, blocks = shape
    x = random.integers(-127, 128, (*shape, block_size(type_name))).astype(np.float64)
    x[..., random.integers(x.shape[-1])] = random.choice([-127, 127])
    x *= 10 ** random.uniform(-6, 6, (*outer, 1, 1)) * random.uniform(0.01, 1, (*shape, 1))
    x[random.random((*outer, blocks)) < 0.05] = 0
    return x.reshape(*outer, -1).astype(np.float32)


def assert_product(got, weights, x):
    """To the precision of float32. Both have their columns last, and `weights` their rows next."""
    expected, size = (np.einsum("...rc,...c->...r", f(weights), f(x)) for f in (np.array, np.abs))
    assert (np.abs(got - expected) <= 3e-6 * size).all()


def random_blocks_in_a_row(random, type_name):
    return random.integers(1, 5 if block_size(type_name) == 256 else 20)


@pytest.mark.parametrize("seed", range(25))
def test_a_dense_layer(run, type_name, seed):
    random = np.random.default_rng(seed)
    blocks = random_blocks_in_a_row(random, type_name)
    weights = random_blocks(random, type_name, random.integers(64, 300), blocks)
    tokens = seed + 1 if seed < 16 else random.integers(1, 70)
    outer = random.choice([1, 2, 3], 2) if seed >= 16 else (1, 1)
    x = random_inputs(random, type_name, *outer, tokens, blocks)
    with Op() as op:
        op.define("mul_mat", scattered(random, weights), scattered(random, x))
        assert_product(run(op, random.choice(THREADS)), dequantised(weights), x)


@pytest.mark.parametrize("seed", range(12))
def test_experts(run, type_name, seed):
    random = np.random.default_rng(seed)
    experts, chosen = random.integers(1, 12), random.integers(1, 5)
    blocks, tokens = random_blocks_in_a_row(random, type_name), random.choice([1, 3, 30])
    weights = random_blocks(random, type_name, experts, random.integers(64, 120), blocks)
    x = random_inputs(random, type_name, tokens, random.choice([1, chosen]), blocks)
    choices = random.integers(-1, experts, (tokens, chosen), np.int32)  # -1 is for no expert.
    if seed == 0:
        choices[:] = -1
    with Op() as op:
        op.define("mul_mat_id", *(scattered(random, array) for array in (weights, x, choices)))
        got = run(op, random.choice(THREADS))[0]
    assert_product(got, dequantised(weights)[choices] * (choices >= 0)[..., None, None], x)


def test_inputs_are_rounded_to_the_nearest_of_255_steps_in_each_block(run, type_name):
    random = np.random.default_rng(0)
    weights = random_blocks(random, type_name, 64, 3)
    x = random.standard_normal((5, 3, block_size(type_name)), np.float32)
    x[0, 0, 0] = 1000  # Real activations have such outliers.
    step = np.abs(x).max(-1, keepdims=True).astype(np.float64) / 127
    with Op() as op:
        op.define("mul_mat", weights, x.reshape(5, -1))
        assert_product(run(op, 2), dequantised(weights), (np.rint(x / step) * step).reshape(5, -1))


@pytest.mark.parametrize("byte", [0x00, 0x77, 0x7F, 0x80, 0xFF])
def test_the_largest_products_do_not_overflow(run, type_name, byte):
    weights = quantised(np.random.default_rng(0).random((64, 256), np.float32), type_name)
    weights[type_name][..., slice(208) if type_name == "Q6_K" else slice(4, None)] = byte
    for tokens in (2, 20):
        x = np.full((tokens, 256), 3, np.float32)
        x[1] = -3
        with Op() as op:
            op.define("mul_mat", weights, x)
            assert_product(run(op, 1), dequantised(weights), x)


def test_a_tokens_product_is_the_same_in_any_batch(run, type_name):
    random = np.random.default_rng(0)
    weights = random_blocks(random, type_name, 75, 3)
    x = random.standard_normal((40, 3 * block_size(type_name)), np.float32)
    results = []
    for tokens, threads in [(1, 1), (2, 3), (8, 2), (9, 1), (40, 5)]:
        with Op() as op:
            op.define("mul_mat", weights, x[:tokens])
            results.append(run(op, threads)[0, 0, 0])
    assert all(np.array_equal(result, results[0]) for result in results)
