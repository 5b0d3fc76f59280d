"""Made-up cards that the real llama.cpp sees, and weightless files of large models."""

import ctypes
import os
import re
import subprocess
from contextlib import contextmanager
from functools import cache
from math import prod
from pathlib import Path

import gguf
import numpy as np

from benchmarks.llama_cpp_source import llama_cpp_source
from sessions.backends.llama_cpp import library
from sessions.hashing import digest
from sessions.plumbing.files import replacing
from tests.support import tiny_gguf
from tests.support.kernels import SHARED_BUILD
from tests.support.tiny_gguf import Shape

GIB = 2**30
_LARGE = {"heads": 32, "head_size": 128}
MODELS = {  # Each has about the sizes of a popular model at Q4_K_M.
    "8B": ("llama", Shape(layers=32, width=4096, feed_forward=14336, kv_heads=8, **_LARGE)),
    "32B": ("llama", Shape(layers=64, width=5120, feed_forward=27648, kv_heads=8, **_LARGE)),
    "30B mixture": (
        "llama",
        Shape(layers=48, width=2048, feed_forward=768, kv_heads=4, experts=128, **_LARGE),
    ),
    "27B sliding": (
        "gemma3",
        Shape(
            layers=62, width=5376, feed_forward=21504, kv_heads=16, sliding_window=1024, **_LARGE
        ),
    ),
    "27B hybrid": (
        "qwen35",
        Shape(
            layers=64,
            width=5120,
            feed_forward=17408,
            kv_heads=8,
            full_attention_interval=4,
            recurrent_heads=48,
            state_size=128,
            **_LARGE,
        ),
    ),
}


def compiled(name, *sources):
    """A library that is linked to the loaded llama.cpp."""
    library.initialise()
    root = llama_cpp_source()
    sources = [Path(__file__).with_name(f"{name}.cpp"), *(root / each for each in sources)]
    maps = Path("/proc/self/maps").read_text()
    loaded = sorted(set(re.findall(r" (/.*/lib(?:ggml|llama)[^/]*\.so[.\d]*)$", maps, re.M)))
    output = SHARED_BUILD.with_name(f"{name}-{digest(sources[0].read_bytes(), str(root))}.so")
    if not output.exists():
        output.parent.mkdir(exist_ok=True)
        folders = ("ggml/include", "ggml/src", "include", "common", "vendor")
        flags = ["-std=c++17", "-shared", "-fPIC", *(f"-I{root / each}" for each in folders)]
        with replacing(output) as partial:
            subprocess.run(["c++", *flags, *sources, *loaded, "-o", partial], check=True)
    return ctypes.CDLL(output, os.RTLD_LAZY)


@cache
def _library():
    cards = compiled("cards")
    cards.cards_used.restype = ctypes.c_size_t
    return cards


@contextmanager
def installed(*sizes, hidden=0):
    """Yields a function that gives the bytes in use on each card."""

    def install(sizes):
        array = (ctypes.c_size_t * len(sizes))(*map(int, sizes))
        _library().cards_install(ctypes.c_size_t(len(sizes)), array, ctypes.c_size_t(int(hidden)))

    install(sizes)
    try:
        yield lambda: [_library().cards_used(ctypes.c_size_t(n)) for n in range(len(sizes))]
    finally:
        install(())


def write_outline(path, architecture, shape):
    """A sparse file with the header of a model in Q4_K."""
    writer = gguf.GGUFWriter(path, architecture)
    tiny_gguf.add_hyperparameters(writer, architecture, shape)
    vocabulary = tiny_gguf.add_byte_tokenizer(writer)
    total = 0
    for name, dimensions in tiny_gguf.tensor_shapes(architecture, shape, vocabulary).items():
        is_matrix = len(dimensions) > 1 and dimensions[-1] % 256 == 0 and "gate_inp" not in name
        kind = gguf.GGMLQuantizationType["Q4_K" if is_matrix else "F32"]
        values, size = gguf.GGML_QUANT_SIZES[kind]
        size = prod(dimensions) // values * size
        writer.add_tensor_info(name, dimensions, np.dtype(np.float32), size, kind)
        total += size + 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + total)
    return path
