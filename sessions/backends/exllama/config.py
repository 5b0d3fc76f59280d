"""Checks that ExLlamaV2 supports a checkpoint, and rewrites config.json into the form it reads."""

import json
from pathlib import Path

from sessions.model_files.checkpoint.files import (
    Json,
    UnsupportedFeature,
    count,
    explain_errors,
    quantisation,
    read_json,
    stated_rope,
)

QUANTISATIONS = ("exl2", "gptq")

# The architectures of release 0.3.2, except Cohere2: it wrongly applies RoPE to its global layers.
# The library loads any other architecture as Llama, with a warning and wrong results.
_CAUSAL = (
    "Cohere Dbrx Gemma Gemma2 Gemmoe Glm4 GPTBigCode Granite Index InternLM2 Llama MiniCPM "
    "Mistral Mixtral Orion Phi3 Qwen2 Qwen3 Qwen3Moe Starcoder2 Yi"
)
_ARCHITECTURES = {
    *(f"{name}ForCausalLM" for name in _CAUSAL.split()),
    *(f"{name}ForConditionalGeneration" for name in ("Gemma3", "Llava", "Mistral3")),
    "GPT2LMHeadModel",
}
_WITH_MLP_BIASES = ("GPT2LMHeadModel", "GPTBigCodeForCausalLM", "Starcoder2ForCausalLM")
# Published checkpoints leave out what equals transformers' defaults. The library has others.
_GEMMA3_DEFAULTS = {"max_position_embeddings": 131072, "sliding_window": 4096}
_ROPE_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "su")


def supported_config(folder: Path) -> Json:
    """Return config.json with the RoPE fields that ExLlamaV2 reads, or raise `UnsupportedModel`."""
    with explain_errors(folder, "run {} on ExLlamaV2", "Try --backend transformers."):
        config = read_json(folder / "config.json")
        names = config.get("architectures") or ["not named"]
        if len(names) != 1 or names[0] not in _ARCHITECTURES:
            raise UnsupportedFeature(f"it does not know the architecture {', '.join(names)}")
        if (method := quantisation(folder, config)) not in (None, *QUANTISATIONS):
            raise UnsupportedFeature(f"it does not know the quantisation {method}")
        text = config.get("text_config") or config
        if names == ["Gemma3ForConditionalGeneration"]:
            text |= _GEMMA3_DEFAULTS | text
        if "norm_epsilon" in config:  # StarCoder2's, which the library reads under another name.
            config["layer_norm_epsilon"] = config["norm_epsilon"]
        rope = stated_rope(text)
        # The library has its own values for the sliding-window layers.
        rope |= rope.pop("full_attention", None) or {}
        if rope["rope_type"] not in _ROPE_KINDS:
            raise UnsupportedFeature(f"it does not know the RoPE kind {rope['rope_type']}")
        rope.pop("type", None)
        if rope["rope_type"] in ("yarn", "longrope", "su"):
            _complete_scaling(rope, text)
        top_level = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
        config |= {key: rope[key] for key in top_level if rope.get(key)}
        if text.get("use_sliding_window") and "max_window_layers" in text:
            raise UnsupportedFeature("it does not know a sliding window in the upper layers only")
        if text.get("use_sliding_window") is False:
            text["sliding_window"] = None
    with explain_errors(folder, "run {} on ExLlamaV2", "Use a GGUF or unquantised copy of it."):
        _check_quantisation(folder, config, method)
    return config | {"rope_scaling": rope}


def _check_quantisation(folder: Path, config: Json, method: str | None) -> None:
    if method == "gptq":
        stated = config.get("quantization_config") or read_json(folder / "quantize_config.json")
        if (bits := stated.get("bits", 4)) != 4:
            raise UnsupportedFeature(f"it reads only 4-bit GPTQ, and this is {bits}-bit")
    has_mlp_biases = config.get("mlp_bias") or config["architectures"][0] in _WITH_MLP_BIASES
    if method == "exl2" and has_mlp_biases:
        raise UnsupportedFeature("it reorders the channels of an EXL2 MLP, but not their biases")


def _complete_scaling(rope: Json, text: Json) -> None:
    """Fill in the parameters of YaRN or LongRoPE that config.json may leave out."""
    if "long_factor" in rope:  # Early Phi-3 checkpoints call it su or yarn.
        rope["rope_type"] = "longrope"
    key = "original_max_position_embeddings"
    longest = count(text, "max_position_embeddings")
    rope[key] = text.get(key) or rope.get(key) or longest
    rope["factor"] = rope.get("factor") or longest / rope[key]
    if rope["rope_type"] == "longrope":
        # By default, stay within the length for which the short factors are right.
        text["max_position_embeddings"] = rope[key]


def stage(folder: Path, config: Json, scratch: Path) -> None:
    """Fill `scratch` with links to the checkpoint and a new config.json for the library."""
    for file in folder.iterdir():
        if file.name != "config.json":
            (scratch / file.name).symlink_to(file.absolute())
    (scratch / "config.json").write_text(json.dumps(config))
