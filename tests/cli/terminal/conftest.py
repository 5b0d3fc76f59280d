import re

import pytest

from tests.support.openai_client import RECITING
from tests.support.server import Server

KEY = "a-key-that-is-long-enough"


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    with Server(folder, command=RECITING, SESSIONS_API_KEY=KEY) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture
def variables(server):
    return {"SESSIONS_URL": str(server.http.base_url), "SESSIONS_KEY": KEY}


@pytest.fixture
def uuid(request):
    return re.sub(r"\W", "_", request.node.name)[:200]
