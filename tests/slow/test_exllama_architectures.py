"""Each architecture that both ExLlamaV2 and transformers have, with the latter as the oracle."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from sessions.backends.base import Chunk
from sessions.backends.loader import load_backend
from sessions.config.settings import ModelSettings
from tests.support import exllama_on_cpu
from tests.support.logits import ROUNDING, TOKENS, gap, run
from tests.support.quantised import SIZES, to_gptq
from tests.support.tiny import build_model, edit_json

GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 16}
# Every expert is used, because rounding could otherwise change which ones are chosen.
EXPERTS = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 4}
DBRX = {
    "d_model": 256,
    "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
    "ffn_config": {"ffn_hidden_size": 512, "moe_num_experts": 4, "moe_top_k": 4},
}
CAUSAL = {
    "cohere": {},
    "cohere-qk-norm": {"use_qk_norm": True},
    "dbrx": DBRX,
    "gemma": {"head_dim": 64},
    "gemma2": GEMMA,
    "glm4": {"head_dim": 64},
    "gpt_bigcode": {},
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "attention_multiplier": 0.1},
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
    "mistral": {},
    "mixtral": EXPERTS,
    "phi3": {},
    "phi3-partial-rope": {"partial_rotary_factor": 0.75},
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 128, "norm_topk_prob": True},
    "starcoder2": {},
}
WITH_IMAGES = {
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6}, "siglip_vision_model"),
    "llava": ("mistral", {}, "pixtral"),
    "mistral3": ("mistral", {}, "pixtral"),
}
# Those whose projections have the names and shapes that `to_gptq` knows.
QUANTISED = ["cohere", "gemma", "gemma2", "gemma3", "mistral3", "qwen3", "qwen3_moe"]


def build_with_images(folder, name):
    """The library wants the image processor's settings, although only text is served."""
    model_type, text, vision_type = WITH_IMAGES[name]
    build_model(folder, model_type=model_type, **SIZES | text)
    language_model = AutoModelForCausalLM.from_pretrained(folder)
    vision = {"model_type": vision_type, "hidden_size": 16, "intermediate_size": 16}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8, "patch_size": 16}
    text_config = language_model.config.to_dict()
    config = AutoConfig.for_model(
        name,
        text_config=text_config,
        vision_config=vision,
        tie_word_embeddings=text_config["tie_word_embeddings"],
        vision_feature_layer=-1,
    )
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(language_model.model.state_dict())
    model.save_pretrained(folder)
    edit_json(
        folder / "config.json", vision_config=config.vision_config.to_dict() | {"rope_theta": 10000}
    )
    kind = "Pixtral" if vision_type == "pixtral" else "Gemma3"
    processor = {"image_processor_type": f"{kind}ImageProcessor", "patch_size": 16, "size": {}}
    processor |= {"image_mean": [], "image_std": [], "resample": 3, "rescale_factor": 1.0}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


@pytest.mark.parametrize(
    "name, weights",
    [
        *((name, "fp16") for name in CAUSAL | WITH_IMAGES),
        *(pytest.param(name, "gptq", marks=pytest.mark.gpu) for name in QUANTISED),
    ],
)
def test_the_logits_match(request, tmp_path, name, weights):
    plain = tmp_path / "plain"
    if name in CAUSAL:
        model_type = name.partition("-")[0]
        build_model(plain, model_type=model_type, pad_token_id=None, **SIZES | CAUSAL[name])
    else:
        build_with_images(plain, name)
    folder = to_gptq(plain, tmp_path / "quantised") if weights == "gptq" else plain
    loader = AutoModelForCausalLM if name in CAUSAL else AutoModelForImageTextToText
    with torch.no_grad():
        model = loader.from_pretrained(plain, dtype="float32", attn_implementation="eager")
        expected = model(input_ids=torch.tensor([TOKENS[:50]])).logits[0].numpy()
    settings = ModelSettings(model=str(folder), backend="exllamav2", length=300, cache_dir=tmp_path)
    with nullcontext() if request.config.getoption("--gpu") else exllama_on_cpu.card(paged=False):
        backend = load_backend(settings)
    steps = [run(backend, 0, TOKENS[:40]), run(backend, 0, TOKENS[40:41])]
    steps += backend.forward([Chunk(0, TOKENS[41:50], 9), Chunk(1, TOKENS[100:109], 0)])[:1]
    assert gap(np.concatenate(steps), expected) < ROUNDING
