"""A converted adapter gives PEFT's logits, or is refused in one line."""

import shutil

import gguf
import numpy as np
import pytest
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from sessions.backends.convert import UnsupportedModel, adapter_to_gguf, checkpoint_to_gguf
from sessions.errors import StartError
from tests.support.tiny import QWEN2, QWEN3, SMOLLM3, build_adapter, build_model, edit_json

TOLERANCE, CHANGED = 0.01, 0.1
PATTERNS = {
    "rank_pattern": {"q_proj": 7, r"layers\.1\.mlp\..*": 2},
    "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 40, "v_proj": 1, "k_proj": 0},
}


def with_peft(base, adapter):
    model = AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    return PeftModel.from_pretrained(model, adapter).eval()


def edit_tensors(folder, change):
    file = folder / "adapter_model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file)


@pytest.fixture(scope="module")
def pristine_adapter(pristine, tmp_path_factory):
    return build_adapter(pristine, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def adapter(pristine_adapter, tmp_path):
    return shutil.copytree(pristine_adapter, tmp_path / "adapter")


@pytest.fixture
def convert_adapter(pristine, convert, tmp_path):
    return lambda folder, base=pristine: adapter_to_gguf(folder, convert(base), tmp_path / "cache")


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="plain"),
        pytest.param({"use_rslora": True}, id="rslora"),
        pytest.param(PATTERNS, id="patterns"),
        pytest.param(PATTERNS | {"use_rslora": True}, id="rslora-with-patterns"),
        pytest.param({"target_modules": ["q_proj", "k_proj"]}, id="rotary-only"),
        pytest.param({"target_modules": "all-linear"}, id="all-linear"),
        pytest.param({"layers_to_transform": 0}, id="first-layer-only"),
        pytest.param({"init_lora_weights": "orthogonal", "lora_dropout": 0.5}, id="training-only"),
    ],
)
def test_peft_logits(options, pristine, tmp_path, convert, convert_adapter, logit_gap):
    folder = build_adapter(pristine, tmp_path / "adapter", **options)
    reference = with_peft(pristine, folder)
    assert logit_gap(reference, convert(pristine), convert_adapter(folder)) < TOLERANCE
    assert logit_gap(reference, convert(pristine)) > CHANGED


@pytest.mark.parametrize("family", [QWEN2, QWEN3, SMOLLM3], ids=lambda family: family["model_type"])
def test_peft_logits_in_each_family(family, tmp_path, convert, convert_adapter, logit_gap):
    base = build_model(tmp_path / "model", **family)
    folder = build_adapter(base, tmp_path / "adapter")
    reference = with_peft(base, folder)
    assert logit_gap(reference, convert(base), convert_adapter(folder, base)) < TOLERANCE
    assert logit_gap(reference, convert(base)) > CHANGED


def test_bf16_on_a_model_with_its_own_head_size(tmp_path, convert, convert_adapter, logit_gap):
    base = build_model(tmp_path / "model", head_dim=32)
    folder = build_adapter(base, tmp_path / "adapter")
    edit_tensors(folder, lambda tensors: {name: t.bfloat16() for name, t in tensors.items()})
    gap = logit_gap(with_peft(base, folder), convert(base), convert_adapter(folder, base))
    assert gap < TOLERANCE


def test_the_real_model(checkpoint, cache_dir, reference_tokenizer, tmp_path, logit_gap):
    folder = build_adapter(checkpoint, tmp_path / "adapter")
    base = checkpoint_to_gguf(checkpoint, cache_dir, "f16")
    reference = with_peft(checkpoint, folder)
    tokens = reference_tokenizer.encode("The capital of France is Paris, which lies on the Seine.")
    assert logit_gap(reference, base, adapter_to_gguf(folder, base, tmp_path), tokens) < TOLERANCE
    assert logit_gap(reference, base, None, tokens) > CHANGED


@pytest.mark.parametrize(
    "option, value",
    [
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("bias", "all"),
        ("lora_bias", True),
        ("alora_invocation_tokens", [1, 2]),
        ("init_lora_weights", "pissa"),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("trainable_token_indices", [3]),
        ("a_future_variant", True),
    ],
)
def test_other_variants_are_unsupported(option, value, adapter, convert_adapter):
    edit_json(adapter / "adapter_config.json", **{option: value})
    with pytest.raises(UnsupportedModel, match=f"it sets {option} to"):
        convert_adapter(adapter)


@pytest.mark.parametrize("module", ["lm_head", "embed_tokens"])
def test_other_modules_are_unsupported(module, pristine, tmp_path, convert_adapter):
    folder = build_adapter(pristine, tmp_path / "adapter", target_modules=["q_proj", module])
    with pytest.raises(UnsupportedModel, match=rf"{module}\.lora"):
        convert_adapter(folder)


def test_a_pickle_is_unsupported(adapter, convert_adapter):
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(UnsupportedModel, match="are a pickle"):
        convert_adapter(adapter)


def test_another_architecture_is_unsupported(adapter, pristine, convert, tmp_path):
    base = tmp_path / "gemma.gguf"
    writer = gguf.GGUFWriter(base, "gemma")
    for key, field in gguf.GGUFReader(convert(pristine)).fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), field.types[0])
    writer.add_tensor("token_embd.weight", np.zeros((4, 4), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(UnsupportedModel, match=r"is gemma.*convert_lora_to_gguf\.py"):
        adapter_to_gguf(adapter, base, tmp_path / "cache")


@pytest.mark.parametrize(
    "other, reason",
    [
        ({"num_hidden_layers": 1}, "it has 2 layers and the model 1"),
        ({"num_hidden_layers": 3}, "it has 2 layers and the model 3"),
        ({"num_key_value_heads": 4}, "k_proj has the shape"),
        ({"intermediate_size": 96}, "down_proj has the shape"),
    ],
)
def test_an_adapter_for_another_model(other, reason, adapter, tmp_path, convert_adapter):
    with pytest.raises(StartError, match=f"is for another model: .*{reason}") as raised:
        convert_adapter(adapter, build_model(tmp_path / "model", **other))
    assert not isinstance(raised.value, UnsupportedModel)


BROKEN = {
    "No such file": shutil.rmtree,
    "has no adapter_config.json": lambda folder: (folder / "adapter_config.json").unlink(),
    "damaged": lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"junk"),
    "has rank 4": lambda folder: edit_json(folder / "adapter_config.json", r=16),
    "alpha of None": lambda folder: edit_json(folder / "adapter_config.json", lora_alpha=None),
    "rank_pattern cannot be": lambda folder: edit_json(
        folder / "adapter_config.json", rank_pattern=["q_proj"]
    ),
    "not a pattern": lambda folder: edit_json(
        folder / "adapter_config.json", rank_pattern={"(": 1}
    ),
    "no matching A and B": lambda folder: edit_tensors(folder, lambda t: dict([*t.items()][1:])),
    "holds no tensors": lambda folder: edit_tensors(folder, lambda _: {}),
}


@pytest.mark.parametrize("reason", BROKEN)
def test_a_broken_adapter(reason, adapter, convert_adapter):
    BROKEN[reason](adapter)
    with pytest.raises(StartError) as raised:
        convert_adapter(adapter)
    assert reason in str(raised.value).replace(str(adapter), "")
    assert not isinstance(raised.value, UnsupportedModel)


def test_a_new_version_of_the_base_replaces_the_result(adapter, model, convert_adapter):
    first = convert_adapter(adapter, model)
    assert convert_adapter(adapter, model) == first
    edit_json(model / "config.json", rms_norm_eps=0.5)
    assert convert_adapter(adapter, model).exists()
    assert not first.exists()
