from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import MODEL

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--short", action="store_true", help="the short form of the soak test")
    parser.addoption("--gpu", action="store_true", help="run the back ends on a real card")
    parser.addoption("--no-skips", action="store_true", help="fail tests that skip, but for a GPU")


def pytest_configure(config):
    if config.getoption("--gpu"):
        try:
            from sessions.backends.torch_support import cuda_problem
        except ImportError as error:
            raise pytest.UsageError(
                f"These tests need {error.name}: install it, as `make test` does."
            ) from None
        if problem := cuda_problem():
            raise pytest.UsageError(f"These tests need an NVIDIA GPU: {problem}.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips") and "GPU" not in str(report.longrepr):
        report.outcome = "failed"
    return report


@pytest.fixture
def quick_idle(monkeypatch):
    """An engine in this process takes the shortest rest as idle time."""
    monkeypatch.setattr("sessions.engine.kv_cache.slots.IDLE_SECONDS", 0.01)
    monkeypatch.setattr("sessions.engine.engine._QUIET_SECONDS", 0.001)


@pytest.fixture(scope="session")
def checkpoint():
    """The folder of the real model."""
    from sessions.backends.model_source import find_model

    return find_model(MODEL)


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory) -> Path:
    """Shared, so that the real model is converted once in a run."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def reference_tokenizer(checkpoint):
    """On tokenizer.json as it is: AutoTokenizer drops its rule for digits (see docs/models.md)."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(checkpoint)


@pytest.fixture(scope="session")
def reference_model(checkpoint):
    """Plain transformers in float32, the oracle for logits."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32").eval()


@pytest.fixture(scope="session")
def gguf_file(checkpoint, cache_dir) -> Path:
    """The real model, as the service converts it."""
    from sessions.backends.convert import checkpoint_to_gguf

    return checkpoint_to_gguf(checkpoint, cache_dir, "q8_0")
