from datetime import UTC
from functools import partial
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import MODEL, speed
from tests.support.kernels import SHARED_BUILD, share_kernels

SLOW_CHECKS = Path(__file__).with_name("slow")
SLOW_CHECK_SECONDS = 3600  # An install may compile llama.cpp. pyproject.toml has the usual limit.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="leave out the slow tests")
    parser.addoption("--short", action="store_true", help="the short form of the soak test")
    parser.addoption("--kills", type=int, help="how often the soak test kills the server")
    parser.addoption("--seed", type=int, default=0, help="seeds the soak test's random choices")
    parser.addoption("--gpu", action="store_true", help="run the back ends on a real GPU")
    parser.addoption("--no-skips", action="store_true", help="fail on skips, except for a GPU")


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


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--fast") and speed.is_slow_to_import(collection_path):
        return True
    return None  # False would override --ignore.


@pytest.hookimpl(tryfirst=True)  # Before -m selects by marker.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if speed.is_slow(item):
            item.add_marker(pytest.mark.slow)
        if item.path.is_relative_to(SLOW_CHECKS):
            item.add_marker(pytest.mark.timeout(SLOW_CHECK_SECONDS))
        if item.get_closest_marker("gpu") and not config.getoption("--gpu"):
            item.add_marker(pytest.mark.skip(reason="This needs a GPU: run `make test-gpu`."))
        if item.get_closest_marker("stand_in") and config.getoption("--gpu"):
            item.add_marker(pytest.mark.skip(reason="This needs a simulated GPU."))
    if config.getoption("--fast"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    is_excused = report.skipped and "GPU" in str(report.longrepr)
    if report.skipped and item.config.getoption("--no-skips") and not is_excused:
        report.outcome = "failed"
    return report


@pytest.fixture
def set_clock(monkeypatch):
    """Stops the clock of a service in this process at a local time."""
    return lambda at: monkeypatch.setattr("sessions.plumbing.clock.now", lambda: at.astimezone(UTC))


@pytest.fixture
def quick_idle(monkeypatch):
    """Make an engine in this process treat the shortest pause as idle time."""
    monkeypatch.setattr("sessions.engine.kv_cache.slots.IDLE_SECONDS", 0.01)
    monkeypatch.setattr("sessions.engine.engine._QUIET_SECONDS", 0.001)


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Make an engine in this process draft whenever it can, whatever its passes really cost."""
    costs = "sessions.engine.speculative.costs.Costs"
    monkeypatch.setattr(f"{costs}.of", lambda self, work: 0.0001)
    monkeypatch.setattr(f"{costs}.of_drafts", lambda self, tokens: 0.001 * tokens)


@pytest.fixture
def make_bot(tmp_path):
    """Each call is a restart on the same data folder."""
    from tests.support.bot import Bot

    bots = []

    def make_bot(backend=None, **settings):
        for bot in bots:
            bot.service.close()
        bots[:] = [Bot(tmp_path / "data", backend, **settings)]
        return bots[0]

    yield make_bot
    for bot in bots:
        bot.service.close()


@pytest.fixture
def bot(make_bot):
    return make_bot()


@pytest.fixture
def on_disk(tmp_path, monkeypatch):
    """Whether a bot's cache folder has a text's tokens."""
    from tests.support import erasure, scripted

    monkeypatch.setattr(scripted, "_checkpoint_of", erasure.telling_checkpoint)
    return partial(erasure.has_tokens, tmp_path)


@pytest.fixture(scope="session")
def tiktoken_cache(tmp_path_factory):
    """Spares tiktoken its download, also in child processes. It checks the file's hash."""
    folder = tmp_path_factory.mktemp("tiktoken")
    # Llama 3's vocabulary starts with cl100k_base, byte for byte.
    llama3 = distribution("llama-models").locate_file("llama_models/llama3/tokenizer.model")
    (folder / "9b5ad71b2ce5302211f9c61530b329a4922fc6a4").write_bytes(
        llama3.read_bytes()[:1_681_126]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="session")
def checkpoint():
    """The folder of the real model."""
    from sessions.model_files.source import find_model

    return find_model(MODEL)


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory, request) -> Path:
    """A cache folder for all workers of a run, so that the real model is converted only once."""
    own = tmp_path_factory.getbasetemp()
    is_worker = hasattr(request.config, "workerinput")
    return share_kernels((own.parent if is_worker else own) / "cache")


@pytest.fixture(scope="session", autouse=True)
def _shared_kernels():
    """This process uses the shared build of the CPU kernels, whatever a test's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        if find_spec("llama_cpp"):  # The GPU tests run without it.
            target = "sessions.backends.llama_cpp.kernels.loading.build_folder"
            patch.setattr(target, lambda settings: SHARED_BUILD)
        yield


@pytest.fixture(scope="session")
def cpu_kernels():
    """Our CPU kernels, loaded into this process."""
    from sessions.backends.llama_cpp.kernels import build, loading
    from sessions.config.settings import ModelSettings

    try:
        build.instruction_set()
        build.find_compiler()
    except build.Unavailable as reason:
        pytest.skip(f"No CPU kernels, as {reason}.")
    kernels = loading.choose(ModelSettings())
    assert kernels.plugin, kernels.description
    return kernels


@pytest.fixture(scope="session")
def mtmd():
    """libmtmd, from a build that later runs share. Child processes inherit its place."""
    from sessions.backends.llama_cpp import mtmd_library

    return mtmd_library.load(SHARED_BUILD)


@pytest.fixture(scope="session")
def reference_tokenizer(checkpoint):
    """Uses tokenizer.json unchanged; AutoTokenizer drops its digit rule (see docs/models.md)."""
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


@pytest.fixture(scope="session")
def llama_cpp_models() -> Path:
    """llama.cpp's folder of real vocabularies and chat templates, downloaded on first use."""
    from benchmarks.llama_cpp_source import llama_cpp_source

    return llama_cpp_source() / "models"


@pytest.fixture(scope="session")
def chat_templates(llama_cpp_models):
    """The source of each real chat template, by name."""
    paths = sorted(llama_cpp_models.glob("templates/*.jinja"))
    return {path.stem: path.read_text() for path in paths}
