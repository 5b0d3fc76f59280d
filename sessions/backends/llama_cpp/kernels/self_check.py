"""Compares a freshly compiled library with the stock kernels, for results and for speed."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from sessions.backends.llama_cpp.kernels.ops import Q8_0, Op
from sessions.backends.llama_cpp.kernels.plugin import Plugin

# Each path of the kernels runs with one of these batch sizes.
_TOKEN_COUNTS = (1, 5, 43)
_THREAD_COUNTS = (1, 3)
# A share of the result's spread. The stock kernels' 8-bit activations alone account for 0.005.
_TOLERANCE = 0.02
_TIMING_ROUNDS = 7


def main() -> None:
    """Exit with a message if the library that the first argument names should not be used."""
    plugin = Plugin(Path(sys.argv[1]))
    sys.exit(_problem(plugin, "attention", _attention) or _problem(plugin, "product", _product))


def _problem(plugin: Plugin, name: str, define: Callable[[Op, int], None]) -> str | None:
    our_seconds = stock_seconds = 0.0
    for tokens in _TOKEN_COUNTS:
        with Op() as op:
            define(op, tokens)
            plugin.enable(False)
            expected = op.run(threads=1)
            plugin.enable(True)
            for threads in _THREAD_COUNTS:
                accepted = plugin.accepted_ops()
                error = np.sqrt(np.mean((op.run(threads) - expected) ** 2, axis=-1)).max()
                if plugin.accepted_ops() == accepted:
                    return f"llama.cpp does not call the {name} kernel"
                if not error < _TOLERANCE * expected.std():
                    return f"the {name} kernel gives wrong results"
            rounds = [
                (_seconds(plugin, op, ours=True), _seconds(plugin, op, ours=False))
                for _ in range(_TIMING_ROUNDS)
            ]
        our_seconds += min(ours for ours, _ in rounds)
        stock_seconds += min(stock for _, stock in rounds)
    if our_seconds > stock_seconds:
        return f"the {name} kernel is slower, by {our_seconds / stock_seconds - 1:.0%}"
    return None


def _seconds(plugin: Plugin, op: Op, *, ours: bool) -> float:
    """The CPU time of a single thread, which other programs hardly affect."""
    plugin.enable(ours)
    began = time.thread_time()
    op.run(threads=1)
    return time.thread_time() - began


def _attention(op: Op, tokens: int) -> None:
    random = np.random.default_rng(0)
    heads, kv_heads, size, cells = 8, 2, 128, 512
    q = random.standard_normal((1, heads, tokens, size), np.float32)
    k, v = random.standard_normal((2, 1, cells, kv_heads, size)).astype(np.float16).swapaxes(2, 3)
    is_visible = np.arange(cells) <= 400 + np.arange(tokens)[:, None]
    mask = np.where(is_visible, 0, -np.inf).astype(np.float16)[None, None]
    cell_lists = random.permutation(cells).astype(np.int32)[None]
    op.attention(q, k, v, mask, scale=size**-0.5, cell_lists=cell_lists)


def _product(op: Op, tokens: int) -> None:
    random = np.random.default_rng(0)
    rows, blocks = 1000, 32
    weights = np.empty((rows, blocks), Q8_0)
    weights["scale"] = random.uniform(0.001, 0.01, (rows, blocks))
    weights["weights"] = random.integers(-127, 128, (rows, blocks, 32))
    op.matmul(weights, random.standard_normal((tokens, 32 * blocks), np.float32))
