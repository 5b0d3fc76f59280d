"""Maps a Llama or Mistral config.json to GGUF metadata and tensor names."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sessions.backends.checkpoint.files import (
    InvalidFile,
    Json,
    UnsupportedFeature,
    count,
    positive,
    stated_rope,
)
from sessions.backends.convert.weights import Block
from sessions.backends.convert.writer import Metadata

# The supported architectures, with transformers' defaults for fields that config.json omits.
_DEFAULTS: dict[str, Json] = {
    "LlamaForCausalLM": {"model_type": "llama", "max_position_embeddings": 2048},
    "MistralForCausalLM": {
        "model_type": "mistral",
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
}
_UNSUPPORTED_FEATURES = {
    "auto_map": "it brings its own code",
    "quantization_config": "it is already quantised",
    "attention_bias": "its attention has biases",
    "mlp_bias": "its feed-forward layers have biases",
    "rope_interleaved": "its rotary pairs are interleaved",
    "transformers_weights": "it names its own weights file",
    "per_layer_config": "its layers differ from each other",
}
_ROPE_KINDS = ("default", "linear", "llama3")


class Weight(NamedTuple):
    """A weight's GGUF name and shape. `rotary` marks those whose rows RoPE applies to."""

    gguf_name: str
    shape: tuple[int, ...]
    rotary: bool = False


@dataclass(frozen=True, kw_only=True)
class Dimensions:
    """The sizes that determine the shapes of a Llama model's weights."""

    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        """The weights of one layer, keyed by their module names in transformers."""
        width = self.width
        inner = self.feed_forward
        queries = self.heads * self.head_size
        keys = self.kv_heads * self.head_size
        weights = {
            "input_layernorm": Weight("attn_norm", (width,)),
            "self_attn.q_proj": Weight("attn_q", (queries, width), rotary=True),
            "self_attn.k_proj": Weight("attn_k", (keys, width), rotary=True),
            "self_attn.v_proj": Weight("attn_v", (keys, width)),
            "self_attn.o_proj": Weight("attn_output", (width, queries)),
            "post_attention_layernorm": Weight("ffn_norm", (width,)),
            "mlp.gate_proj": Weight("ffn_gate", (inner, width)),
            "mlp.up_proj": Weight("ffn_up", (inner, width)),
            "mlp.down_proj": Weight("ffn_down", (width, inner)),
        }
        return {
            f"model.layers.{layer}.{module}": Weight(f"blk.{layer}.{name}.weight", shape, rotary)
            for module, (name, shape, rotary) in weights.items()
        }


class Architecture:
    """The GGUF metadata and expected weights for a supported config.json."""

    def __init__(self, config: Json) -> None:
        config = _check_supported(config)
        width, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
        self.dimensions = size = Dimensions(
            layers=count(config, "num_hidden_layers"),
            width=width,
            feed_forward=count(config, "intermediate_size"),
            heads=heads,
            kv_heads=count(config, "num_key_value_heads", heads),
            head_size=count(config, "head_dim", width // heads),
        )
        if size.heads % size.kv_heads or size.head_size % 2:
            raise InvalidFile("config.json gives heads that do not divide evenly")
        if size.layers > 512:
            raise UnsupportedFeature(f"it has {size.layers} layers, more than llama.cpp takes")
        self.vocabulary_size = count(config, "vocab_size")
        self.tied = bool(config.get("tie_word_embeddings"))
        rope = _rope(config)
        self.metadata: Metadata = {
            "llama.vocab_size": self.vocabulary_size,
            "llama.context_length": count(config, "max_position_embeddings"),
            "llama.block_count": size.layers,
            "llama.embedding_length": size.width,
            "llama.feed_forward_length": size.feed_forward,
            "llama.attention.head_count": size.heads,
            "llama.attention.head_count_kv": size.kv_heads,
            "llama.attention.key_length": size.head_size,
            "llama.attention.value_length": size.head_size,
            "llama.attention.layer_norm_rms_epsilon": positive(config, "rms_norm_eps", 1e-6),
            "llama.rope.dimension_count": size.head_size,
            "llama.rope.freq_base": positive(rope, "rope_theta"),
        }
        if rope["rope_type"] == "linear":
            self.metadata["llama.rope.scaling.type"] = "linear"
            self.metadata["llama.rope.scaling.factor"] = positive(rope, "factor")
        llama3 = rope["rope_type"] == "llama3"
        self.rope_divisors = _llama3_divisors(rope, size.head_size) if llama3 else None

    def weights(self) -> dict[str, Weight]:
        """All weights, keyed by their tensor names in a checkpoint."""
        size = self.dimensions
        table = (self.vocabulary_size, size.width)
        weights = {"model.embed_tokens": Weight("token_embd.weight", table)}
        for layer in range(size.layers):
            weights |= size.layer_weights(layer)
        weights["model.norm"] = Weight("output_norm.weight", (size.width,))
        weights["lm_head"] = Weight("output.weight", table)
        return {f"{module}.weight": weight for module, weight in weights.items()}


def _check_supported(config: Json) -> Json:
    """Return the configuration with its defaults filled in, or raise `UnsupportedFeature`."""
    names = config.get("architectures") or ["not named"]
    defaults = _DEFAULTS.get(names[0]) if len(names) == 1 else None
    if not defaults:
        raise UnsupportedFeature(
            f"its architecture is {', '.join(names)}, not {' or '.join(_DEFAULTS)}"
        )
    config = defaults | config
    if config["model_type"] != defaults["model_type"]:
        raise UnsupportedFeature(
            f"its model_type is {config['model_type']}, not {defaults['model_type']}"
        )
    for key, reason in _UNSUPPORTED_FEATURES.items():
        if config.get(key):
            raise UnsupportedFeature(f"{reason} ({key})")
    if config.get("hidden_act", "silu") != "silu":
        raise UnsupportedFeature(f"its activation is {config['hidden_act']}, not silu")
    context = count(config, "max_position_embeddings")
    if config.get("sliding_window") and positive(config, "sliding_window") < context:
        raise UnsupportedFeature("its attention has a sliding window")
    if set(config.get("layer_types") or ()) - {"full_attention"} or not config.get("is_causal", 1):
        raise UnsupportedFeature("its attention is not plain causal attention in every layer")
    return config


def _rope(config: Json) -> Json:
    stated = stated_rope(config)
    if any(isinstance(value, dict) for value in stated.values()):
        raise UnsupportedFeature("its RoPE differs from layer to layer")
    rope: Json = {
        "rope_theta": 10000.0,
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config["max_position_embeddings"],
        **stated,
    }
    if original := config.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = original
    if rope["rope_type"] not in _ROPE_KINDS:
        raise UnsupportedFeature(
            f"its RoPE is {rope['rope_type']}, not one of {', '.join(_ROPE_KINDS)}"
        )
    if rope["partial_rotary_factor"] not in (None, 1):
        raise UnsupportedFeature("it rotates only part of each head (partial_rotary_factor)")
    return rope


def _llama3_divisors(rope: Json, head_size: int) -> Block:
    """Llama 3's divisor for each RoPE frequency: 1 for high ones, up to `factor` for low ones."""
    low, high = positive(rope, "low_freq_factor"), positive(rope, "high_freq_factor")
    if high <= low:
        raise UnsupportedFeature(
            "its RoPE has a high_freq_factor that is not above its low_freq_factor"
        )
    frequencies = positive(rope, "rope_theta") ** -(np.arange(0, head_size, 2) / head_size)
    turns = positive(rope, "original_max_position_embeddings") * frequencies / (2 * np.pi)
    speeds = np.interp(turns, [low, high], [1 / positive(rope, "factor"), 1])
    return np.asarray(1 / speeds, np.float32)
