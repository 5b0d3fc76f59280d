"""Random models for the GPU benchmark. A forward pass takes as long as with trained weights."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.tiny import build_model, edit_json

_GROUP = 128


def small(folder: Path) -> Path:
    """250 million parameters in FP16."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 16}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    build_model(
        folder,
        dtype="float16",
        padding=31_000,
        initializer_range=0.02,
        max_position_embeddings=8192,
        **sizes,
        **heads,
    )
    return _fill_vocabulary(folder)


def large(folder: Path) -> Path:
    """The shape of Llama 3 8B in 4-bit GPTQ. It is written directly, as FP16 would take 16 GB."""
    hidden, inner, kv, layers, vocabulary = 4096, 14336, 1024, 32, 128256
    edit_json(
        build_model(folder, dtype="float16") / "config.json",
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        vocab_size=vocabulary,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=8192,
        quantization_config={"quant_method": "gptq", "bits": 4, "group_size": _GROUP},
    )
    projections = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (hidden, kv),
        "self_attn.v_proj": (hidden, kv),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (hidden, inner),
        "mlp.up_proj": (hidden, inner),
        "mlp.down_proj": (inner, hidden),
    }
    torch.manual_seed(0)
    weights = {"model.norm.weight": torch.ones(hidden).half()}
    for name in ("model.embed_tokens", "lm_head"):
        weights[f"{name}.weight"] = torch.randn(vocabulary, hidden, device="cuda").half().cpu() / 50
    for layer in range(layers):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            weights[f"model.layers.{layer}.{norm}.weight"] = torch.ones(hidden).half()
        for name, shape in projections.items():
            weights |= _gptq_matrix(f"model.layers.{layer}.{name}", *shape)
    save_file(weights, folder / "model.safetensors")
    return _fill_vocabulary(folder)


def _fill_vocabulary(folder: Path) -> Path:
    """Give every logit a token. ExLlamaV2's sampler would skip the others, and so do less work."""
    file = folder / "tokenizer.json"
    tokenizer = json.loads(file.read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    size = json.loads((folder / "config.json").read_bytes())["vocab_size"]
    vocabulary |= {f"word{token}": token for token in range(len(vocabulary), size)}
    file.write_text(json.dumps(tokenizer))
    return folder


def _gptq_matrix(name: str, inputs: int, outputs: int) -> dict[str, torch.Tensor]:
    """Odd levels around a zero point of 8, so that the weights' mean is 0."""
    levels = torch.randint(-(2**31), 2**31, (inputs // 8, outputs), device="cuda").int()
    return {
        f"{name}.qweight": (levels | 0x11111111).cpu(),
        f"{name}.qzeros": torch.full((inputs // _GROUP, outputs // 8), 0x77777777).int(),
        f"{name}.scales": torch.full((inputs // _GROUP, outputs), 0.002).half(),
    }
