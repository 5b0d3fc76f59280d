"""Models that ExLlamaV2 gets wrong by itself, against transformers. They also run with --gpu."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from sessions.backends.base import Chunk
from sessions.backends.exllama import attention, flash
from sessions.backends.exllama.config import stage, supported_config
from sessions.backends.loader import load_backend
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from tests.support import exllama_on_cpu
from tests.support.logits import ROUNDING, TOKENS, gap, run
from tests.support.tiny import QWEN2, build_adapter, build_model, edit_json


@pytest.fixture
def load(request):
    def load(folder, *, paged=False, capability=(8, 6), **settings):
        given = {"backend": "exllamav2", "length": 300, "cache_dir": folder.parent} | settings
        card = exllama_on_cpu.card(paged=paged, capability=capability)
        with nullcontext() if request.config.getoption("--gpu") else card:
            return load_backend(ModelSettings(model=str(folder), **given))

    return load


@torch.no_grad()
def oracle(folder, tokens, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", attn_implementation="eager"
    )
    if adapter:
        model = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    return model.eval()(torch.tensor([tokens])).logits[0].numpy()


def fill_weights(folder, suffixes, value):
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith(suffixes):
            weight.fill_(value)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def test_attention_scores_beyond_fp16_do_not_overflow(load, tmp_path):
    folder = build_model(tmp_path / "model", **QWEN2, hidden_size=128, head_dim=64)
    fill_weights(folder, ("q_proj.bias", "k_proj.bias"), 40)
    # Rounding keys of this size to FP16 would by itself change the scores.
    fill_weights(folder, ("q_proj.weight", "k_proj.weight"), 0)
    assert gap(run(load(folder), 0, TOKENS[:40]), oracle(folder, TOKENS[:40])) < ROUNDING


@pytest.fixture(params=["flash", "row by row", "in small blocks"])
def kernel(request, monkeypatch):
    """Each way in which attention runs without flash-attn."""
    if request.param == "in small blocks":
        monkeypatch.setattr(attention, "_BLOCK_VALUES", 2000)
    if request.param != "flash":
        monkeypatch.setattr(flash, "supports", lambda queries: False)
    needs_stand_in = request.param == "flash" and not request.config.getoption("--gpu")
    with exllama_on_cpu.flash_kernel() if needs_stand_in else nullcontext():
        yield


@pytest.mark.parametrize("window", [16, None])
def test_rows_of_any_length_and_order_across_pages(load, tmp_path, kernel, window):
    folder = build_model(tmp_path / "model", model_type="mistral", sliding_window=window)
    backend, expected = load(folder), oracle(folder, TOKENS)
    backend.forward([Chunk(0, TOKENS[:250], 0), Chunk(2, TOKENS[:5], 0)])
    long, short = backend.forward([Chunk(0, TOKENS[250:270], 20), Chunk(2, TOKENS[5:25], 20)])
    assert gap(long, expected[250:270]) < ROUNDING and gap(short, expected[5:25]) < ROUNDING
    assert gap(run(backend, 0, TOKENS[270:271]), expected[270:271]) < ROUNDING
    positions = {2: 25, 3: 0, 0: 271}
    rows = backend.forward([Chunk(slot, [TOKENS[at]]) for slot, at in positions.items()])
    assert gap(np.concatenate(rows), expected[[*positions.values()]]) < ROUNDING
    assert gap(run(backend, 2, TOKENS[26:60]), expected[26:60]) < ROUNDING


def test_soft_capping_with_a_window_in_every_other_layer(load, tmp_path):
    sizes = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 16}
    folder = build_model(
        tmp_path / "model", model_type="gemma2", attn_logit_softcapping=2.0, **sizes
    )
    backend = load(folder)
    steps = [run(backend, 0, TOKENS[:39]), run(backend, 0, TOKENS[39:40])]
    assert gap(np.concatenate(steps), oracle(folder, TOKENS[:40])) < ROUNDING


@pytest.mark.stand_in
def test_soft_capping_beside_a_model_on_flash_attn(load, tmp_path):
    """The stand-in for flash-attn has no soft-capping, as before its release 2.6."""
    plain = build_model(tmp_path / "plain")
    sizes = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 16}
    capped = build_model(tmp_path / "cap", model_type="gemma2", attn_logit_softcapping=2.0, **sizes)
    backends = {folder: load(folder, paged=True) for folder in (plain, capped)}
    assert [backend.uses_flash_attn for backend in backends.values()] == [True, False]
    for folder, backend in reversed(backends.items()):
        steps = [run(backend, 0, TOKENS[:39]), run(backend, 0, TOKENS[39:40])]
        assert gap(np.concatenate(steps), oracle(folder, TOKENS[:40])) < ROUNDING
        backend.close()


@pytest.mark.stand_in
def test_flash_attn_is_not_used_before_ampere(load, tmp_path):
    assert not load(build_model(tmp_path / "model"), paged=True, capability=(7, 5)).uses_flash_attn


def test_a_model_that_overflows_is_refused_at_the_start(load, tmp_path):
    folder = build_model(tmp_path / "model")
    fill_weights(folder, ("model.norm.weight",), 1e5)
    with pytest.raises(StartError, match="logits are not finite"):
        load(folder)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 64,
    "short_factor": [1 + n / 8 for n in range(8)],
    "long_factor": [1.0 + n for n in range(8)],
}


@pytest.mark.parametrize(
    "rope, length",
    [
        (YARN, 100),
        (YARN, 300),
        (YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}, 300),
        (YARN | {"attention_factor": 0.8}, 100),
        (YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}, 100),
        (LONGROPE, 0),
        (LONGROPE, 100),
    ],
)
def test_scaled_rope_at_any_context_length(load, tmp_path, rope, length):
    folder = build_model(tmp_path / "model", rope_parameters=rope | {"rope_theta": 1e4})
    backend = load(folder, length=length)
    assert backend.capacity.context == (length or 64)
    tokens = TOKENS[: backend.capacity.context]
    assert gap(run(backend, 0, tokens), oracle(folder, tokens)) < ROUNDING


def test_one_models_rope_does_not_reach_the_next(load, tmp_path):
    scaled, plain = build_model(tmp_path / "scaled"), build_model(tmp_path / "plain")
    edit_json(scaled / "config.json", rope_parameters=YARN | {"rope_theta": 1e4})
    for folder, backend in [(each, load(each)) for each in (scaled, plain)]:
        assert gap(run(backend, 0, TOKENS[:60]), oracle(folder, TOKENS[:60])) < ROUNDING


@pytest.mark.parametrize("as_minicpm", [False, True])
def test_an_adapter_gets_the_residual_multiplier(load, tmp_path, as_minicpm):
    """transformers lacks MiniCPM, which is Granite with other names for the multipliers."""
    multipliers = {"residual_multiplier": 0.25, "attention_multiplier": 0.25}
    folder = build_model(tmp_path / "model", model_type="granite", **multipliers)
    adapter = build_adapter(folder, tmp_path / "adapter", strength=0.1)
    expected = oracle(folder, TOKENS[:20], adapter)
    if as_minicpm:
        names = {"architectures": ["MiniCPMForCausalLM"], "scale_depth": 0.25 * 2**0.5}
        edit_json(folder / "config.json", residual_multiplier=..., **names)
    backend = load(folder, lora=(f"a={adapter}",))
    assert gap(run(backend, 0, TOKENS[:20], "a"), expected) < ROUNDING


def test_glm4_takes_an_adapter_before_a_norm_only_when_unquantised(load, tmp_path):
    folder = build_model(tmp_path / "model", model_type="glm4", head_dim=16, pad_token_id=None)
    inner = build_adapter(folder, tmp_path / "inner", target_modules=["q_proj", "v_proj"])
    outer = build_adapter(folder, tmp_path / "outer", target_modules=["o_proj", "down_proj"])
    backend = load(folder, lora=(f"a={outer}",))
    assert gap(run(backend, 0, TOKENS[:20], "a"), oracle(folder, TOKENS[:20], outer)) < ROUNDING
    edit_json(folder / "config.json", quantization_config={"quant_method": "exl2"})
    assert load(folder, lora=(f"a={inner}",)).adapters == {"a"}
    with pytest.raises(StartError, match=r"after the norm.*Merge it"):
        load(folder, lora=(f"a={outer}",))


@pytest.mark.stand_in
def test_three_bit_gptq_is_refused_by_the_start_and_the_doctor(load, tmp_path):
    from click.testing import CliRunner

    from sessions.cli import main  # The GPU tests run without the web dependencies.

    folder = build_model(tmp_path / "model")
    (folder / "quantize_config.json").write_text('{"bits": 3}')
    with pytest.raises(StartError, match=r"this is 3-bit\. Use a GGUF"):
        load(folder, backend="auto")
    report = CliRunner().invoke(main, ["doctor", "-m", str(folder)]).output
    assert "this is 3-bit" in report and "No back end can serve it" in report


def test_a_quantised_cache_needs_whole_groups_in_each_head(load, tmp_path):
    folder = build_model(tmp_path / "model", head_dim=80)
    with pytest.raises(StartError, match=r"this model's is 80\. Use --cache-type f16"):
        load(folder, cache_type="q8")
    assert gap(run(load(folder), 0, TOKENS[:20]), oracle(folder, TOKENS[:20])) < ROUNDING


@pytest.mark.stand_in
def test_gemma3_gets_the_defaults_that_its_config_leaves_out(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    folder, staged = build_model(tmp_path / "model"), tmp_path / "staged"
    (folder / "config.json").write_text("{}")
    names = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3"}
    edit_json(folder / "config.json", text_config=sizes, **names)
    staged.mkdir()
    stage(folder, supported_config(folder), staged)
    with exllama_on_cpu.card(paged=False):
        from exllamav2 import ExLlamaV2Config
    config = ExLlamaV2Config()
    config.model_dir = str(staged)
    config.prepare(no_tensors=True)
    expected = AutoConfig.from_pretrained(folder).text_config
    assert config.max_seq_len == expected.max_position_embeddings
    assert config.sliding_window == expected.sliding_window
