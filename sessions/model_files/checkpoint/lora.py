"""Reads PEFT adapter folders, and checks for plain LoRA, which runtimes can apply without PEFT."""

import re
from pathlib import Path

from sessions.errors import StartError
from sessions.model_files.checkpoint.files import Json, UnsupportedFeature, read_json

_TENSOR_NAME = re.compile(
    r"base_model\.model\.(?P<module>model\.layers\.\d+\.(?:self_attn\.[qkvo]|mlp\.(?:gate|up|down))"
    r"_proj)\.lora_(?P<half>[AB])\.weight"
)
# Options that the runtimes apply, or that do not affect inference. PEFT keeps gaining
# variants, so an adapter that enables any other option is unsupported.
_HANDLED_OPTIONS = frozenset(
    {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
    | {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
    | {"auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"}
    | {"lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"}
)
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    # PiSSA and other initialisations alter the base model's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


def peft_config(folder: Path) -> Json:
    if not (folder / "adapter_config.json").exists():
        raise StartError(
            f"{folder} has no adapter_config.json. "
            "Give --lora a PEFT folder, or under llama.cpp a GGUF adapter."
        )
    return read_json(folder / "adapter_config.json")


def plain_config(folder: Path) -> Json:
    """Read adapter_config.json, or raise `UnsupportedFeature` if it is not plain LoRA."""
    config = peft_config(folder)
    # Check peft_type first, since it is the clearest reason to report.
    for option, value in sorted(config.items(), key=lambda item: item[0] != "peft_type"):
        is_supported = option in _HANDLED_OPTIONS or value in _SUPPORTED_VALUES.get(option, ())
        if value and not is_supported:
            raise UnsupportedFeature(f"it sets {option} to {value}")
    return config


def weights_file(folder: Path) -> Path:
    file = folder / "adapter_model.safetensors"
    if not file.exists() and file.with_suffix(".bin").exists():
        raise UnsupportedFeature(
            f"its weights are a pickle, which can run code, and not {file.name}"
        )
    return file


def module_and_half(tensor_name: str) -> tuple[str, str]:
    """Split a LoRA tensor's name into its module and matrix: `model.layers.0.mlp.up_proj`, `A`."""
    if not (match := _TENSOR_NAME.fullmatch(tensor_name)):
        raise UnsupportedFeature(
            f"{tensor_name} is not a LoRA matrix of a Llama layer's projections"
        )
    return match["module"], match["half"]
