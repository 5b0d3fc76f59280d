"""Driving the web page in headless Chromium."""

import re
import shutil
from contextlib import contextmanager
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.openai_client import RECITING
from tests.support.two_keys import TwoKeyServer

MARKUP = "<img src=x onerror=\"document.title='run'\"><script>1</script> &amp; **b**"

KEY = "secret-of-ann"

expect.set_options(timeout=30_000)


def page_server(folder, *flags, further_models="", **options):
    """Two keys and two models, which recite, think and have the adapter `loud`."""
    config = folder / "config.toml"
    config.write_text('[models.second]\nmodel = "second"\nlength = 512\n' + further_models)
    return TwoKeyServer(folder, "--config", config, *flags, command=RECITING, **options)


@contextmanager
def launch():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH: apt install chromium")
    with sync_playwright() as playwright:
        flags = ["--no-proxy-server", "--disable-gpu"]  # An emulated GPU makes each frame slow.
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@contextmanager
def tab(browser, port, key=None, **options):
    """Fails on a script error, on whatever the policy blocks, and on a request to elsewhere."""
    home, faults = f"http://127.0.0.1:{port}/", []
    own = (home, f"blob:{home}")
    options = {"viewport": {"width": 1280, "height": 800}, "reduced_motion": "reduce"} | options

    def logged(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    with browser.new_context(base_url=home, **options) as context:
        if key:
            context.add_init_script(f"if (location.host) sessionStorage['sessions-key'] = {key!r}")
        page = context.new_page()
        page.on("console", logged)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent.url))
        yield page
    assert faults == []


def visit(page, uuid):
    page.goto(f"/#{urlencode({'uuid': uuid})}")
    expect(page.locator("#title")).to_have_text(uuid)
    expect(page.locator("#open-settings")).to_be_enabled()


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def send(page, line):
    expect(page.locator("#send")).to_be_enabled()
    page.locator("#query").fill(line)
    page.keyboard.press("Enter")


def said(page):
    """The texts of the stored messages after the system ones."""
    return page.locator(".message[data-id]:not(.system) .content")


def replying(page):
    return page.locator("[aria-busy] .content")


def message(page, text):
    return page.locator(".message[data-id]", has_text=text)


def field(page, label):
    """A field of the open dialog, by its accessible name."""
    dialog = page.locator("dialog[open]")
    named = {"name": label, "exact": True}
    return dialog.get_by_role("textbox", **named).or_(dialog.get_by_role("combobox", **named))


def dialogue(*lines):
    roles = ["user", "assistant"]
    return [{"role": roles[n % 2], "content": line} for n, line in enumerate(lines)]


@contextmanager
def failing(page):
    """No request for the API gets through. The page's files do, so that it can be reloaded."""
    pattern = re.compile(r"^http://[^/]+/(?!page/).+")
    page.route(pattern, lambda route: route.abort())
    try:
        yield
    finally:
        page.unroute(pattern)


def lose_response(page, pattern):
    """The next such request is carried out, but the page never learns that."""

    def lose(route):
        route.fetch()
        route.abort()

    page.route(pattern, lose, times=1)


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    press(page.locator("#key"), "Continue")


def settle(page):
    """Wait until the page has polled twice, by when it has repeated any request that waited."""
    expect(page.locator("#connection")).to_be_empty()
    for _ in range(2):
        page.wait_for_event("response", lambda response: "/live?" in response.url)
