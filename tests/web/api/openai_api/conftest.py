import pytest

from tests.support.openai_client import RECITING, connect
from tests.support.server import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("openai"), "-c", 2048, command=RECITING) as server:
        yield server
        assert "A request failed" not in server.log


@pytest.fixture(scope="session")
def client(server):
    with connect(server) as client:
        yield client
