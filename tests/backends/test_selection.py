"""The `auto` rule, as the loader follows it and as `sessions doctor` explains it."""

import logging
import shutil
from contextlib import ExitStack
from unittest.mock import Mock, patch

import pytest
from click.testing import CliRunner

from sessions.backends.convert import checkpoint_to_gguf
from sessions.backends.loader import load_backend
from sessions.backends.torch_support import cuda_problem
from sessions.cli import main
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from tests.support import exllama_on_cpu
from tests.support.tiny import QWEN2, QWEN3, SMOLLM3, build_adapter, build_model, edit_json

KINDS = {"llama.cpp": "gguf", "exllamav2": "exllama", "transformers": "transformers"}


@pytest.fixture
def machine():
    with ExitStack() as patches:

        def machine(*, card):
            patches.enter_context(patch("sessions.backends.hardware.has_nvidia_gpu", lambda: card))
            patches.enter_context(patch("sessions.backends.torch_support.gpu_names", lambda: ["X"]))
            if card:
                patches.enter_context(exllama_on_cpu.card(paged=False))
                # The stand-in card can run ExLlamaV2 alone.
                loading = "sessions.backends.transformers.loading"
                patches.enter_context(patch(f"{loading}.choose_device", lambda _: "cpu"))
            else:
                patches.enter_context(patch("torch.cuda.device_count", lambda: 0))

        yield machine


def doctor(model, *flags):
    result = CliRunner().invoke(main, ["doctor", "-m", str(model), *flags])
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize(
    "model, card, backend, reason",
    [
        ("gguf", False, "llama.cpp", "a GGUF file"),
        ("gguf", True, "llama.cpp", "a GGUF file"),
        ("llama", False, "llama.cpp", "the converter knows"),
        ("llama", True, "exllamav2", "CUDA works"),
        ("gpt2", False, "transformers", "GPT2LMHeadModel"),
        ("sliding", False, "transformers", "sliding window"),
        ("bloom", True, "transformers", "no other back end"),
    ],
)
def test_auto(machine, tiny, cache_dir, tmp_path, caplog, model, card, backend, reason):
    path = {
        "gguf": lambda: checkpoint_to_gguf(tiny("llama"), cache_dir, "f16"),
        "bloom": lambda: build_model(tmp_path, model_type="bloom"),
    }.get(model, lambda: tiny(model))()
    machine(card=card)
    with caplog.at_level(logging.INFO, "sessions"):
        loaded = load_backend(ModelSettings(model=str(path), cache_dir=cache_dir))
    assert loaded.kind == KINDS[backend]
    for account in (caplog.text, doctor(path)):
        assert f"Back end: {backend}" in account and reason in account


@pytest.mark.parametrize(
    "function, stand_in, reason",
    [
        ("init", Mock(side_effect=RuntimeError("The driver is too old. See")), "is too old);"),
        ("get_device_capability", lambda index: (6, 1), "no kernels for GPU 0"),
    ],
)
def test_a_card_that_torch_cannot_use_leaves_the_model_to_llama_cpp(
    machine, tiny, cache_dir, caplog, function, stand_in, reason
):
    settings = ModelSettings(model=str(tiny("llama")), cache_dir=cache_dir)
    machine(card=True)
    with patch(f"torch.cuda.{function}", stand_in), caplog.at_level(logging.INFO, "sessions"):
        assert load_backend(settings).kind == "gguf"
        for account in (caplog.text, doctor(settings.model)):
            assert "Back end: llama.cpp" in account and reason in account


@pytest.mark.parametrize(
    "capability, works", [((7, 0), False), ((8, 9), True), ((9, 0), False), ((13, 0), True)]
)
def test_a_card_needs_machine_code_of_its_major_version_or_older_ptx(capability, works):
    with exllama_on_cpu.card(paged=False, capability=capability):
        assert (cuda_problem() is None) == works


def test_what_does_not_load_goes_to_transformers(machine, tiny, cache_dir, tmp_path):
    adapter = build_adapter(tiny("llama"), tmp_path, use_dora=True)
    dora = ModelSettings(model=str(tiny("llama")), cache_dir=cache_dir, lora=(str(adapter),))
    machine(card=False)
    assert load_backend(dora).kind == "transformers"
    machine(card=True)
    assert load_backend(dora).kind == "transformers"


@pytest.mark.parametrize(
    "options, adapter",
    [
        (QWEN2 | {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, None),
        (QWEN2 | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, None),
        (QWEN3 | {"attention_bias": True}, None),
        (QWEN3, {"use_dora": True}),
        (SMOLLM3 | {"no_rope_layer_interval": 2}, None),
    ],
)
def test_a_variant_of_a_converted_family_stays_on_transformers(options, adapter, machine, tmp_path):
    model = build_model(tmp_path / "model", **options)
    lora = (str(build_adapter(model, tmp_path / "adapter", **adapter)),) if adapter else ()
    machine(card=False)
    settings = ModelSettings(model=str(model), lora=lora, cache_dir=tmp_path)
    assert load_backend(settings).kind == "transformers"
    assert "Back end: transformers" in doctor(model, *(f"--lora={path}" for path in lora))


@pytest.mark.parametrize("method", ["exl2", "gptq"])
def test_a_quantised_model_without_cuda_says_what_is_missing(machine, tiny, tmp_path, method):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    edit_json(folder / "config.json", quantization_config={"quant_method": method})
    machine(card=False)
    with pytest.raises(StartError, match=r"^ExLlamaV2 cannot start: it needs an NVIDIA GPU.*CUDA"):
        load_backend(ModelSettings(model=str(folder)))
    assert "No back end can serve it" in doctor(folder)


def test_a_flag_for_another_back_end_is_pointed_out(machine, tiny, cache_dir, caplog):
    machine(card=False)
    load_backend(ModelSettings(model=str(tiny("llama")), cache_dir=cache_dir, quantize="nf4"))
    assert "--quantize has no effect here: it is for --backend transformers" in caplog.text


def test_the_doctor_lists_packages_and_devices(tiny):
    report = doctor(tiny("llama"), "--backend", "transformers")
    for line in ("  exllamav2: 0.3.2", "usable cores", "Back end: transformers, as --backend"):
        assert line in report
