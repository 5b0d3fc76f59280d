"""YaRN and LongRoPE for ExLlamaV2, with the same results as transformers.

The library derives both from `max_seq_len`, which is our context length and not the model's, and
ignores their optional parameters.
"""

import logging
import math
from typing import Any

import torch
from torch import Tensor

from sessions.model_files.checkpoint.files import Json

log = logging.getLogger(__name__)


class _Frequencies:
    """Replaces `get_rope_params` for the whole process. Each model's config has its own scaling."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __call__(self, device: Any, config: Any, base: float) -> tuple[Tensor, float]:
        frequencies, magnitude = self._original(device, config, base)
        rope = getattr(config, "sessions_rope", None)
        if not rope or base != config.rotary_embedding_base:  # Gemma 3's local layers are unscaled.
            return frequencies, magnitude
        if rope["rope_type"] == "yarn":
            return _yarn(frequencies, rope)
        return _longrope(frequencies, rope, config.max_seq_len)


def configure(module: Any, config: Any, rope: Json) -> None:
    """Prepare `exllamav2.rope` and a model's config. `rope` is from `supported_config`."""
    if rope["rope_type"] not in ("yarn", "longrope"):
        return
    if not isinstance(module.get_rope_params, _Frequencies):
        module.get_rope_params = _Frequencies(module.get_rope_params)
    config.alt_rope_method = None
    config.sessions_rope = rope
    original = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "longrope" and config.max_seq_len > original:
        log.warning(
            "With --length above %d, LongRoPE's long factors apply to short conversations too.",
            original,
        )


def _yarn(frequencies: Tensor, rope: Json) -> tuple[Tensor, float]:
    """Keep the fast frequencies, divide the slow ones by the factor, and blend those between."""
    factor = rope["factor"]
    decay = math.log(float(frequencies[0]) / float(frequencies[1]))

    def index_with(turns: float) -> float:
        return math.log(rope["original_max_position_embeddings"] / (math.tau * turns)) / decay

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = index_with(rope.get("beta_fast") or 32), index_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)
    indices = torch.arange(len(frequencies), device=frequencies.device)
    share = ((indices - first) / (last - first or 0.001)).clamp(0, 1)
    default = magnitude(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        default = magnitude(rope["mscale"]) / magnitude(rope["mscale_all_dim"])
    return frequencies.lerp(frequencies / factor, share), rope.get("attention_factor") or default


def _longrope(frequencies: Tensor, rope: Json, context: int) -> tuple[Tensor, float]:
    """The context length chooses the factors, as changing them later would void the KV cache."""
    original = rope["original_max_position_embeddings"]
    divisors = frequencies.new_tensor(rope["long_factor" if context > original else "short_factor"])
    default = math.sqrt(1 + math.log(max(rope["factor"], 1), original))
    return frequencies / divisors, rope.get("attention_factor") or default
