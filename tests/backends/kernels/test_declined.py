"""Ops that the kernels do not cover go to llama.cpp's."""

import numpy as np
import pytest

from sessions.backends.llama_cpp.kernels.ops import Op
from tests.support.tensors import random_blocks

pytestmark = pytest.mark.slow  # It may have to compile.


def attention_with(size=64, cache=np.float16, mask_heads=1, alibi=0):
    def define(op, random):
        q = random.standard_normal((1, 4, 3, size), np.float32)
        k, v = random.standard_normal((2, 1, 2, 40, size)).astype(cache)
        mask = random.standard_normal((1, mask_heads, 3, 40)).astype(np.float16)
        op.attention(q, k, v, mask if mask_heads else None, scale=0.1, alibi=alibi)

    return define


def product_with(weights):
    return lambda op, random: op.define("mul_mat", weights(random), np.ones((2, 3, 64), np.float32))


DECLINED = {
    "alibi": attention_with(alibi=8),
    "no mask": attention_with(mask_heads=0),
    "a mask for each head": attention_with(mask_heads=4),
    "an F32 cache": attention_with(cache=np.float32),
    "an odd head size": attention_with(size=40),
    "a large head": attention_with(size=576),
    "F16 weights": product_with(lambda random: random.random((64, 64)).astype(np.float16)),
    "few rows": product_with(lambda random: random_blocks(random, "Q8_0", 7, 2)),
    "two matrices": product_with(lambda random: random_blocks(random, "Q8_0", 2, 64, 2)),
}


@pytest.mark.parametrize("case", DECLINED)
def test_anything_else_goes_to_the_stock_kernels(run, case):
    with Op() as op:
        DECLINED[case](op, np.random.default_rng(0))
        got = run(op, 2, accepted=False)
        assert np.isfinite(got).all() and np.array_equal(got, op.run(2))
