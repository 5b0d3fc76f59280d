"""Estimates a model's memory on Transformers from its configuration, without its weights."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.cache_utils import get_layer_types_and_kwargs

from sessions.backends.capacity import Capacity, context_length
from sessions.backends.footprint import Footprint, kv_values_per_token
from sessions.backends.transformers import loading
from sessions.config.settings import ModelSettings
from sessions.model_files.checkpoint.files import UnsupportedModel, explain_errors

# Bytes for each weight of a linear layer. NF4 has a float32 scale for every 64 weights.
_QUANTISED_SIZES = {"nf4": 0.5 + 4 / 64, "int8": 1.0}
# transformers' layer types.
_WITHOUT_ATTENTION = ("conv", "linear_attention", "dummy")
_WITH_RECURRENT_STATE = ("conv", "linear_attention", "hybrid", "hybrid_sliding")
_ATTENTION_FIELDS = (
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "kv_lora_rank",
)


def estimate(folder: Path, settings: ModelSettings, stored_bytes: int | None) -> Footprint:
    """`stored_bytes` is the size of the weight files, which a quantised checkpoint keeps."""
    device = loading.choose_device(settings)
    model = _model_without_weights(folder, settings)
    config = model.config.get_text_config()
    if not hasattr(config, "num_hidden_layers"):
        raise UnsupportedModel("Its config.json does not state the number of layers.")
    value_size = 2 if device == "cuda" else 4
    weights = stored_bytes
    if not getattr(model.config, "quantization_config", None):
        quantize = loading.choose_quantisation(folder, settings, device)
        weights = _weight_bytes(model, value_size, quantize)

    layer_types, layer_options = get_layer_types_and_kwargs(config)
    attention_layers = []
    has_recurrent_state = False
    for kind, layer in zip(layer_types, config.per_layer_config, strict=False):
        sizes = {name: getattr(layer, name, None) for name in _ATTENTION_FIELDS}
        # RWKV and xLSTM state no layer types, and have no attention heads.
        if kind in _WITH_RECURRENT_STATE or not sizes["num_attention_heads"]:
            has_recurrent_state = True
        if kind not in _WITHOUT_ATTENTION and sizes["num_attention_heads"]:
            attention_layers.append(sizes)
    with explain_errors(folder):
        values = sum(map(kv_values_per_token, attention_layers))
    # Whether latent attention's cache stays compressed is decided only by the start-up check.
    is_latent = any(sizes["kv_lora_rank"] for sizes in attention_layers)
    context = context_length(settings, loading.trained_context(config))
    kv_cache = values * value_size * context * settings.slots
    return Footprint(
        capacity=Capacity.separate(context, settings.slots),
        has_attention=bool(attention_layers),
        has_recurrent_state=has_recurrent_state,
        sliding_window=max(options.get("sliding_window") or 0 for options in layer_options),
        weights=weights,
        kv_cache=None if is_latent else kv_cache,
        ram=0 if device == "cuda" else (weights or 0) + kv_cache,
        not_counted="activations and recurrent state" if has_recurrent_state else "activations",
    )


def _model_without_weights(folder: Path, settings: ModelSettings) -> Any:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=settings.remote)
        with torch.device("meta"):
            return loading.model_class(config).from_config(
                config, trust_remote_code=settings.remote
            )
    except Exception as error:  # The library's errors share no base class.
        raise loading.load_error(folder, error) from error


def _weight_bytes(model: Any, value_size: int, quantize: str) -> int:
    size: float = sum(weight.numel() for weight in model.parameters()) * value_size
    if quantize in _QUANTISED_SIZES:
        output = model.get_output_embeddings()
        for module in model.modules():
            if isinstance(module, torch.nn.Linear) and module is not output:
                size -= module.weight.numel() * (value_size - _QUANTISED_SIZES[quantize])
    return round(size)
