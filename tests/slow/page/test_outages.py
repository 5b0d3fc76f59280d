"""The page while the service is busy, hangs or cannot be reached."""

import os
import re
import signal
import sqlite3
from contextlib import closing, contextmanager
from datetime import datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    dialogue,
    failing,
    field,
    message,
    press,
    replying,
    said,
    send,
    settle,
    visit,
)
from tests.support.two_keys import ENDLESS


@contextmanager
def hung(server, page):
    """The kernel still accepts requests, and the service reads them when it wakes."""
    worker = server.worker_pid
    os.kill(worker, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(worker, signal.SIGCONT)


def unreachable(server, page):
    return failing(page)


@pytest.mark.parametrize("outage", [hung, unreachable])
def test_cancel_calls_off_a_waiting_change(page, server, outage):
    before = server.get("/sessions/a")
    with outage(server, page):
        for within, name in [(message(page, "one"), "Delete"), (page, "Delete conversation")]:
            press(within, name)
            press(page.locator("#confirm"), "Delete")
            expect(page.locator("#confirm .waiting")).to_contain_text("Waiting")
            press(page.locator("#confirm"), "Cancel")

        press(message(page, "two"), "Edit")
        page.get_by_label("Edit message").fill("edited")
        page.keyboard.press("Enter")
        press(page.locator(".message form"), "Cancel")

        press(page, "Settings")
        field(page, "Persona").fill("Never.")
        press(page.locator("#settings"), "Save")
        for _ in range(2):
            page.keyboard.press("Escape")

        press(page, "Undo")
        press(page.locator("#pending"), "Cancel")

        expect(page.locator("#connection")).to_contain_text("does not answer")
        send(page, "never")
        press(page, "Stop")
        expect(page.locator("#query")).to_have_value("never")
    settle(page)
    assert server.get("/sessions/a") == before


def test_what_waits_behind_a_bots_reply_can_be_called_off(page, server):
    with server.start("a", **ENDLESS):
        expect(replying(page)).to_contain_text("xxx")
        expect(page.get_by_role("button", name="Undo")).to_be_disabled()
        page.locator("#query").press("Escape")
        send(page, "mine")
        server.wait_for_queue(1)
        press(page, "Stop")
        expect(page.locator("#query")).to_have_value("mine")
        server.wait_for_queue(0)

        press(message(page, "one"), "Delete")
        press(page.locator("#confirm"), "Delete")
        server.wait_for_queue(1)
        press(page.locator("#confirm"), "Cancel")
        server.wait_for_queue(0)
        assert server.post("a", "cancel").json()["cancelled"]
    server.chat("a", "after")
    assert server.said("a")[::2] == ["one", "three", "FOREVER", "after"]


def test_undo_is_disabled_at_the_moment_when_a_bots_message_appears(page, server):
    page.evaluate(
        """() => new MutationObserver(() => {
            const undo = document.querySelector(".last-actions").lastChild;
            if (document.querySelectorAll(".message[data-id]").length === 5)
                window.atArrival ??= String(undo.ariaDisabled);
        }).observe(document.querySelector("#transcript"), { childList: true })"""
    )
    server.post("a", "messages", messages=dialogue("five")).raise_for_status()
    expect(said(page)).to_have_count(5)
    assert page.evaluate("window.atArrival") == "true"
    expect(page.get_by_role("button", name="Undo")).to_be_enabled()


def test_an_old_unsent_line_is_given_back_instead_of_sent(page, server):
    with failing(page):
        send(page, "stale")
        page.clock.install(time=datetime.now() + timedelta(days=2))
        page.reload()
    expect(page.locator("#query")).to_have_value("stale")
    settle(page)
    assert len(server.said("a")) == 4


def test_clicks_do_not_pile_up(page, server):
    with failing(page):
        for name in ["Undo", "Undo", "Regenerate", "Undo", "Continue"]:
            page.locator(".last-actions").get_by_role("button", name=name).click(force=True)
        message(page, "one").get_by_role("button", name="Pin").click(force=True)
    expect(said(page)).to_have_text(["one", "two", "three"])
    settle(page)
    assert server.said("a") == ["one", "two", "three"]
    expect(page.locator("#pins")).to_be_hidden()


def test_a_bots_long_reply_keeps_its_stop_button_in_view(page, server):
    with server.start("a", query="«" + "a\n" * 60 + "» FOREVER", max_length=0):
        expect(replying(page)).to_contain_text("x")
        expect(page.locator(".message.user").last).not_to_be_in_viewport()
        expect(page.get_by_role("button", name="Stop this reply")).to_be_in_viewport()
        press(page, "Stop this reply")
        expect(said(page)).to_have_count(6)


def test_a_waiting_deletion_asks_again_if_a_bot_spoke_meanwhile(page, server):
    with failing(page):
        press(page, "Delete conversation")
        press(page.locator("#confirm"), "Delete")
        server.chat("a", "five")
    expect(page.locator("#confirm .error")).to_contain_text("has changed")
    assert len(server.said("a")) == 6
    press(page.locator("#confirm"), "Delete")
    expect(page.locator("#welcome")).to_be_visible()


def test_a_line_goes_to_the_conversation_on_screen_and_survives_a_reload(page, server):
    expect(page.locator("#list a")).to_have_count(2)
    with failing(page):
        press(page, "Settings")
        field(page, "Persona").fill("Of a.")
        press(page.locator("#settings"), "Save")
        page.goto("/#uuid=b")
        expect(page.locator("#title")).to_have_text("b")
        expect(page.locator("#settings")).to_be_hidden()
        expect(page.locator("#open-settings")).to_be_disabled()
        expect(page.locator(".message")).to_have_count(0)
        send(page, "for b")
        page.reload()
    expect(said(page)).to_have_text(["for b", "ok"])
    assert server.get("/sessions/b")["messages"][0]["content"] == "Of b."
    assert len(server.get("/sessions/a")["messages"]) == 4

    visit(page, "a")
    press(page.locator("#settings"), "Save")
    expect(page.locator(".message.system")).to_contain_text("Of a.")


def test_stop_acts_while_the_database_is_locked(page, server):
    server.put(uuid="a", resume=True, settings={"max_length": 0})
    send(page, "FOREVER")
    expect(replying(page)).to_contain_text("xxx")
    with closing(sqlite3.connect(server.folder / "sessions.db", timeout=60)) as other_program:
        other_program.execute("BEGIN IMMEDIATE")
        press(page, "Stop")
        expect(page.locator("[aria-busy] footer")).to_have_text("Stopping…")
        server.turn("a", lambda turn: turn["stopping"])
        assert len(server.said("a")) == 4
    expect(page.locator(".assistant footer")).to_contain_text("stopped")


def test_a_hidden_tab_does_not_poll(page, server):
    def set_hidden(is_hidden):
        page.evaluate(
            """value => {
                Object.defineProperty(document, "hidden", { value, configurable: true });
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            is_hidden,
        )

    page.clock.install()
    page.reload()
    expect(page.locator("#used")).not_to_be_empty()
    set_hidden(True)
    polls = []
    page.on("request", lambda request: "/live" in request.url and polls.append(request))
    for line in range(5):
        server.chat("a", f"line {line}")
        page.clock.run_for(2000)
    assert len(polls) <= 1  # One may have been on its way.
    set_hidden(False)
    expect(said(page)).to_have_count(14)


def test_closing_the_tab_asks_first_only_with_typed_text(page):
    # Not a real close: Chromium may exit if its context is closed just after a refused one.
    asks = "!dispatchEvent(new Event('beforeunload', { cancelable: true }))"
    assert not page.evaluate(asks)
    page.locator("#query").fill("a draft")
    assert page.evaluate(asks)


def test_a_line_that_waits_is_not_sent_to_a_conversation_that_took_the_name(page, server):
    with failing(page):
        with page.expect_event("requestfailed", lambda sent: "/live" not in sent.url):
            send(page, "mine")
        server.put(uuid="a", messages=dialogue("new"))
    expect(page.locator("#query")).to_have_value("mine")
    expect(page.locator("#problem")).to_contain_text("has replaced")
    assert server.said("a") == ["new"]


def test_an_editor_takes_text_while_its_messages_pin_waits(page):
    with failing(page):
        press(message(page, "one"), "Pin")
        press(message(page, "one"), "Edit")
        page.keyboard.type("!")
        expect(page.get_by_label("Edit message")).to_have_value(re.compile("!"))


def test_every_change_and_deletion_carries_a_condition(page, server):
    server.put(uuid="a", resume=True, memory={"summary": 50})
    changes = []

    def record(sent):
        if sent.method != "GET" and not sent.url.endswith("/prompt"):
            changes.append(sent.url + (sent.post_data or ""))

    def confirm(within, name):
        press(within, name)
        press(page.locator("#confirm"), "Delete")

    page.on("request", record)
    for name in ["Regenerate", "Continue", "Undo", "Answer"]:
        press(page.locator(".last-actions"), name)
    press(message(page, "one"), "Pin")
    press(message(page, "one"), "Edit")
    page.keyboard.type("!")
    press(page, "Save")
    confirm(message(page, "two"), "Delete")
    press(page, "Settings")
    field(page, "Persona").fill("New.")
    press(page, "Save")
    page.locator("#summary summary").click()
    press(page, "Edit summary")
    field(page, "Summary").fill("Mine.")
    press(page, "Save")
    confirm(page, "Clear summary")
    confirm(page, "Delete conversation")
    expect(page.locator("#welcome")).to_be_visible()
    assert len(changes) == 11
    assert [each for each in changes if not re.search("if_version|if_updated", each)] == []
