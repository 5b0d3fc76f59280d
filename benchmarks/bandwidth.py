"""Memory bandwidth, which limits one stream: each token reads all weights and the KV cache."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from sessions.backends.hardware import usable_cores
from sessions.backends.llama_cpp import library
from sessions.backends.llama_cpp.tokenizer import LlamaTokenizer

_BUFFER_BYTES = 2**30  # Far more than any CPU cache holds.
_F16_BYTES = 2


def bytes_per_second() -> float:
    """The best of several passes in which all cores read through one buffer."""
    parts = np.array_split(np.ones(_BUFFER_BYTES // 8, np.uint64), usable_cores())
    seconds = []
    with ThreadPoolExecutor(len(parts)) as pool:
        for _ in range(10):
            began = time.perf_counter()
            list(pool.map(np.max, parts))  # NumPy vectorises this, and releases the GIL.
            seconds.append(time.perf_counter() - began)
    return _BUFFER_BYTES / min(seconds)


def bytes_per_token(model: Path, context_tokens: int) -> float:
    """What decoding one token must read, for a dense model with tied embeddings."""
    tokenizer = LlamaTokenizer(model)
    layers, kv_heads, head_size = (
        library.architecture_number(tokenizer.model, key)
        for key in ("block_count", "attention.head_count_kv", "rope.dimension_count")
    )
    keys_and_values = 2 * layers * kv_heads * head_size * _F16_BYTES
    return model.stat().st_size + keys_and_values * context_tokens
