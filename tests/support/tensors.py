"""Inputs for the CPU kernels. The gguf package, which shares no code with them, is the oracle."""

import gguf
import numpy as np

from sessions.backends.llama_cpp.kernels.ops import block_type

THREADS = (1, 2, 3, 5, 8)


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


def block_size(type_name):
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]][0]


def random_blocks(random, type_name, *shape):
    """Random bits, which cover every quant and group scale, but for the block's own scales."""
    blocks = np.empty(shape, block_type(type_name))
    bits = blocks[type_name]
    bits[...] = random.integers(0, 256, bits.shape)
    if type_name == "MXFP4":
        bits[..., 0] = random.integers(118, 124, shape)
        return blocks
    for offset in {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}.get(type_name, (0,)):
        scales = random.normal(0, 0.01, (*shape, 1)).astype(np.float16)
        bits[..., offset : offset + 2] = scales.view(np.uint8)
    return blocks


def dequantised(blocks):
    [type_name] = blocks.dtype.names
    rows = blocks[type_name].reshape(*blocks.shape[:-1], -1)
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[type_name]).astype(np.float64)
