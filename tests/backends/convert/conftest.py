import shutil
from contextlib import closing

import numpy as np
import pytest

from sessions.backends.base import BASE_MODEL, Chunk
from sessions.backends.convert import checkpoint_to_gguf
from sessions.backends.llama_cpp.backend import LlamaBackend
from sessions.config.settings import ModelSettings
from tests.support.tiny import build_model

TOKENS = np.random.default_rng(0).integers(400, size=96).tolist()


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    """A tiny checkpoint that no test changes."""
    return build_model(tmp_path_factory.mktemp("pristine"))


@pytest.fixture
def model(pristine, tmp_path):
    """A tiny checkpoint to change."""
    return shutil.copytree(pristine, tmp_path / "model")


@pytest.fixture
def convert(tmp_path):
    return lambda folder, kind="f16": checkpoint_to_gguf(folder, tmp_path / "cache", kind)


@pytest.fixture(scope="session")
def logit_gap():
    """How far llama.cpp's logits are from a torch model's, as a share of their spread."""
    import torch

    def measure(reference, gguf, adapter=None, tokens=TOKENS):
        with torch.no_grad():
            expected = reference(torch.tensor([tokens])).logits[0].numpy()
        settings = ModelSettings(slots=1, length=256, threads=1, device="cpu")
        with closing(LlamaBackend(gguf, {"a": adapter} if adapter else {}, settings)) as backend:
            [found] = backend.forward(
                [Chunk(0, tokens, len(tokens))], "a" if adapter else BASE_MODEL
            )
            gap = float(np.sqrt(np.mean((found - expected) ** 2)) / expected.std())
        print(f"logit gap {gap:.4f}")
        return gap

    return measure
