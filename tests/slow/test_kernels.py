"""The CPU kernels in other builds, their self-check's verdicts, and accuracy on the real model."""

import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from sessions.backends.base import Chunk
from sessions.backends.llama_cpp.kernels import build, loading
from sessions.backends.loader import load_backend
from sessions.config.settings import ModelSettings
from tests.support.server import ROOT, environment

pytestmark = pytest.mark.usefixtures("cpu_kernels")

SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1"]
EMULATED_AVX512 = [
    *(flag.replace("256", "512") for flag in build.AVX2.flags),
    f"-include{ROOT}/tests/support/emulated_avx512.h",
]


@pytest.mark.parametrize("flags", [build.AVX2.flags, EMULATED_AVX512], ids=["AVX2", "AVX-512"])
def test_the_property_tests_under_address_sanitizer(tmp_path, flags):
    if flags is EMULATED_AVX512 and not Path("/usr/include/simde").is_dir():
        pytest.skip("Emulating AVX-512 needs SIMDe: apt-get install libsimde-dev")
    runtimes = [
        subprocess.check_output([*build.find_compiler(), f"-print-file-name={name}"], text=True)
        for name in ("libasan.so", "libstdc++.so")
    ]
    library = tmp_path / "kernels.so"
    build.compile_library(library, [*flags, *SANITIZERS])
    variables = environment(
        KERNEL_LIBRARY=library,
        LD_PRELOAD=":".join(runtime.strip() for runtime in runtimes),
        ASAN_OPTIONS="detect_leaks=0",  # Python leaks by design.
        OMP_THREAD_LIMIT=6,  # Some graphs then get fewer threads than planned.
    )
    pytest_flags = ["-xq", "--capture=no", "--noconftest", "tests/backends/kernels/test_ops.py"]
    command = [sys.executable, "-m", "pytest", *pytest_flags]
    subprocess.run(command, cwd=ROOT, env=variables, check=True)


@pytest.mark.parametrize("target", [build.AVX2, build.AVX512], ids=lambda target: target.name)
def test_it_compiles_without_warnings(tmp_path, target):
    library = tmp_path / "kernels.so"
    # GCC 12's own AVX-512 header uses uninitialised values on purpose.
    warnings = ["-Wall", "-Wextra", "-Werror", "-Wno-uninitialized", "-Wno-maybe-uninitialized"]
    build.compile_library(library, [*target.flags, *warnings])
    assert b"kernels_install" in library.read_bytes()


@pytest.mark.parametrize(
    "file, right, wrong, verdict",
    [
        ("matmul.h", "0b11'01'10'00", "0b11'10'01'00", "product kernel gives wrong results"),
        ("attention_cells.h", "if (cell_lists) cell", "if (false) cell", "attention kernel gives"),
        ("support.h", "run(task);", "for (int i = 0; i < 50; i++) run(task);", "is slower"),
    ],
)
def test_the_self_check_rejects_a_faulty_build(tmp_path, monkeypatch, file, right, wrong, verdict):
    sources = shutil.copytree(build.SOURCES, tmp_path / "sources")
    (sources / file).write_text((sources / file).read_text().replace(right, wrong))
    monkeypatch.setattr(build, "SOURCES", sources)
    with pytest.raises(build.Unavailable, match=verdict):
        loading.checked_library(tmp_path / "kernels", build.instruction_set())


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def test_kl_divergence_is_within_a_tenth_of_the_stock_kernels(
    gguf_file, reference_model, reference_tokenizer
):
    import torch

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
