"""Driving the web page in headless Chromium."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=\"document.title='run'\"><script>1</script> &amp; **b**"

expect.set_options(timeout=30_000)


@contextmanager
def launch():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH: apt install chromium")
    with sync_playwright() as playwright:
        flags = ["--no-proxy-server", "--disable-gpu"]  # An emulated GPU makes each frame slow.
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@contextmanager
def tab(browser, port, **options):
    """Fails on a script error, on whatever the policy blocks, and on a request to elsewhere."""
    home, faults = f"http://127.0.0.1:{port}/", []
    options = {"viewport": {"width": 1280, "height": 800}, "reduced_motion": "reduce"} | options

    def logged(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    with browser.new_context(base_url=home, **options) as context:
        page = context.new_page()
        page.on("console", logged)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda sent: sent.url.startswith(home) or faults.append(sent.url))
        yield page
    assert faults == []


def visit(page, uuid):
    page.goto(f"/#{urlencode({'uuid': uuid})}")
    expect(page.locator("#title")).to_have_text(uuid)


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()
