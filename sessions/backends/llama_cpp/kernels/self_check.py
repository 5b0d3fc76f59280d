"""The program that compares each new kernel with llama.cpp's, for results and for speed."""

import json
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from sessions.backends.llama_cpp.kernels.catalogue import KERNELS, Kernel
from sessions.backends.llama_cpp.kernels.ops import Op, quantised
from sessions.backends.llama_cpp.kernels.plugin import Plugin

# One token, a batch whose weights are streamed, and a batch for which they are copied.
_TOKEN_COUNTS = (1, 5, 43)
_THREAD_COUNTS = (1, 3)
# A share of the result's spread. The stock kernels' 8-bit activations alone account for 0.005.
_TOLERANCE = 0.02
_TIMING_ROUNDS = 7
_KERNEL_SECONDS = 60


def main() -> None:
    """The argument is the library. Prints, as JSON, the fault of each kernel that has one."""
    faults = {kernel.name: _fault_in_a_child(Path(sys.argv[1]), kernel) for kernel in KERNELS}
    print(json.dumps({name: fault for name, fault in faults.items() if fault}))


def _fault_in_a_child(library: Path, kernel: Kernel) -> str | None:
    with ProcessPoolExecutor(1, get_context("fork")) as child:
        try:
            return child.submit(_fault, library, kernel).result()
        except BrokenProcessPool:
            return "crashes or hangs"


def _fault(library: Path, kernel: Kernel) -> str | None:
    signal.alarm(_KERNEL_SECONDS)
    plugin = Plugin(library, [kernel])
    our_seconds = stock_seconds = 0.0
    for tokens in _TOKEN_COUNTS:
        with Op() as op:
            _SAMPLES[kernel.family](op, kernel.type_name, tokens, np.random.default_rng(0))
            plugin.enable(False)
            expected = op.run(threads=1)
            plugin.enable(True)
            for threads in _THREAD_COUNTS:
                accepted = plugin.accepted_ops()
                error = np.sqrt(np.mean((op.run(threads) - expected) ** 2, axis=-1)).max()
                if plugin.accepted_ops() == accepted:
                    return "is never called"
                if not error < _TOLERANCE * expected.std():
                    return "gives wrong results"
            rounds = [
                (_seconds(plugin, op, ours=True), _seconds(plugin, op, ours=False))
                for _ in range(_TIMING_ROUNDS)
            ]
        our_seconds += min(ours for ours, _ in rounds)
        stock_seconds += min(stock for _, stock in rounds)
    # The gather's gain is from more threads, which this timing does not show.
    if our_seconds > stock_seconds and kernel.family != "gather":
        return f"is slower, by {our_seconds / stock_seconds - 1:.0%}"
    return None


def _seconds(plugin: Plugin, op: Op, *, ours: bool) -> float:
    """The CPU time of a single thread, which other programs hardly affect."""
    plugin.enable(ours)
    began = time.thread_time()
    op.run(threads=1)
    return time.thread_time() - began


def _attention(op: Op, type_name: str, tokens: int, random: np.random.Generator) -> None:
    heads, kv_heads, size, cells = 8, 2, 128, 512
    q = random.standard_normal((1, heads, tokens, size), np.float32)
    cache = random.standard_normal((2, 1, cells, kv_heads, size), np.float32)
    k, v = quantised(cache, type_name).swapaxes(2, 3)
    is_visible = np.arange(cells) <= 400 + np.arange(tokens)[:, None]
    mask = np.where(is_visible, 0, -np.inf).astype(np.float16)[None, None]
    cell_lists = random.permutation(cells).astype(np.int32)[None]
    op.attention(q, k, v, mask, scale=size**-0.5, cell_lists=cell_lists)


def _product(op: Op, type_name: str, tokens: int, random: np.random.Generator) -> None:
    experts, rows, columns = 2, 250, 1024
    weights = quantised(random.standard_normal((experts, rows, columns), np.float32), type_name)
    inputs = random.standard_normal((tokens, 1, columns), np.float32)
    if tokens == _TOKEN_COUNTS[1]:
        op.define("mul_mat_id", weights, inputs, random.integers(0, experts, (tokens, 1), np.int32))
    else:
        op.define("mul_mat", weights[0], inputs[:, 0])


def _delta_rule(op: Op, type_name: str, tokens: int, random: np.random.Generator) -> None:
    heads, size = 4, 128
    q, k, v = random.standard_normal((3, 1, tokens, heads, size), np.float32) * size**-0.5
    decay, beta = random.random((2, 1, tokens, heads, 1), np.float32)
    state = random.standard_normal((1, heads, size, size), np.float32)
    op.define("gated_delta_net", q, k, v, -decay, beta, state, 1)


def _convolution(op: Op, type_name: str, tokens: int, random: np.random.Generator) -> None:
    shapes = (1, 2048, 3 + tokens), (2048, 4)
    op.define("ssm_conv", *(random.standard_normal(shape, np.float32) for shape in shapes))


def _gather(op: Op, type_name: str, tokens: int, random: np.random.Generator) -> None:
    rows = random.standard_normal((4, 8192), np.float32)
    op.define("get_rows", rows, random.integers(0, 4, tokens, np.int32))


def _weighting(op: Op, type_name: str, tokens: int, random: np.random.Generator) -> None:
    op.define("mul", *(random.standard_normal((tokens, 8, n), np.float32) for n in (1024, 1)))


_SAMPLES = {
    "product": _product,
    "attention": _attention,
    "delta rule": _delta_rule,
    "convolution": _convolution,
    "gather": _gather,
    "weighting": _weighting,
}
