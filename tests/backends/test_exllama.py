"""What is particular to ExLlamaV2. On the CPU its quantised caches run on stand-in kernels."""

import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from sessions.backends.base import Chunk
from sessions.errors import StartError
from tests.support.cuda import fake_toolkit
from tests.support.logits import ROUNDING, TOKENS, gap, run
from tests.support.tiny import build_adapter, build_model, edit_json

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize("cache_type, tolerance", [("q8", 0.1), ("q6", 0.4), ("q4", 0.9)])
def test_a_quantised_cache_rewinds_saves_and_loads_inside_a_block(
    exllama, tiny, cache_dir, oracle, cache_type, tolerance
):
    backend = exllama.load(tiny("llama"), cache_dir, cache_type=cache_type)
    expected = oracle(tiny("llama"), TOKENS[:50])[37:]
    backend.forward([Chunk(1, TOKENS[:37] + TOKENS[100:106], 0), Chunk(2, TOKENS[200:243], 0)])
    assert backend.rewind(1, 37) == 37
    backend.load(2, backend.save(1))
    original, restored = (run(backend, slot, TOKENS[37:50]) for slot in (1, 2))
    assert gap(original, expected) < tolerance
    assert gap(restored, original) < ROUNDING / 10
    plain = exllama.load(tiny("llama"), cache_dir)
    with pytest.raises(ValueError):
        plain.load(0, backend.save(1))


def test_slots_share_a_pass(exllama, tiny, cache_dir, monkeypatch):
    backend, shapes = exllama.load(tiny("llama"), cache_dir), []
    forward = backend._model.forward_chunk

    def recording(ids, *arguments, **options):
        assert len(ids) == 1 or not options["last_id_only"]
        shapes.append(tuple(ids.shape))
        return forward(ids, *arguments, **options)

    monkeypatch.setattr(backend._model, "forward_chunk", recording)
    backend.forward([Chunk(0, [5]), Chunk(1, [5, 6]), Chunk(3, [7])])
    assert shapes == [(2, 1), (1, 2)]
    assert not exllama.card or backend.uses_flash_attn == exllama.card["paged"]


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default", "rope_theta": 300.0},
        {"rope_type": "linear", "type": "linear", "rope_theta": 1e4, "factor": 4.0},
        {"rope_type": "llama3", "rope_theta": 1e4, "original_max_position_embeddings": 32} | LLAMA3,
    ],
)
def test_rope_as_transformers_5_saves_it(exllama, tmp_path, oracle, rope):
    folder = build_model(tmp_path / "model", rope_parameters=rope)
    backend = exllama.load(folder, tmp_path, tensor_split=(4,))
    assert gap(run(backend, 0, TOKENS), oracle(folder, TOKENS)) < ROUNDING


def test_an_adapter_follows_the_reordering_of_an_exl2_mlp(exllama, tiny, tmp_path, oracle):
    """An FP16 model, sorted as the loader sorts an EXL2 one, and with the order stored as there."""
    source, adapter = tiny("llama"), tiny("llama").with_name("adapter")
    folder = shutil.copytree(source, tmp_path / "model")
    weights, orders = load_file(folder / "model.safetensors"), {}
    for layer in range(2):
        mlp = f"model.layers.{layer}.mlp"
        inverse = torch.randperm(128, generator=torch.Generator().manual_seed(layer))
        orders[f"{mlp}.down_proj.q_invperm"] = inverse.int()
        for name, axis in (("gate_proj", 0), ("up_proj", 0), ("down_proj", 1)):
            key = f"{mlp}.{name}.weight"
            weights[key] = weights[key].index_select(axis, inverse.argsort())
    expected, gaps = oracle(source, TOKENS[:20], adapter), []
    for stored in (weights, weights | orders):
        save_file(stored, folder / "model.safetensors")
        backend = exllama.load(folder, tmp_path, lora=(f"a={adapter}",))
        gaps.append(gap(run(backend, 0, TOKENS[:20], "a"), expected))
    assert gaps[0] > 10 * ROUNDING and gaps[1] < ROUNDING


def test_rslora_is_right_and_a_pickle_beside_the_weights_is_not_read(
    exllama, tiny, tmp_path, oracle
):
    adapter = build_adapter(tiny("llama"), tmp_path / "adapter", strength=0.05, use_rslora=True)
    expected = oracle(tiny("llama"), TOKENS[:20], adapter)
    (adapter / "adapter_model.bin").write_text("not read")
    backend = exllama.load(tiny("llama"), tmp_path, lora=(f"a={adapter}",))
    assert gap(run(backend, 0, TOKENS[:20], "a"), expected) < ROUNDING


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern"),
        ({"use_dora": True}, "use_dora"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
    ],
)
def test_an_adapter_that_the_library_would_get_wrong_is_refused(
    exllama, tiny, tmp_path, options, reason
):
    adapter = build_adapter(tiny("llama"), tmp_path / "adapter", **options)
    with pytest.raises(StartError, match=reason):
        exllama.load(tiny("llama"), tmp_path, lora=(str(adapter),))


@pytest.mark.parametrize(
    "config, settings, reason",
    [
        ({"architectures": ["OlmoForCausalLM"]}, {}, "architecture OlmoForCausalLM"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "RoPE kind dynamic"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "quantisation awq"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 8}}, {}, "this is 8-bit"),
        ({"quantization_config": {"quant_method": "exl2"}, "mlp_bias": True}, {}, "their biases"),
        ({}, {"tensor_split": (1e-6,)}, "too little video memory.*--cache-type q4"),
        ({}, {"cache_type": "q5_0"}, "f16, q8, q6, q4"),
        ({}, {"device": "cpu"}, "--device cpu"),
    ],
)
def test_what_cannot_work_is_one_line(exllama, tiny, tmp_path, config, settings, reason):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    edit_json(folder / "config.json", **config)
    with pytest.raises(StartError, match=reason):
        exllama.load(folder, tmp_path, **settings)


def test_a_context_as_long_as_the_sliding_window(exllama, tiny, cache_dir, oracle):
    backend = exllama.load(tiny("sliding"), cache_dir, length=16)
    assert gap(run(backend, 0, TOKENS[:16]), oracle(tiny("sliding"), TOKENS[:16])) < ROUNDING


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    from sessions.backends.exllama import library

    monkeypatch.setattr(library, "cuda_problem", lambda: None)
    monkeypatch.delitem(sys.modules, "exllamav2_ext", raising=False)
    monkeypatch.setattr(library, "find_spec", lambda name: None)
    monkeypatch.setattr("torch.version.cuda", "99.0")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    assert "needs nvcc of CUDA 99.0; run `make install`" in library.problem()
    monkeypatch.setenv("CUDA_HOME", str(fake_toolkit(tmp_path / "cuda", "99.1")))
    assert library.problem() == "compiling its extension needs c++; install g++"
