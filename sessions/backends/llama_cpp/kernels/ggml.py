"""The parts of ggml's C interface that the kernels' compiler and their self-check share."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

from sessions.backends.llama_cpp.kernels.build import ggml_library


class Tensor(ctypes.Structure):
    """`ggml_tensor`."""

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
        ("name", ctypes.c_char * 64),
        ("extra", c_void_p),
    )


class ComputeParams(ctypes.Structure):
    """`ggml_compute_params`, from ggml-cpu-impl.h."""

    _fields_ = (
        ("ith", c_int),
        ("nth", c_int),
        ("wsize", c_size_t),
        ("wdata", c_void_p),
        ("threadpool", c_void_p),
        ("use_ref", c_bool),
    )


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(ggml_library("cpu")))


def call(name: str, *arguments: Any) -> c_void_p:
    """Call `ggml_NAME`, which returns a pointer or nothing."""
    function = _library()[f"ggml_{name}"]
    function.restype = c_void_p
    return c_void_p(function(*arguments))


@cache
def op_code(name: str) -> int:
    """The value of `GGML_OP_NAME`."""
    code = 0
    while ctypes.cast(call("op_name", code), c_char_p).value != name.encode():
        code += 1
    return code
