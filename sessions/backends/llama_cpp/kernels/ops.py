"""Runs single ggml ops on NumPy arrays, for the self-check and the tests.

NumPy lists dimensions in the opposite order to ggml. The arrays' strides are passed on.
"""

import ctypes
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np

from sessions.backends.llama_cpp.kernels.build import ggml_library

Q8_0 = np.dtype([("scale", np.float16), ("weights", np.int8, 32)])
_TYPES = {np.dtype("f4"): 0, np.dtype("f2"): 1, Q8_0: 8, np.dtype("i4"): 26}  # ggml_type
_CONTEXT_BYTES = 2**20


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _Tensor(ctypes.Structure):
    """The start of `ggml_tensor`."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int * 16),
        ("flags", c_int),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
    )


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(ggml_library("cpu")))


def _call(name: str, *arguments: Any) -> c_void_p:
    function = _library()[f"ggml_{name}"]
    function.restype = c_void_p
    return c_void_p(function(*arguments))


class Op:
    """A graph of one op. Use it in a `with` block, and call `matmul` or `attention` once."""

    def __init__(self) -> None:
        self._backend = _call("backend_cpu_init")
        self._context = _call("init", _InitParams(_CONTEXT_BYTES, None, True))
        self._graph = _call("new_graph", self._context)
        self._inputs: list[np.ndarray] = []  # Keeps them alive.

    def __enter__(self) -> "Op":
        return self

    def __exit__(self, *_: object) -> None:
        _call("free", self._context)
        _call("backend_free", self._backend)

    def matmul(self, weights: np.ndarray, activations: np.ndarray) -> None:
        """(rows, blocks) and (..., tokens, columns) give (..., tokens, rows)."""
        inputs = self._tensor(weights), self._tensor(activations)
        self._set_result(_call("mul_mat", self._context, *inputs))

    def attention(
        self,
        q: np.ndarray,
        k: np.ndarray,
        v: np.ndarray,
        mask: np.ndarray | None,
        *,
        scale: float,
        cell_lists: np.ndarray | None = None,
        sinks: np.ndarray | None = None,
        softcap: float = 0,
        alibi: float = 0,
    ) -> None:
        """q, k and v are (sequences, heads, tokens or cells, size), and the mask is
        (sequences, 1, tokens, columns). The result is (sequences, tokens, heads, size).
        """
        inputs = [self._tensor(array) for array in (q, k, v, mask, cell_lists)]
        numbers = c_float(scale), c_float(alibi), c_float(softcap)
        result = _call("flash_attn_ext_rows", self._context, *inputs, *numbers)
        _call("flash_attn_ext_add_sinks", result, self._tensor(sinks))
        self._set_result(result)

    def run(self, threads: int) -> np.ndarray:
        self._result.fill(np.nan)
        _call("backend_cpu_set_n_threads", self._backend, threads)
        _call("backend_graph_compute", self._backend, self._graph)
        return self._result.copy()

    def _tensor(self, array: np.ndarray | None) -> c_void_p | None:
        if array is None:
            return None
        self._inputs.append(array)
        shape = list(reversed(array.shape))
        if array.dtype == Q8_0:
            shape[0] *= 32
        sizes = (c_int64 * array.ndim)(*shape)
        address = _call("new_tensor", self._context, _TYPES[array.dtype], array.ndim, sizes)
        tensor = ctypes.cast(address, ctypes.POINTER(_Tensor)).contents
        tensor.nb[: array.ndim] = array.strides[::-1]
        tensor.data = array.ctypes.data
        return address

    def _set_result(self, address: c_void_p) -> None:
        tensor = ctypes.cast(address, ctypes.POINTER(_Tensor)).contents
        self._result = np.empty(tensor.ne[::-1], np.float32)
        tensor.data = self._result.ctypes.data
        _call("build_forward_expand", self._graph, address)
