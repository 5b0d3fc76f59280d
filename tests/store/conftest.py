from contextlib import closing

import pytest

from tests.support.database import HandyStore


@pytest.fixture
def store(tmp_path):
    with closing(HandyStore(tmp_path / "data")) as store:
        yield store
