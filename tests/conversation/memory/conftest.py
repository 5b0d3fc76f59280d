import pytest

from tests.support.memory import backend


@pytest.fixture
def start(make_bot, quick_idle, monkeypatch):
    """Starts a bot that prefetches and summarises after the shortest pause."""
    monkeypatch.setattr("sessions.conversation.upkeep.idle_work.QUIET_SECONDS", 0.001)

    def start(model=None, **settings):
        return make_bot(model or backend(), **{"prefetch": True, "kv_cache_disk": 0} | settings)

    return start
