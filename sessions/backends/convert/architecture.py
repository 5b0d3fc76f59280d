"""Maps a checkpoint's config.json to GGUF metadata and tensor names."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sessions.backends.convert.families import FAMILIES, Family
from sessions.backends.convert.weights import Block
from sessions.backends.convert.writer import Metadata
from sessions.model_files.checkpoint.files import (
    InvalidFile,
    Json,
    UnsupportedFeature,
    count,
    positive,
    stated_rope,
)

_UNSUPPORTED_FEATURES = {
    "auto_map": "it brings its own code",
    "quantization_config": "it is already quantised",
    "attention_bias": "its attention has biases",
    "mlp_bias": "its feed-forward layers have biases",
    "rope_interleaved": "its rotary pairs are interleaved",
    "transformers_weights": "it names its own weights file",
    "per_layer_config": "its layers differ from each other",
}


class Weight(NamedTuple):
    """A weight's GGUF name and shape. `reordered` marks those whose rows RoPE needs reordered."""

    gguf_name: str
    shape: tuple[int, ...]
    reordered: bool = False


@dataclass(frozen=True, kw_only=True)
class Dimensions:
    """The sizes that determine the shapes of a model's weights."""

    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int


def layer_weights(family: Family, size: Dimensions, layer: int) -> dict[str, Weight]:
    """The weights of one layer, keyed by their tensor names in a checkpoint."""
    width = size.width
    inner = size.feed_forward
    queries = size.heads * size.head_size
    keys = size.kv_heads * size.head_size
    reordered = family.rope_pairs_neighbours
    weights = {
        "input_layernorm.weight": Weight("attn_norm.weight", (width,)),
        "self_attn.q_proj.weight": Weight("attn_q.weight", (queries, width), reordered),
        "self_attn.k_proj.weight": Weight("attn_k.weight", (keys, width), reordered),
        "self_attn.v_proj.weight": Weight("attn_v.weight", (keys, width)),
        "self_attn.o_proj.weight": Weight("attn_output.weight", (width, queries)),
        "post_attention_layernorm.weight": Weight("ffn_norm.weight", (width,)),
        "mlp.gate_proj.weight": Weight("ffn_gate.weight", (inner, width)),
        "mlp.up_proj.weight": Weight("ffn_up.weight", (inner, width)),
        "mlp.down_proj.weight": Weight("ffn_down.weight", (width, inner)),
    }
    if family.qkv_biases:
        weights["self_attn.q_proj.bias"] = Weight("attn_q.bias", (queries,), reordered)
        weights["self_attn.k_proj.bias"] = Weight("attn_k.bias", (keys,), reordered)
        weights["self_attn.v_proj.bias"] = Weight("attn_v.bias", (keys,))
    if family.qk_norms:
        head = (size.head_size,)
        weights["self_attn.q_norm.weight"] = Weight("attn_q_norm.weight", head, reordered)
        weights["self_attn.k_norm.weight"] = Weight("attn_k_norm.weight", head, reordered)
    return {
        f"model.layers.{layer}.{name}": weight._replace(gguf_name=f"blk.{layer}.{weight.gguf_name}")
        for name, weight in weights.items()
    }


class Architecture:
    """The GGUF metadata and expected weights for a supported config.json."""

    def __init__(self, config: Json) -> None:
        self.family = family = _family(config)
        config = family.defaults | config
        _check_supported(config, family)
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
        if not family.any_head_size and size.heads * size.head_size != size.width:
            raise UnsupportedFeature("its heads do not add up to its hidden size (head_dim)")
        if family.nope_interval:
            _check_nope_layers(config, size.layers, family.nope_interval)
        self.vocabulary_size = count(config, "vocab_size")
        self.tied = bool(config.get("tie_word_embeddings"))
        rope = _rope(config, family)
        values: Metadata = {
            "vocab_size": self.vocabulary_size,
            "context_length": count(config, "max_position_embeddings"),
            "block_count": size.layers,
            "embedding_length": size.width,
            "feed_forward_length": size.feed_forward,
            "attention.head_count": size.heads,
            "attention.head_count_kv": size.kv_heads,
            "attention.key_length": size.head_size,
            "attention.value_length": size.head_size,
            "attention.layer_norm_rms_epsilon": positive(config, "rms_norm_eps", 1e-6),
            "rope.dimension_count": size.head_size,
            "rope.freq_base": positive(rope, "rope_theta"),
        }
        if rope["rope_type"] == "linear":
            values["rope.scaling.type"] = "linear"
            values["rope.scaling.factor"] = positive(rope, "factor")
        self.metadata = {f"{family.gguf_architecture}.{k}": value for k, value in values.items()}
        llama3 = rope["rope_type"] == "llama3"
        self.rope_divisors = _llama3_divisors(rope, size.head_size) if llama3 else None

    def weights(self) -> dict[str, Weight]:
        """All weights, keyed by their tensor names in a checkpoint."""
        size = self.dimensions
        table = (self.vocabulary_size, size.width)
        weights = {"model.embed_tokens.weight": Weight("token_embd.weight", table)}
        for layer in range(size.layers):
            weights |= layer_weights(self.family, size, layer)
        weights["model.norm.weight"] = Weight("output_norm.weight", (size.width,))
        weights["lm_head.weight"] = Weight("output.weight", table)
        return weights


def _family(config: Json) -> Family:
    names = config.get("architectures") or ["not named"]
    if len(names) != 1 or names[0] not in FAMILIES:
        raise UnsupportedFeature(
            f"its architecture is {', '.join(names)}, not one of {', '.join(FAMILIES)}"
        )
    return FAMILIES[names[0]]


def _check_supported(config: Json, family: Family) -> None:
    if config["model_type"] != family.defaults["model_type"]:
        raise UnsupportedFeature(
            f"its model_type is {config['model_type']}, not {family.defaults['model_type']}"
        )
    for key, reason in _UNSUPPORTED_FEATURES.items():
        if config.get(key):
            raise UnsupportedFeature(f"{reason} ({key})")
    if config.get("hidden_act", "silu") != "silu":
        raise UnsupportedFeature(f"its activation is {config['hidden_act']}, not silu")
    context = count(config, "max_position_embeddings")
    # Some families state a window and switch it off. The others ignore the switch.
    is_switched_off = "use_sliding_window" in family.defaults and not config["use_sliding_window"]
    has_window = config.get("sliding_window") and not is_switched_off
    if has_window and positive(config, "sliding_window") < context:
        raise UnsupportedFeature("its attention has a sliding window")
    if set(config.get("layer_types") or ()) - {"full_attention"} or not config.get("is_causal", 1):
        raise UnsupportedFeature("its attention is not plain causal attention in every layer")


def _check_nope_layers(config: Json, layers: int, interval: int) -> None:
    """Check that the layers without RoPE are those in which llama.cpp skips it."""

    def all_but_every(nth: int) -> list[int]:
        return [int((layer + 1) % nth != 0) for layer in range(layers)]

    uses_rope = config.get("no_rope_layers")  # Despite its name, 1 marks a layer with RoPE.
    if uses_rope is None:
        uses_rope = all_but_every(count(config, "no_rope_layer_interval"))
    if uses_rope[:layers] != all_but_every(interval):
        raise UnsupportedFeature(f"it does not skip RoPE in exactly every {interval}th layer")


def _rope(config: Json, family: Family) -> Json:
    stated = stated_rope(config)
    if any(isinstance(value, dict) for value in stated.values()):
        raise UnsupportedFeature("its RoPE differs from layer to layer")
    rope: Json = {
        "rope_theta": family.rope_theta,
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config["max_position_embeddings"],
        **stated,
    }
    if original := config.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = original
    if rope["rope_type"] not in family.rope_kinds:
        raise UnsupportedFeature(
            f"its RoPE is {rope['rope_type']}, not one of {', '.join(family.rope_kinds)}"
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
