import pytest

from sessions.config.settings import EngineSettings
from sessions.engine.engine import LocalEngine


@pytest.fixture
def start(tmp_path):
    """Starts an engine on a back end, and forgets the steps of its warm-up.

    Its files are in `tmp_path / "state"`.
    """
    engines = []

    def start(backend, **settings):
        defaults = {
            "cache_dir": tmp_path,
            "prefill_chunk": 64,
            "speculative_decoding": False,
            "time_slice": 0,
        }
        given = EngineSettings(**defaults | settings)
        engines.append(LocalEngine(lambda: backend, given, tmp_path / "state"))
        backend.steps.clear()
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
