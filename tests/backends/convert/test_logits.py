"""Everything on the converter's list gives transformers' logits."""

import gguf
import pytest
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

from sessions.backends.convert import checkpoint_to_gguf, weights
from tests.support.tiny import QWEN2, QWEN3, SMOLLM3, TOKENIZERS, build_model, edit_json

TOLERANCE = {"f16": 0.01, "q8_0": 0.08}
WRONG = 0.2
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR = {"rope_type": "linear", "factor": 4.0}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


@pytest.mark.parametrize(
    "options",
    [
        *(pytest.param({"tokenizer": kind}, id=kind) for kind in TOKENIZERS),
        pytest.param({"model_type": "mistral", "sliding_window": None}, id="mistral"),
        pytest.param({"model_type": "mistral", "sliding_window": 512}, id="window-never-slides"),
        pytest.param({"tie_word_embeddings": True}, id="tied"),
        pytest.param({"dtype": "bfloat16"}, id="bf16"),
        pytest.param({"dtype": "float16"}, id="f16"),
        pytest.param({"shard_size": "100KB"}, id="sharded"),
        pytest.param({"head_dim": 32}, id="own-head-size"),
        pytest.param({"num_key_value_heads": 4}, id="no-grouped-heads"),
        pytest.param({"padding": 13}, id="padded-vocabulary"),
        pytest.param({"hidden_size": 40, "intermediate_size": 96}, id="rows-not-of-32"),
        pytest.param({"rms_norm_eps": 0.1}, id="epsilon"),
        pytest.param({"rope_parameters": {"rope_theta": 50.0}}, id="rope-base"),
        pytest.param({"rope_parameters": dict(LINEAR)}, id="rope-linear"),
        pytest.param({"rope_parameters": dict(LLAMA3)}, id="rope-llama3"),
        pytest.param(QWEN2 | {"padding": 13, "tie_word_embeddings": True}, id="qwen2-family"),
        pytest.param(QWEN2 | {"rope_parameters": dict(LINEAR)}, id="qwen2-linear"),
        pytest.param(QWEN3, id="qwen3"),
        pytest.param(QWEN3 | {"rope_parameters": dict(LINEAR)}, id="qwen3-linear"),
        pytest.param(SMOLLM3, id="smollm3"),
        pytest.param(
            SMOLLM3 | {"rope_parameters": dict(LINEAR), "head_dim": 32}, id="smollm3-linear"
        ),
    ],
)
def test_a_tiny_model_gives_the_same_logits(options, tmp_path, convert, logit_gap):
    folder = build_model(tmp_path / "model", **options)
    for number_format, tolerance in TOLERANCE.items():
        assert logit_gap(load(folder), convert(folder, number_format)) < tolerance


@pytest.mark.parametrize(
    "spelling",
    [
        pytest.param({"rope_theta": 50, "rope_scaling": None}, id="base"),
        pytest.param({"rope_scaling": {"type": "linear", "factor": 4.0}}, id="linear"),
        pytest.param({"rope_theta": 500.0, "rope_scaling": LLAMA3}, id="llama3"),
    ],
)
def test_the_old_rope_spelling_is_read_and_matters(spelling, model, pristine, convert, logit_gap):
    edit_json(model / "config.json", rope_parameters=..., **spelling)
    assert logit_gap(load(model), convert(model)) < TOLERANCE["f16"]
    assert logit_gap(load(model), convert(pristine)) > WRONG


@pytest.mark.parametrize(
    "options, omitted",
    [
        pytest.param(QWEN2, [], id="qwen2"),
        pytest.param(QWEN3 | {"head_dim": 128}, ["head_dim"], id="qwen3"),
        pytest.param(
            SMOLLM3 | {"num_key_value_heads": 4},
            ["no_rope_layers", "no_rope_layer_interval", "num_key_value_heads"],
            id="smollm3",
        ),
    ],
)
def test_a_family_has_transformers_defaults(options, omitted, tmp_path, convert, logit_gap):
    """The default leaves the sliding window switched off, as in Qwen2.5, which states a size."""
    folder = build_model(tmp_path / "model", **options)
    common = ["rope_parameters", "layer_types", "use_sliding_window", "tie_word_embeddings"]
    edit_json(folder / "config.json", sliding_window=8, **dict.fromkeys(common + omitted, ...))
    assert logit_gap(load(folder), convert(folder)) < TOLERANCE["f16"]


def test_rows_left_in_their_order_would_be_noticed(model, convert, logit_gap, monkeypatch):
    monkeypatch.setattr(weights, "_pair_up", lambda block, head_size: block)
    assert logit_gap(load(model), convert(model)) > WRONG


def test_a_stored_output_layer_counts_in_a_tied_model(model, convert, logit_gap):
    edit_json(model / "config.json", tie_word_embeddings=True)
    assert logit_gap(load(model), convert(model)) < TOLERANCE["f16"]


def test_the_block_size_does_not_change_the_file(model, pristine, convert, monkeypatch):
    whole = convert(pristine, "q8_0").read_bytes()
    monkeypatch.setattr(weights, "BLOCK_VALUES", 1500)
    assert convert(model, "q8_0").read_bytes() == whole


def test_byte_order_marks_and_stored_frequencies_are_ignored(model, pristine, convert):
    for file in model.glob("*.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes())
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = tensors["model.norm.weight"][:8]
    save_file(tensors, model / "model.safetensors")
    assert convert(model).read_bytes() == convert(pristine).read_bytes()


@pytest.mark.parametrize("number_format", TOLERANCE)
def test_matrices_have_the_format_asked_for(number_format, pristine, convert):
    tensors = gguf.GGUFReader(convert(pristine, number_format)).tensors
    kinds = {(len(tensor.shape), tensor.tensor_type.name) for tensor in tensors}
    assert kinds == {(1, "F32"), (2, number_format.upper())}


@pytest.mark.parametrize("number_format, tolerance", [("f16", 0.01), ("q8_0", 0.12)])
def test_the_real_model_gives_the_same_logits(
    number_format, tolerance, checkpoint, cache_dir, reference_model, reference_tokenizer, logit_gap
):
    messages = [{"role": "user", "content": "What is the capital of France, and why?"}]
    tokens = reference_tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    converted = checkpoint_to_gguf(checkpoint, cache_dir, number_format)
    assert logit_gap(reference_model, converted, tokens=tokens["input_ids"]) < tolerance
