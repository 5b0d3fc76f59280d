"""Loads PEFT adapters into ExLlamaV2, refusing those that it would apply incorrectly."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from sessions.backends.torch_support import one_line
from sessions.errors import StartError
from sessions.model_files.checkpoint import lora
from sessions.model_files.checkpoint.files import UnsupportedFeature, explain_errors

# The projections whose output joins the residual stream.
_OUTPUTS = (".o_proj", ".down_proj")


def load_adapter(library: Any, model: Any, folder: Path, *, is_quantised: bool) -> Any:
    with explain_errors(folder, "apply {} on ExLlamaV2", "Merge it into its model instead."):
        config = lora.plain_config(folder)
        weights = lora.weights_file(folder)
        if config.get("rank_pattern") or config.get("alpha_pattern"):
            raise UnsupportedFeature("the library ignores rank_pattern and alpha_pattern")
        if model.config.arch.lm.residual_stream_fp32:
            raise UnsupportedFeature("the library takes no adapter for this architecture")
        try:
            with safe_open(weights, "pt") as file, tempfile.NamedTemporaryFile("w") as clean:
                modules = {lora.module_and_half(name)[0] for name in list(file.keys())}
                has_post_norm = model.config.arch.lm.keys["norm_1_post"]
                if is_quantised and has_post_norm and any(m.endswith(_OUTPUTS) for m in modules):
                    raise UnsupportedFeature(
                        "in a quantised model, the library adds o_proj's and down_proj's adapters "
                        "after the norm that should follow them"
                    )
                json.dump(config, clean)  # Rewritten, as the library fails on a BOM.
                clean.flush()
                adapter = library.ExLlamaV2Lora(model, clean.name, str(weights))
        except (KeyError, ValueError, OSError, SafetensorError) as error:
            raise StartError(
                f"Cannot load the adapter {folder}: {one_line(error).strip(' #')}. "
                "Use one that was trained on this model."
            ) from error
    for mlp in {module.rpartition(".")[0] for module in modules if ".mlp." in module}:
        _reorder_mlp_channels(model, adapter, mlp)
    _apply_residual_multiplier(adapter, model.config.scale_depth)
    return adapter


@torch.inference_mode()
def _apply_residual_multiplier(adapter: Any, multiplier: float) -> None:
    """The library applies Granite's and MiniCPM's multiplier to the model's own weights only."""
    for name, matrix in adapter.tensors.items():
        if name.removesuffix(".lora_B.weight").endswith(_OUTPUTS):
            matrix.mul_(multiplier)


@torch.inference_mode()
def _reorder_mlp_channels(model: Any, adapter: Any, mlp: str) -> None:
    """Permute an adapter's MLP channels as ExLlamaV2 permutes those of an EXL2 model.

    The library sorts the model's inner channels into `down_proj`'s order, but leaves adapters as
    they are.
    """
    key = f"{mlp}.down_proj.q_invperm"
    if key not in model.config.tensor_file_map or model.config.checkpoint_fused_mlp:
        return
    with safe_open(model.config.tensor_file_map[key], "pt") as file:
        order = file.get_tensor(key).argsort()
    # The matrices are transposed. Change them in place, because the kernels keep their addresses.
    for name, axis in (("gate_proj.lora_B", 1), ("up_proj.lora_B", 1), ("down_proj.lora_A", 0)):
        if (matrix := adapter.tensors.get(f"{mlp}.{name}.weight")) is not None:
            matrix.copy_(matrix.index_select(axis, order.to(matrix.device)))
