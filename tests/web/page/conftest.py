"""The page runs in headless Chromium, against gunicorn. Each file shares a server and a tab."""

import pytest
from playwright.sync_api import Browser

from tests.support.browser import KEY, launch, page_server, tab


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with page_server(tmp_path_factory.mktemp("page")) as server:
        yield server
        assert "A request failed" not in server.log


@pytest.fixture(scope="module")
def browser():
    with launch() as browser:
        yield browser


@pytest.fixture(scope="module")
def shared_tab(browser: Browser, server):
    with tab(browser, server.port, KEY) as page:
        yield page


@pytest.fixture
def page(shared_tab, server):
    yield shared_tab
    if (cancel := shared_tab.locator("dialog[open] .cancel")).count():  # After a failure.
        cancel.click()
    for uuid in server.live()["replying"]:
        server.post(uuid, "cancel")
