"""Runs single ggml ops on NumPy arrays, for the self-check and the tests.

NumPy lists dimensions in the opposite order to ggml. The arrays' strides are passed on.
"""

import ctypes
from ctypes import c_bool, c_float, c_int64, c_size_t, c_void_p
from functools import cache

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from sessions.backends.llama_cpp.kernels import ggml

_PLAIN_TYPES = {np.dtype("f4"): "F32", np.dtype("f2"): "F16", np.dtype("i4"): "I32"}
_CONTEXT_BYTES = 2**20


@cache
def block_type(type_name: str) -> np.dtype:
    """An element is one block of this type, in a field that has the type's name."""
    return np.dtype([(type_name, np.uint8, GGML_QUANT_SIZES[GGMLQuantizationType[type_name]][1])])


def quantised(values: np.ndarray, type_name: str) -> np.ndarray:
    """The blocks that ggml makes of these F32 values."""
    code = GGMLQuantizationType[type_name]
    *outer, columns = values.shape
    blocks = np.empty([*outer, columns // GGML_QUANT_SIZES[code][0]], block_type(type_name))
    addresses = (c_void_p(array.ctypes.data) for array in (values, blocks))
    sizes = map(c_int64, (0, values.size // columns, columns))
    ggml.call("quantize_chunk", code, *addresses, *sizes, None)
    return blocks


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Op:
    """A graph of one op. Use it in a `with` block, and define the op once."""

    def __init__(self) -> None:
        self._backend = ggml.call("backend_cpu_init")
        self._context = ggml.call("init", _InitParams(_CONTEXT_BYTES, None, True))
        self._graph = ggml.call("new_graph", self._context)
        self._inputs: list[np.ndarray] = []  # Keeps them alive.

    def __enter__(self) -> "Op":
        return self

    def __exit__(self, *_: object) -> None:
        ggml.call("free", self._context)
        ggml.call("backend_free", self._backend)

    def define(self, name: str, *inputs: np.ndarray | int) -> None:
        """The op that `ggml_NAME` makes of these tensors and 64-bit integers."""
        arguments = [c_int64(x) if isinstance(x, int) else self._tensor(x) for x in inputs]
        self._set_result(ggml.call(name, self._context, *arguments))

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
        result = ggml.call("flash_attn_ext_rows", self._context, *inputs, *numbers)
        ggml.call("flash_attn_ext_add_sinks", result, self._tensor(sinks))
        self._set_result(result)

    def run(self, threads: int) -> np.ndarray:
        self._result.fill(np.nan)
        ggml.call("backend_cpu_set_n_threads", self._backend, threads)
        ggml.call("backend_graph_compute", self._backend, self._graph)
        return self._result.copy()

    def _tensor(self, array: np.ndarray | None) -> c_void_p | None:
        if array is None:
            return None
        self._inputs.append(array)
        shape = list(reversed(array.shape))
        code = GGMLQuantizationType[_PLAIN_TYPES.get(array.dtype) or (array.dtype.names or ())[0]]
        shape[0] *= GGML_QUANT_SIZES[code][0]
        sizes = (c_int64 * array.ndim)(*shape)
        address = ggml.call("new_tensor", self._context, code, array.ndim, sizes)
        tensor = ctypes.cast(address, ctypes.POINTER(ggml.Tensor)).contents
        tensor.nb[: array.ndim] = array.strides[::-1]
        tensor.data = array.ctypes.data
        return address

    def _set_result(self, address: c_void_p) -> None:
        tensor = ctypes.cast(address, ctypes.POINTER(ggml.Tensor)).contents
        self._result = np.empty(tensor.ne[::-1], np.float32)
        tensor.data = self._result.ctypes.data
        ggml.call("build_forward_expand", self._graph, address)
