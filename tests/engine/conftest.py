import pytest

from sessions.engine.local import Engine


@pytest.fixture
def start():
    """Starts an engine on a back end, and forgets the steps of its warm-up."""
    engines = []

    def start(backend):
        engines.append(Engine(lambda: backend))
        backend.steps.clear()
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
