"""The service has carried out a request, and its response does not reach the page."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import lose_response, message, press, said, send

FOUR = ["one", "two", "three", "four"]


def uuids(server):
    return {each["uuid"] for each in server.get("/sessions")["sessions"]}


@pytest.mark.parametrize("reloads", [False, True], ids=["same-page", "reload"])
@pytest.mark.parametrize("arrives", [True, False], ids=["stored", "not-stored"])
def test_stop_gives_a_line_back_only_if_it_was_not_stored(page, server, arrives, reloads):
    api, is_sent = re.compile(r"^http://[^/]+/(?!page/).+"), False

    def break_down_at_the_line(route):
        nonlocal is_sent
        if route.request.url.endswith("/chat") and not is_sent:
            is_sent = True
            if arrives:
                route.fetch()
        route.abort() if is_sent else route.continue_()

    page.route(api, break_down_at_the_line)
    send(page, "mine")
    expect(page.locator("#connection")).to_contain_text("does not answer")
    press(page, "Stop")
    expect(page.locator("[aria-busy] footer")).to_have_text("Stopping…")
    if reloads:
        page.reload()
    page.unroute(api)
    stored = [*FOUR, "mine", "ok"] if arrives else FOUR
    expect(said(page)).to_have_text(stored)
    expect(page.locator("#send")).to_be_enabled()
    expect(page.locator("#query")).to_have_value("" if arrives else "mine")
    assert server.said("a") == stored


def test_an_undo_is_made_once_and_not_reported_as_refused(page, server):
    lose_response(page, "**/undo")
    with page.expect_response("**/undo"):
        press(page, "Undo")
    expect(page.get_by_role("button", name="Undo")).to_be_enabled()
    expect(page.locator("#problem")).to_be_hidden()
    assert server.said("a") == FOUR[:-1]


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize("action", ["Create", "Fork"])
def test_a_new_conversation_is_made_once_and_opens(page, server, action, is_named):
    before = uuids(server)
    if action == "Create":
        lose_response(page, re.compile(r"\d/prompt$"))
        press(page, "New conversation")
    else:
        lose_response(page, "**/fork")
        press(message(page, "two"), "Fork")
    page.locator("dialog[open] [name=uuid]").fill(action if is_named else "")
    press(page.locator("dialog[open]"), action)
    expect(page.locator("#title")).not_to_have_text("a")
    assert uuids(server) - before == {page.locator("#title").text_content()}
