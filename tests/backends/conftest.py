"""The runtimes that the conformance suite runs on. With --gpu they are those on a real card."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file, save_file

from sessions.backends.loader import load_backend
from sessions.config.settings import ModelSettings
from tests.support import exllama_on_cpu
from tests.support.tiny import CHATML, build_adapter, build_model

MODELS = {
    "llama": {"hidden_size": 128, "num_attention_heads": 4, "padding": 5},
    "sentencepiece": {"tokenizer": "sentencepiece", "chat_template": "{{ bos_token }}" + CHATML},
    "sliding": {"model_type": "mistral", "sliding_window": 16},
    "gpt2": {
        "model_type": "gpt2",
        "tokenizer": "gpt-2",
        "chat_template": None,
        "max_position_embeddings": 300,
        "num_key_value_heads": 4,
        "intermediate_size": 256,
    },
}


@dataclass(frozen=True)
class Runtime:
    backend: str
    settings: dict = field(default_factory=dict)
    card: dict | None = None
    """The stand-in card's features, or None for real hardware."""
    unsupported: tuple = ()
    """Models that it refuses, as the runtime's own tests check."""

    def load(self, model, cache_dir, **settings):
        given = {"backend": self.backend, "length": 300, **self.settings, **settings}
        with exllama_on_cpu.card(**self.card) if self.card else nullcontext():
            return load_backend(ModelSettings(model=str(model), cache_dir=cache_dir, **given))


NOT_CONVERTED = ("sliding", "gpt2")
ON_CPU = {
    "llama.cpp": Runtime(
        "llama.cpp", {"convert_to": "f16", "flash_attention": "off"}, None, NOT_CONVERTED
    ),
    "llama.cpp-flash": Runtime(
        "llama.cpp", {"convert_to": "f16", "flash_attention": "on"}, None, NOT_CONVERTED
    ),
    "transformers": Runtime("transformers", {"device": "cpu"}),
    "exllamav2": Runtime("exllamav2", card={"paged": False}),
    "exllamav2-paged": Runtime("exllamav2", card={"paged": True}),
}
ON_GPU = {
    "transformers": Runtime("transformers", {"device": "cuda", "quantize": "none"}),
    "exllamav2": Runtime("exllamav2"),
}
if find_spec("llama_cpp"):
    ON_GPU["llama.cpp"] = Runtime(
        "llama.cpp", {"convert_to": "f16", "device": "cuda"}, None, NOT_CONVERTED
    )


def pytest_generate_tests(metafunc):
    runtimes = ON_GPU if metafunc.config.getoption("--gpu") else ON_CPU
    cases = {
        "runtime": runtimes,
        "exllama": {name: each for name, each in runtimes.items() if each.backend == "exllamav2"},
        "served": {
            f"{name}-{model}": (each, model)
            for name, each in runtimes.items()
            for model in MODELS
            if model not in each.unsupported
        },
    }
    for name in sorted(cases.keys() & metafunc.fixturenames):  # All workers need one order.
        metafunc.parametrize(name, cases[name].values(), ids=cases[name], scope="module")


@pytest.fixture(scope="module", autouse=True)
def _little_rounding_on_a_gpu():
    """BF16, and llama.cpp's sums in FP16, change a random model's logits as much as a fault does.

    tests/on_demand/test_gpu_service.py runs a real model with both.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.cuda.is_bf16_supported", lambda *_: False)
        patch.setenv("GGML_CUDA_CUBLAS_COMPUTE_TYPE", "f32")
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of one of `MODELS`, and its adapter is the folder `adapter` beside it."""

    @cache
    def tiny(name):
        folder = build_model(tmp_path_factory.mktemp(name) / "model", **MODELS[name])
        if name == "gpt2":  # As the published one names its tensors.
            weights = load_file(file := folder / "model.safetensors")
            save_file({k.removeprefix("transformer."): w for k, w in weights.items()}, file)
        else:
            build_adapter(folder, folder.with_name("adapter"), strength=0.1)
        return folder

    return tiny


@pytest.fixture(scope="session")
def oracle():
    """Plain transformers, and PEFT, in float32 on the CPU."""
    from transformers import AutoModelForCausalLM

    def logits(folder, tokens, adapter=None, **config):
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype="float32", attn_implementation="eager", **config
        )
        if adapter:
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
        with torch.no_grad():
            return model.eval()(torch.tensor([tokens])).logits[0].numpy()

    return logits
