"""Unsupported checkpoints and broken files are each reported in one line."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sessions.backends.convert import UnsupportedModel
from sessions.errors import StartError
from tests.support.tiny import edit_json

UP = "model.layers.1.mlp.up_proj.weight"
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def family(name, **changes):
    return config(architectures=[f"{name}ForCausalLM"], model_type=name.lower(), **changes)


def settings(**changes):
    return lambda folder: edit_json(folder / "tokenizer_config.json", **changes)


def spec(**changes):
    return lambda folder: edit_json(folder / "tokenizer.json", **changes)


def bpe(**changes):
    def change(folder):
        spec(model=json.loads((folder / "tokenizer.json").read_bytes())["model"] | changes)(folder)

    return change


def tensor(name, value):
    def change(folder):
        tensors = load_file(folder / "model.safetensors") | {name: value}
        save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")

    return change


def write(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def rename(name, to):
    return lambda folder: (folder / name).rename(folder / to)


def cut_short(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


def lose_a_shard(folder):
    (folder / "model.safetensors").rename(folder / "one.safetensors")
    shards = {"a": "one.safetensors", "b": "two.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


STRIPPING = {"480": {"content": "<|im_start|>", "special": True, "rstrip": True}}
UNSUPPORTED = {
    "Qwen3MoeForCausalLM": family("Qwen3Moe"),
    "has a sliding window": family("Qwen2", use_sliding_window=True, sliding_window=16),
    "do not add up": family("Qwen2", head_dim=32),
    "RoPE is llama3": family("Qwen3", rope_parameters={"rope_type": "llama3"}),
    "skip RoPE": family("SmolLM3", no_rope_layers=[1, 0]),
    "every 4th layer": family("SmolLM3", no_rope_layer_interval=2),
    "not named": config(architectures=...),
    "model_type is granite": config(model_type="granite"),
    "sliding window": config(
        architectures=["MistralForCausalLM"], model_type="mistral", max_position_embeddings=8192
    ),
    "activation is gelu": config(hidden_act="gelu"),
    "attention_bias": config(attention_bias=True),
    "mlp_bias": config(mlp_bias=True),
    "quantised": config(quantization_config={"quant_method": "gptq"}),
    "its own code": config(auto_map={"AutoModel": "modeling.Model"}),
    "causal": config(is_causal=False),
    "RoPE is yarn": config(rope_parameters={"rope_type": "yarn", "factor": 4}),
    "RoPE is dynamic": config(rope_scaling={"type": "dynamic", "factor": 2}),
    "layer to layer": config(rope_parameters={"full_attention": {"rope_theta": 10}}),
    "part of each head": config(partial_rotary_factor=0.5),
    "unknown tensor model.layers.1": config(num_hidden_layers=1),
    "unknown tensor model.gate": tensor("model.gate", np.ones(4, np.float32)),
    "lacks the tensor lm_head": tensor("lm_head.weight", None),
    "stored as I8": tensor(UP, np.ones((128, 64), np.int8)),
    "overflow F16": tensor(UP, np.full((128, 64), 7e4, np.float32)),
    "not in model.safetensors": rename("model.safetensors", "pytorch_model.bin"),
    "no tokenizer.json": rename("tokenizer.json", "other"),
    "normalizer (NFKC)": spec(normalizer={"type": "NFKC"}),
    "pre-tokenizer (Whitespace)": spec(pre_tokenizer={"type": "Whitespace"}),
    "pre-tokenizer (ByteLevel)": spec(pre_tokenizer=BYTE_LEVEL),
    "Unigram": spec(model={"type": "Unigram", "unk_id": 0, "vocab": [["a", -1.0]]}),
    "dropout": bpe(dropout=0.1),
    "class is CodeLlamaTokenizer": settings(tokenizer_class="CodeLlamaTokenizer"),
    "tokenizer brings": settings(auto_map={"AutoTokenizer": ["a.B", None]}),
    "has the id": settings(pad_token="[PAD]"),
    "differently": settings(added_tokens_decoder=STRIPPING),
}
BROKEN = {
    "config.json cannot be opened": rename("config.json", "other"),
    "config.json is not valid JSON": write("config.json", b"{"),
    "not a JSON object": write("generation_config.json", b"[]"),
    "not UTF-8": write("chat_template.jinja", b"\xff"),
    "hidden_size is 'wide'": config(hidden_size="wide"),
    "num_attention_heads is 0": config(num_attention_heads=0),
    "divide evenly": config(num_key_value_heads=3),
    "factor is None": config(rope_parameters={"rope_type": "linear"}),
    "in config.json, rope_parameters cannot be [1]": config(rope_parameters=[1]),
    "config.json implies": config(intermediate_size=96),
    "not a tokenizer": bpe(merges=[["no such", "tokens"]]),
    "not finite": tensor(UP, np.full((128, 64), np.nan, np.float32)),
    "no weights": rename("model.safetensors", "other"),
    "cut short": cut_short,
    "two.safetensors is missing": lose_a_shard,
}


@pytest.mark.parametrize("reason", UNSUPPORTED | BROKEN)
def test_a_refusal_gives_its_reason_and_leaves_nothing(reason, model, convert, tmp_path):
    (UNSUPPORTED | BROKEN)[reason](model)
    with pytest.raises(StartError) as raised:
        convert(model)
    assert reason in str(raised.value).replace(str(model), "")
    assert "\n" not in str(raised.value)
    assert isinstance(raised.value, UnsupportedModel) == (reason in UNSUPPORTED)
    assert {file.name for file in (tmp_path / "cache").glob("*/*/*")} <= {"lock"}


def test_an_unsupported_configuration_is_refused_before_the_weights_are_opened(model, convert):
    cut_short(model)
    config(hidden_act="gelu")(model)
    with pytest.raises(UnsupportedModel, match="activation"):
        convert(model)
