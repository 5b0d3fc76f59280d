"""Weights whose MTP head agrees with its model at a chosen rate, with no training.

The model's next token is mostly a random function of its last token's embedding, which the head
passes straight to the same output matrix. The layers add some `noise` that depends on the context.
The head cannot know that part, so more noise means fewer accepted guesses. The head adds noise of
its own from the hidden state that it is given, so a wrong hidden state changes its guesses.
"""

import zlib
from functools import cache

import gguf
import numpy as np

from sessions.backends.llama_cpp.kernels.ops import quantised

_ADDS_TO_RESIDUAL = ("attn_output", "ssm_out", "ffn_down")
_LOGIT_SPREAD = 10  # Makes the model about as sure of its next token as a trained one is.
_BLOCK, _POOL = 256, 2**14


def agreeing(shape, noise, four_bits=False):
    """The `matrices` for `write_gguf`. With `four_bits`, their types are those of Q4_K_M."""

    def matrices(name, dimensions):
        chance = np.random.default_rng(zlib.crc32(name.encode()))
        spread = dimensions[1] ** -0.5
        if "eh_proj" in name:
            from_hidden = chance.standard_normal([shape.width] * 2) * noise / 2 / shape.width**0.5
            values = np.hstack([np.eye(shape.width), from_hidden]).astype(np.float32)
            return _as_blocks(quantised(values, "Q8_0"), "Q8_0")
        if any(part in name for part in _ADDS_TO_RESIDUAL):
            spread *= noise / shape.layers**0.5
        spread = {"token_embd.weight": 1, "output.weight": spread * _LOGIT_SPREAD}.get(name, spread)
        if not four_bits:
            return chance.standard_normal(dimensions, np.float32) * np.float32(spread), None
        kind = "Q6_K" if _has_more_bits(name) else "Q4_K"
        # Quantising billions of weights takes minutes, so the blocks are drawn from a pool.
        picks = chance.integers(_POOL, size=(dimensions[0], dimensions[1] // _BLOCK))
        return _as_blocks(_pool(kind, spread)[picks], kind)

    return matrices


def _has_more_bits(name):
    if name == "output.weight":
        return True
    is_sensitive = any(part in name for part in ("attn_v", "attn_qkv", "ffn_down"))
    return is_sensitive and int(name.split(".")[1]) % 2 == 0


@cache
def _pool(kind, spread):
    values = np.random.default_rng(0).standard_normal((_POOL, _BLOCK), np.float32)
    return quantised(values * np.float32(spread), kind)[:, 0]


def _as_blocks(blocks, kind):
    return blocks.view(np.uint8), gguf.GGMLQuantizationType[kind]
