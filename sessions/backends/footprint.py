"""The kind of cache that a model has, and the memory that it needs."""

from dataclasses import dataclass

from sessions.model_files.checkpoint.files import Json, count


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What a back end would allocate for a model. Sizes are in bytes, over all devices."""

    context: int
    """Tokens in each slot."""
    has_attention: bool = True
    has_recurrent_state: bool = False
    sliding_window: int = 0
    weights: int | None
    """None if the size cannot be known before the download."""
    kv_cache: int | None
    """For all slots. None if the size cannot be known before the model is loaded."""
    compute: int = 0
    """Buffers for a forward pass. 0 if the runtime does not state them in advance."""
    not_counted: str = ""
    """What else the runtime allocates."""

    @property
    def cache_kind(self) -> str:
        if not self.has_attention:
            return "recurrent"
        attention = "full attention"
        if self.sliding_window:
            attention = f"sliding window of {self.sliding_window:,} tokens"
        return f"hybrid (recurrent and {attention})" if self.has_recurrent_state else attention


def kv_values_per_token(config: Json) -> int:
    """The number of keys' and values' components that one attention layer caches for a token."""
    heads = count(config, "num_attention_heads")
    head_size = count(config, "head_dim", count(config, "hidden_size") // heads)
    return 2 * count(config, "num_key_value_heads", heads) * head_size
