"""Estimates a model's memory on ExLlamaV2 from its configuration, without its weights."""

from pathlib import Path

from sessions.backends.base import choose_cache
from sessions.backends.capacity import Capacity, context_length
from sessions.backends.exllama.config import supported_config
from sessions.backends.footprint import Footprint, kv_values_per_token
from sessions.config.settings import ModelSettings
from sessions.model_files.checkpoint.files import InvalidFile, UnsupportedModel, count

# Bytes for each cached value. A quantised cache has an FP16 scale for every 32 values.
_CACHE_SIZES = {"f16": 2.0, "q8": 1 + 2 / 32, "q6": 0.75 + 2 / 32, "q4": 0.5 + 2 / 32}


def estimate(folder: Path, settings: ModelSettings, stored_bytes: int | None) -> Footprint:
    """`stored_bytes` is the size of the weight files, which are loaded as they are."""
    config = supported_config(folder)
    config = config.get("text_config") or config
    try:
        values = count(config, "num_hidden_layers") * kv_values_per_token(config)
    except InvalidFile:
        raise UnsupportedModel("Its config.json has other names for the sizes.") from None
    value_size = choose_cache(settings, _CACHE_SIZES, "ExLlamaV2")
    context = context_length(settings, config.get("max_position_embeddings") or 0)
    return Footprint(
        capacity=Capacity.separate(context, settings.slots),
        sliding_window=config.get("sliding_window") or 0,
        weights=stored_bytes,
        # Sliding-window layers also keep every token.
        kv_cache=round(values * value_size * context * settings.slots),
        not_counted="activations",
    )
