import time

import pytest


@pytest.fixture
def two_hours_east(monkeypatch):
    """Local time is UTC+2."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EAST-2")
        time.tzset()
        yield
    time.tzset()
