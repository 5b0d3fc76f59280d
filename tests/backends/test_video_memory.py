"""Loading and unloading on a real card. The readings assume that nothing else uses the card."""

import pytest
import torch

from sessions.backends import hardware
from sessions.backends.base import Chunk
from tests.support.logits import ROUNDING, TOKENS, gap, run
from tests.support.tiny import build_model

pytestmark = pytest.mark.gpu


def used_megabytes():
    """As the driver counts, so with the memory that allocators hold on to."""
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 1e6


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """About 100 MB of weights."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 4}
    folder = tmp_path_factory.mktemp("model")
    return build_model(folder, num_attention_heads=8, initializer_range=0.02, **sizes)


def test_closing_returns_the_video_memory_and_50_cycles_leak_none(runtime, model, cache_dir):
    loaded, closed = [], []
    for _ in range(52):
        backend = runtime.load(model, cache_dir)
        backend.forward([Chunk(0, TOKENS[:40])])
        backend.forward([Chunk(0, [5]), Chunk(1, [5])])
        loaded.append(used_megabytes())
        backend.close()
        hardware.return_freed_memory()
        closed.append(used_megabytes())
    print(f"MB loaded: {loaded[1]:.0f}. Closed: {closed[1]:.0f}, and {closed[-1]:.0f} 50 cycles on")
    assert closed[1] < loaded[1] - 90
    assert closed[-1] < closed[1] + 10


def test_models_on_different_back_ends_take_turns(runtime, exllama, tiny, cache_dir, oracle):
    """ExLlamaV2 changes the thread's CUDA stream, and its extension's state is process-wide."""
    folders = tiny("sentencepiece"), tiny("llama")
    staying, leaving = runtime.load(folders[0], cache_dir), exllama.load(folders[1], cache_dir)
    expected = [oracle(folder, TOKENS[:40]) for folder in folders]
    for start in (0, 10, 20):
        for backend, logits in zip((staying, leaving), expected, strict=True):
            step = slice(start, start + 10)
            assert gap(run(backend, 0, TOKENS[step]), logits[step]) < ROUNDING
    leaving.close()
    hardware.return_freed_memory()
    assert gap(run(staying, 0, TOKENS[30:40]), expected[0][30:]) < ROUNDING
