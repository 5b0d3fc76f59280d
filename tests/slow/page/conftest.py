"""Each test has a tab of its own, open on the conversation `a`."""

import pytest

from tests.support.browser import (
    KEY,
    dialogue,
    launch,
    page_server,
    tab,
    visit,
)


@pytest.fixture(scope="module")
def browser():
    with launch() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with page_server(tmp_path_factory.mktemp("page")) as server:
        yield server


@pytest.fixture
def page(browser, server):
    server.put(uuid="a", messages=dialogue("one", "two", "three", "four"))
    server.put(uuid="b", messages=[{"role": "system", "content": "Of b."}])
    with tab(browser, server.port, KEY) as page:
        visit(page, "a")
        yield page
