"""The page with API keys, from the first question to a crash."""

import os
import re
import signal
from contextlib import suppress

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    KEY,
    dialogue,
    enter_key,
    press,
    replying,
    said,
    send,
    settle,
    tab,
)
from tests.support.server import SCRIPTED, Server, eventually, free_port
from tests.support.two_keys import BOB


def test_two_keys_never_see_each_others_drafts(browser, server):
    server.put(uuid="shared")
    server.http.put("/prompt", json={"uuid": "shared"}, headers=BOB).raise_for_status()

    def sign_in(key):
        page.goto("/#uuid=shared")
        enter_key(page, key)
        expect(page.locator("#open-settings")).to_be_enabled()

    def forget_key():
        with page.expect_event("load"):
            press(page, "Forget key")

    with tab(browser, server.port) as page:
        sign_in(KEY)
        page.locator("#query").fill("of ann")
        forget_key()
        sign_in("secret-of-bob")
        expect(page.locator("#list b")).to_have_text(["shared"])
        expect(page.locator("#query")).to_be_empty()

        # Bob's key is revoked while his line waits, and Ann enters hers.
        page.route("**/chat", lambda route: route.fulfill(status=401), times=1)
        send(page, "of bob")
        with page.expect_event("load"):
            enter_key(page, KEY)
        expect(page.locator("#query")).to_have_value("of ann")
        settle(page)
        assert server.said("shared") == []


@pytest.mark.parametrize("is_remembered", [True, False])
def test_forget_key_reaches_every_tab(browser, server, is_remembered):
    server.put(uuid="a", messages=dialogue("secret"))
    with tab(browser, server.port) as page:
        tabs = [page, second := page.context.new_page(), away := page.context.new_page()]
        for each in tabs:
            each.goto("/#uuid=a")
            if each is page or not is_remembered:
                each.get_by_label("Remember").set_checked(is_remembered)
                enter_key(each, KEY)
            expect(said(each)).to_have_text(["secret"])
        second.locator("#query").fill("a draft")
        away.goto("/health")
        press(page, "Forget key")
        expect(second.get_by_label("API key")).to_be_visible()
        away.go_back()
        for each in tabs:
            expect(each.get_by_label("API key")).to_be_visible()
            assert "secret" not in each.evaluate(
                "document.body.textContent + JSON.stringify([sessionStorage, localStorage])"
            )


def test_it_asks_for_the_key_and_waits_out_loading_and_a_crash(browser, tmp_path):
    port = free_port()
    flags = ["--api-key", KEY, "--port", port]
    (tmp_path / "keep-loading").touch()

    def serves_the_page():
        with suppress(httpx.TransportError):
            return first.http.get(f"http://127.0.0.1:{port}/").is_success

    with (
        Server(tmp_path, *flags, command=SCRIPTED, wait=False) as first,
        tab(browser, port) as page,
    ):
        eventually(serves_the_page)
        page.goto("/")
        for key, problem in [("ключ", "ASCII"), ("wrong", "does not know"), (f" {KEY} ", None)]:
            enter_key(page, key)
            if problem:
                expect(page.locator("#key .error")).to_contain_text(problem)
        expect(page.locator("#connection")).to_contain_text("still loading")
        (tmp_path / "keep-loading").unlink()
        press(page, "Start a conversation")
        page.get_by_label("Name", exact=True).fill("kept")
        page.get_by_label("Reply tokens").fill("0")
        press(page, "Create")
        expect(page.locator("#title")).to_have_text("kept")
        page.reload()
        expect(page.locator("#title")).to_have_text("kept")
        assert page.evaluate("localStorage.length") == 0

        send(page, "FOREVER")
        expect(replying(page)).to_contain_text("xxx")
        os.kill(first.worker_pid, signal.SIGKILL)
        first.process.wait(60)
        expect(page.locator("#connection")).to_contain_text("does not answer")
        with Server(tmp_path, *flags, command=SCRIPTED) as second:
            second.http.headers["Authorization"] = f"Bearer {KEY}"
            eventually(lambda: any(t["text"] for t in second.get("/live", uuid="kept")["turns"]))
            expect(page.locator("#connection")).to_be_empty()
            press(page, "Stop")
            expect(said(page)).to_have_text(["FOREVER", re.compile("^x+$")])
            expect(said(page)).to_have_text(second.said("kept"))
            press(page, "Forget key")
            expect(page.get_by_label("API key")).to_be_visible()
