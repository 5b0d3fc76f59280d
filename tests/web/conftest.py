import re

import pytest

from tests.support.server import SCRIPTED, Server


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    flags = ["--allow-origin", "https://app.example/", "--allow-host", "Bots.Example"]
    with Server(tmp_path_factory.mktemp("scripted"), *flags, command=SCRIPTED) as server:
        yield server
        assert "A request failed" not in server.log and "Warning" not in server.log


@pytest.fixture
def uuid(request):
    return re.sub(r"\W", "_", request.node.name)[:200]
