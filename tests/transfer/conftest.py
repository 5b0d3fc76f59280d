import io
import time
from functools import cache

import pytest

from sessions.config.settings import Settings
from sessions.transfer import reading
from sessions.transfer.omissions import Omissions
from sessions.transfer.sources import Source


@pytest.fixture
def read(monkeypatch):
    """Gives a file's conversations and omissions, without a database."""
    monkeypatch.setattr(reading, "Templates", cache(reading.Templates))  # Slow to load each time.
    settings = Settings()

    def read(data, if_invalid=None):
        omissions = Omissions(if_invalid)
        source = Source(io.BytesIO(data), "", "")
        return list(reading.read_conversations([source], settings, None, omissions)), omissions

    return read


@pytest.fixture
def two_hours_east(monkeypatch):
    """Local time is UTC+2."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EAST-2")
        time.tzset()
        yield
    time.tzset()
