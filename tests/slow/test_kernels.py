"""The CPU kernels in other builds, their self-check's verdicts, and accuracy on the real model."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from benchmarks.quantised import quantise
from sessions.backends.base import Chunk
from sessions.backends.convert import checkpoint_to_gguf
from sessions.backends.llama_cpp.kernels import build, loading
from sessions.backends.loader import load_backend
from sessions.config.settings import ModelSettings
from tests.support.server import ROOT, environment

pytestmark = pytest.mark.usefixtures("cpu_kernels")

OP_TESTS = [
    f"tests/backends/kernels/test_{ops}.py" for ops in ("products", "attention", "small_ops")
]


def compile_variant(variant, library):
    command = [sys.executable, "-m", "tests.support.kernel_builds", variant, library]
    subprocess.run(command, cwd=ROOT, check=True)


@pytest.mark.parametrize("variant", ["AVX2", "AVX-512"])
def test_the_property_tests_under_address_sanitizer(tmp_path, variant):
    """AVX-512 is emulated, so that this runs on any CPU."""
    runtimes = [
        subprocess.check_output([*build.find_compiler(), f"-print-file-name={name}"], text=True)
        for name in ("libasan.so", "libstdc++.so")
    ]
    library = tmp_path / "kernels.so"
    compile_variant(variant, library)
    variables = environment(
        KERNEL_LIBRARY=library,
        LD_PRELOAD=":".join(runtime.strip() for runtime in runtimes),
        ASAN_OPTIONS="detect_leaks=0",  # Python leaks by design.
        OMP_THREAD_LIMIT=6,  # Some graphs then get fewer threads than planned.
        OMP_WAIT_POLICY="passive",
    )
    flags = ["-xq", "--capture=no", "--confcutdir", "tests/backends/kernels"]
    command = [sys.executable, "-m", "pytest", *flags, *OP_TESTS]
    subprocess.run(command, cwd=ROOT, env=variables, check=True)


def test_each_kernel_gets_its_own_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "compile_library", lambda file, _: compile_variant("faulty", file))
    _, faults = loading.checked_library(tmp_path / "kernels", build.instruction_set())
    assert faults.pop("F32 convolution").startswith("is slower")
    assert faults == {
        "Q5_0 product": "gives wrong results",
        "F32 delta rule": "is never called",
        "F32 weighting": "crashes or hangs",
    }


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@pytest.mark.parametrize("file_type", ["Q8_0", "Q4_K_M"])
def test_kl_divergence_is_within_a_tenth_of_the_stock_kernels(
    checkpoint, cache_dir, reference_model, reference_tokenizer, tmp_path, file_type
):
    import torch

    gguf_file = tmp_path / "model.gguf"
    quantise(checkpoint_to_gguf(checkpoint, cache_dir, "f16"), gguf_file, file_type)
    tokens = reference_tokenizer((ROOT / "docs/architecture.md").read_text())["input_ids"][:1500]
    with torch.no_grad():
        expected = log_softmax(reference_model(torch.tensor([tokens])).logits[0].numpy())

    def divergence(**settings):
        given = ModelSettings(model=str(gguf_file), length=2048, device="cpu", **settings)
        sizes = np.cumsum([256, 1, 1, 1, 1, 4, 8, 24] * 5)  # Every path of the kernels.
        batches = np.split(tokens, sizes)
        with closing(load_backend(given)) as backend:
            rows = [backend.forward([Chunk(0, b.tolist(), len(b))])[0].copy() for b in batches]
        got = log_softmax(np.concatenate(rows))
        return (np.exp(expected) * (expected - got)).sum(-1).mean()

    ours, stock = divergence(), divergence(cpu_kernels=False)
    print(f"Mean KL divergence: {ours:.5f} with our kernels, {stock:.5f} with the stock ones.")
    assert 0 < ours < 1.1 * stock
