"""What is particular to Transformers: other architectures, quantisation and remote code."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from sessions.backends.base import Chunk
from sessions.backends.loader import load_backend
from sessions.backends.transformers.footprint import estimate
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from tests.support.logits import ROUNDING, TOKENS, gap, run
from tests.support.tiny import build_adapter, build_model, edit_json

WINDOW = {"sliding_window": 16, "head_dim": 16}
FALCON_H1 = {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA4 = WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 1024,
}
DEEPSEEK = ROUTED | {
    **{"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "num_key_value_heads": 4},
    **{"kv_lora_rank": 16, "q_lora_rank": 16},
    **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
}
NEMOTRON = {
    "layers_block_type": ["mamba", "attention"],
    **{"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 1},
    **{"head_dim": 16, "chunk_size": 16},
}


@pytest.fixture
def load(request, cache_dir):
    device = "cuda" if request.config.getoption("--gpu") else "cpu"

    def load(model, **settings):
        given = {"backend": "transformers", "device": device, "quantize": "none"} | settings
        return load_backend(ModelSettings(model=str(model), cache_dir=cache_dir, **given))

    return load


@pytest.mark.parametrize(
    "model_type, config, batches, rewinds",
    [
        ("qwen3", {"head_dim": 32}, True, True),
        ("gemma2", WINDOW | {"attn_logit_softcapping": 1.0}, True, True),
        (
            "gemma3_text",
            WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
            True,
            True,
        ),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, False, True),
        ("gpt_oss", WINDOW | EXPERTS, False, False),
        ("gemma4_text", GEMMA4, True, True),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2}, True, True),
        ("glm4_moe", ROUTED, True, True),
        ("deepseek_v3", DEEPSEEK, True, True),
        ("nemotron_h", NEMOTRON, False, False),
        ("bloom", {}, False, True),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False, False),
        ("falcon_h1", FALCON_H1, False, False),  # Each layer has both attention and a state.
        ("mamba", {}, False, False),
        ("rwkv", {"context_length": 512}, False, False),
        ("openai-gpt", {}, False, True),
    ],
)
def test_any_architecture_is_right_whether_or_not_it_can_batch(
    request, load, oracle, tmp_path, model_type, config, batches, rewinds
):
    tolerance = ROUNDING
    if request.config.getoption("--gpu"):  # A GPU computes in FP16, and a CPU in float32.
        if model_type == "gemma4_text":
            tolerance *= 2  # Rounding alone takes this model just past the limit.
        if model_type == "mamba":
            config = config | {"initializer_range": 0.06}  # Larger weights magnify rounding.
    folder = build_model(tmp_path, model_type=model_type, **config)
    backend, expected = load(folder), oracle(folder, TOKENS[:50])
    assert backend.batches == batches
    first, _ = backend.forward([Chunk(2, TOKENS[:30], 2), Chunk(0, TOKENS[60:70], 0)])
    assert gap(first, expected[28:30]) < tolerance
    state = backend.save(2)
    assert gap(run(backend, 2, TOKENS[30:31]), expected[30:31]) < tolerance
    assert gap(run(backend, 2, TOKENS[31:50]), expected[31:]) < tolerance
    backend.load(0, state)
    assert gap(run(backend, 0, TOKENS[30:50]), expected[30:]) < tolerance
    kept = backend.rewind(0, 20)
    assert kept == (20 if rewinds else 0)
    assert gap(run(backend, 0, TOKENS[kept:25]), expected[kept:25]) < tolerance
    checkpoint = backend.checkpoint(0)
    assert backend.rewind_limit(2) == (0 if rewinds else 50)
    for _ in range(2):  # Going on from a checkpoint must not change it.
        backend.restore(2, 25, checkpoint)
        assert gap(run(backend, 2, TOKENS[25:40]), expected[25:40]) < tolerance


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}


@pytest.mark.parametrize(
    "model_type, text, vision",
    [
        ("mistral3", {"model_type": "ministral3"}, {"num_attention_heads": 2}),
        ("gemma4", {"model_type": "gemma4_text", **GEMMA4}, {"position_embedding_size": 16}),
    ],
)
def test_a_checkpoint_that_also_takes_images_serves_text(load, tmp_path, model_type, text, vision):
    text_config = AutoConfig.from_pretrained(build_model(tmp_path, **text)).to_dict()
    config = AutoConfig.for_model(
        model_type, text_config=text_config, vision_config=VISION | vision
    )
    model = AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    model.save_pretrained(tmp_path)
    expected = model(input_ids=torch.tensor([TOKENS[:50]])).logits[0].numpy()
    backend = load(tmp_path)
    run(backend, 0, TOKENS[:30])
    assert gap(run(backend, 0, TOKENS[30:50]), expected[30:]) < ROUNDING
    assert estimate(tmp_path, ModelSettings(), None).kv_cache


@pytest.mark.parametrize(
    "settings, layer, tolerance",
    [
        ({"quantize": "nf4"}, "Linear4bit", 0.9),
        ({"quantize": "int8"}, "Linear8bitLt", 0.25),
        ({"quantize": "auto", "eight": True}, "Linear8bitLt", 0.25),
    ],
)
def test_quantised_weights_with_an_adapter(load, tiny, oracle, settings, layer, tolerance):
    folder, adapter = tiny("sentencepiece"), tiny("sentencepiece").with_name("adapter")
    backend = load(folder, lora=(f"a={adapter}",), **settings)
    assert layer in {type(module).__name__ for module in backend._runner._model.modules()}
    assert backend.batches and backend.fingerprint() != load(folder).fingerprint()
    base, tuned = oracle(folder, TOKENS[:20]), oracle(folder, TOKENS[:20], adapter)
    for slot, (name, right, wrong) in enumerate([("", base, tuned), ("a", tuned, base)]):
        logits = run(backend, slot, TOKENS[:20], name)
        assert 1e-3 < gap(logits, right) < min(tolerance, gap(logits, wrong))


def test_several_adapters_of_any_kind_are_switched(load, tiny, oracle, tmp_path):
    kinds = {
        "a": {"use_dora": True},
        "b": {"target_modules": ["v_proj"], "rank_pattern": {"v_proj": 2}},
    }
    folders = {n: build_adapter(tiny("llama"), tmp_path / n, **kind) for n, kind in kinds.items()}
    backend = load(tiny("llama"), lora=tuple(f"{n}={path}" for n, path in folders.items()))
    for slot, name in enumerate(["b", "a", "", "b"]):
        expected = oracle(tiny("llama"), TOKENS[:20], folders.get(name))
        assert gap(run(backend, slot, TOKENS[:20], name), expected) < ROUNDING


@pytest.mark.parametrize(
    "other", [{"hidden_size": 32}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}]
)
def test_an_adapter_for_another_model_is_refused(load, tmp_path, other):
    adapter = build_adapter(build_model(tmp_path / "other", **other), tmp_path / "adapter")
    with pytest.raises(StartError, match="trained on this model"):
        load(build_model(tmp_path / "model"), lora=(str(adapter),))


def test_a_models_own_code_runs_only_with_remote(load, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    folder, trace = shutil.copytree(tiny("llama"), tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(
        "import pathlib\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        f"pathlib.Path({str(trace)!r}).touch()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(folder / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(StartError, match="add -r"):
        load(folder)
    assert not trace.exists()
    assert load(folder, remote=True).batches and trace.exists()


def test_no_kernels_come_from_the_hub(load, tiny):
    assert not load(tiny("llama"))._runner._model.use_kernels


def test_a_tokenizer_in_the_older_files(load, tiny, tmp_path):
    from tokenizers import Tokenizer

    folder = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert load(folder).tokenizer.encode("Hello 猫") == tokenizer.encode("Hello 猫").ids


def test_missing_weights_are_not_made_up(load, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(StartError, match=r"lacks the tensor model\.norm"):
        load(folder)


@pytest.mark.parametrize(
    "settings, reason",
    [
        ({"length": 301}, "only 300 positions"),
        ({"scale": 2}, "no RoPE"),
        ({"cache_type": "q4"}, "f16"),
    ],
)
def test_settings_that_the_model_cannot_honour_are_refused(load, tiny, settings, reason):
    with pytest.raises(StartError, match=reason):
        load(tiny("gpt2"), **settings)
