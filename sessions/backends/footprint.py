"""The kind of cache that a model has, and the memory that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sessions.backends.capacity import Capacity
from sessions.model_files.checkpoint.files import Json, count


class Usage(NamedTuple):
    """The bytes that a loaded model takes."""

    ram: int = 0
    video: int = 0
    uses_cpu: bool = True
    """Whether the CPU runs any of its layers or experts."""

    def plus(self, other: "Usage") -> "Usage":
        return Usage(
            self.ram + other.ram, self.video + other.video, self.uses_cpu or other.uses_cpu
        )


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What a back end would allocate for a model. Sizes are in bytes, over all devices."""

    capacity: Capacity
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
    placement: Sequence[str] = ()
    """A line for each device, if the back end plans that."""
    ram: int = 0
    """The part of `total` that is not on a card."""

    @property
    def total(self) -> int:
        return (self.weights or 0) + (self.kv_cache or 0) + self.compute

    @property
    def cache_kind(self) -> str:
        if not self.has_attention:
            return "recurrent"
        attention = "full attention"
        if self.sliding_window:
            attention = f"sliding window of {self.sliding_window:,} tokens"
        return f"hybrid (recurrent and {attention})" if self.has_recurrent_state else attention


def size_text(size: int | None) -> str:
    if size is None:
        return "not counted"
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def ram_warning(needed: int, free: int) -> str | None:
    if needed <= free:
        return None
    return (
        f"The model needs {size_text(needed)} of RAM, and only {size_text(free)} is free. It will "
        "be very slow, or fail. Lower --length, or choose a smaller model or quantisation."
    )


def kv_values_per_token(config: Json) -> int:
    """The number of keys' and values' components that one attention layer caches for a token."""
    heads = count(config, "num_attention_heads")
    head_size = count(config, "head_dim", count(config, "hidden_size") // heads)
    return 2 * count(config, "num_key_value_heads", heads) * head_size
