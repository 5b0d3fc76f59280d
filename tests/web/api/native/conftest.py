import pytest

from tests.support.openai_client import RECITING
from tests.support.two_keys import TwoKeyServer


@pytest.fixture(scope="package")
def keyed(tmp_path_factory):
    with TwoKeyServer(tmp_path_factory.mktemp("keyed"), command=RECITING) as server:
        yield server
        assert "A request failed" not in server.log
