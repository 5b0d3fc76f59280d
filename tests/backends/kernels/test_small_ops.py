"""The other kernels against float64, over seeded random shapes, strides and thread counts."""

import numpy as np
import pytest

from sessions.backends.llama_cpp.kernels.ops import Op
from tests.support.tensors import THREADS, scattered

pytestmark = pytest.mark.slow  # It may have to compile.


@pytest.fixture(params=range(20))
def random(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def compute(run, random):
    def compute(name, *inputs):
        with Op() as op:
            op.define(name, *inputs)
            return run(op, random.choice(THREADS))

    return compute


def test_the_delta_rule(compute, random):
    sequences, key_heads, sharing = random.integers(1, 4, 3)
    heads, size = key_heads * sharing, random.choice([32, 64, 96, 128])
    tokens, kept = random.choice([1, 2, 3, 20]), int(random.choice([1, 1, 2, 5]))
    q, k = random.standard_normal((2, sequences, tokens, key_heads, size), np.float32)
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    v = random.standard_normal((sequences, tokens, heads, size), np.float32)
    log_decay, beta = random.random((2, sequences, tokens, heads, 1), np.float32)
    log_decay *= -random.choice([0.01, 3, 200])
    state = random.standard_normal((sequences, heads, size, size), np.float32)
    strided = (scattered(random, array) for array in (q, k, v))
    got = compute("gated_delta_net", *strided, log_decay, beta, state, kept).ravel()

    q, k = (np.tile(array, (1, 1, sharing, 1)) for array in (q, k))
    outputs, states = [], [state.astype(np.float64)]
    for t in range(tokens):
        decayed = states[-1] * np.exp(log_decay[:, t, ..., None])
        change = beta[:, t] * (v[:, t] - np.einsum("shji,shi->shj", decayed, k[:, t]))
        states.append(decayed + np.einsum("shj,shi->shji", change, k[:, t]))
        outputs.append(np.einsum("shji,shi->shj", states[-1], q[:, t]) / np.sqrt(size))
    expected = np.concatenate([np.stack(outputs, 1), *states[:0:-1][:kept]], axis=None)
    np.testing.assert_allclose(got[: len(expected)], expected, atol=1e-5)


def test_the_convolution(compute, random):
    sequences, tokens = random.integers(1, 4), random.choice([1, 2, 37])
    channels = 16 * random.integers(1, 9)
    inputs = random.standard_normal((sequences, channels, 3 + tokens), np.float32)
    weights = random.standard_normal((channels, 4), np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(inputs.astype(np.float64), 4, axis=-1)
    got = compute("ssm_conv", scattered(random, inputs), scattered(random, weights))
    np.testing.assert_allclose(got[0], np.einsum("sctk,ck->stc", windows, weights), atol=1e-5)


def test_the_gather(compute, random):
    rows = random.standard_normal((5, 8192 + 16 * random.integers(9)), np.float32)
    indices = random.integers(0, 5, 2 * random.integers(1, 7), np.int32)[::2]
    assert np.array_equal(
        compute("get_rows", scattered(random, rows), indices)[0, 0], rows[indices]
    )


def test_the_weighting(compute, random):
    shape = random.integers(1, 5, 3)
    rows = random.standard_normal((*shape, 16 * random.integers(1, 9)), np.float32)
    weights = random.standard_normal((*shape, 1), np.float32)
    got = compute("mul", scattered(random, rows), scattered(random, weights))
    assert np.array_equal(got, rows * weights)
