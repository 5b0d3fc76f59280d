"""The model families that the converter supports. Each is a Llama with a few differences."""

from dataclasses import dataclass

from sessions.model_files.checkpoint.files import Json


@dataclass(frozen=True, kw_only=True)
class Family:
    """How a family's layers differ from Llama's, and what llama.cpp's code for it can do."""

    gguf_architecture: str
    defaults: Json
    """transformers' defaults for fields that config.json omits."""
    rope_theta: float = 10000.0
    """The default RoPE base frequency."""
    rope_kinds: tuple[str, ...] = ("default", "linear")
    rope_pairs_neighbours: bool = False
    """Whether llama.cpp rotates neighbouring rows together, so that Q and K must be reordered."""
    nope_interval: int = 0
    """llama.cpp skips RoPE in every nth layer, whatever the file says. 0: in no layer."""
    qkv_biases: bool = False
    qk_norms: bool = False
    any_head_size: bool = True
    """False if llama.cpp needs the heads to add up to the hidden size."""


def _llama(defaults: Json) -> Family:
    return Family(
        gguf_architecture="llama",
        defaults=defaults,
        rope_kinds=("default", "linear", "llama3"),
        rope_pairs_neighbours=True,
    )


_QWEN_DEFAULTS: Json = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
}

# By the class name in config.json's `architectures`.
FAMILIES = {
    "LlamaForCausalLM": _llama({"model_type": "llama", "max_position_embeddings": 2048}),
    "MistralForCausalLM": _llama(
        {
            "model_type": "mistral",
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
        }
    ),
    "Qwen2ForCausalLM": Family(
        gguf_architecture="qwen2",
        defaults={"model_type": "qwen2", **_QWEN_DEFAULTS},
        qkv_biases=True,
        any_head_size=False,
    ),
    "Qwen3ForCausalLM": Family(
        gguf_architecture="qwen3",
        defaults={"model_type": "qwen3", "head_dim": 128, **_QWEN_DEFAULTS},
        qk_norms=True,
    ),
    "SmolLM3ForCausalLM": Family(
        gguf_architecture="smollm3",
        defaults={
            "model_type": "smollm3",
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "tie_word_embeddings": True,
            "use_sliding_window": False,
            "no_rope_layer_interval": 4,
        },
        rope_theta=2_000_000.0,
        rope_pairs_neighbours=True,
        nope_interval=4,
    ),
}

BY_GGUF_ARCHITECTURE = {family.gguf_architecture: family for family in FAMILIES.values()}
"""Families that share a GGUF architecture have the same layers, which is all an adapter needs."""
