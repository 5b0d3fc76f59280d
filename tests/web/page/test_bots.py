"""The page beside a bot: it follows the bot live, and destroys nothing unseen."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import dialogue, failing, message, press, replying, said, send, visit
from tests.support.two_keys import BOB


def test_it_follows_replies_the_list_and_deletions(page, server, uuid):
    server.put(uuid="other")
    server.put(uuid=uuid)
    server.http.put("/prompt", json={"uuid": "of bob"}, headers=BOB).raise_for_status()
    visit(page, uuid)
    server.chat("other", "Hi")
    thinking = {"query": "«<think>Hm.</think>» FOREVER", "name": "ann", "max_length": 0}
    with server.start(uuid, **thinking):
        expect(page.locator("#list b")).to_have_text(["other", uuid])
        page.reload()
        expect(page.locator(".message.user")).to_contain_text(re.compile("^ann.*FOREVER"))
        expect(page.locator("[aria-busy] details div")).to_have_text("Hm.")
        expect(replying(page)).to_have_text(re.compile("^x+$"))
        expect(replying(page)).to_contain_text(replying(page).text_content() + "x")
        expect(page.locator("#list .replying b")).to_have_text(uuid)
        press(page, "Stop this reply")
        expect(said(page)).to_have_text([thinking["query"], re.compile("^x+$")])
    expect(page.locator(".message")).to_have_count(2)
    expect(page.locator("#list b")).to_have_text([uuid, "other"])

    server.http.delete(f"/sessions/{uuid}").raise_for_status()
    expect(page.locator("#problem")).to_contain_text("was deleted")
    expect(page.locator("#list b")).to_have_text(["other"])


@pytest.mark.parametrize("action", ["Undo", "Regenerate", "Continue"])
def test_an_action_does_not_reach_a_turn_that_the_user_has_not_seen(page, server, uuid, action):
    server.put(uuid=uuid, messages=dialogue("one", "two"))
    visit(page, uuid)
    with failing(page):
        server.chat(uuid, "«new»")
        press(page.locator(".last-actions"), action)
    expect(page.locator("#problem")).to_contain_text("moved on")
    assert server.said(uuid) == ["one", "two", "«new»", "new"]
    expect(said(page)).to_have_text(server.said(uuid))


def test_a_bots_turn_leaves_an_edit_a_selection_and_the_scroll_position(page, server, uuid):
    server.put(uuid=uuid, messages=dialogue(*(f"line {n}." for n in range(100))))
    visit(page, uuid)
    server.chat(uuid, "«first»")
    expect(said(page).last).to_have_text("first")
    expect(said(page).last).to_be_in_viewport()

    press(message(page, "line 3."), "Edit")
    page.keyboard.type("mine")
    message(page, "line 4.").locator(".content p").select_text()
    place = message(page, "line 4.").bounding_box()
    server.chat(uuid, "«second»")
    expect(said(page).last).to_have_text("second")
    assert page.evaluate("getSelection().toString()") == "line 4."
    assert message(page, "line 4.").bounding_box() == place
    expect(page.get_by_label("Edit message")).to_have_value(re.compile("mine"))


def test_an_edit_outlives_a_change_and_the_deletion_of_its_message(page, server, uuid):
    server.put(uuid=uuid, messages=dialogue("one", "two"))
    path = f"/sessions/{uuid}/messages/{server.get(f'/sessions/{uuid}')['messages'][-1]['id']}"
    visit(page, uuid)
    press(message(page, "two"), "Edit")
    editor = page.get_by_label("Edit message")
    editor.fill("mine")
    with failing(page):
        server.http.patch(path, json={"content": "the bot's"}).raise_for_status()
        editor.press("Enter")
    expect(page.locator("#problem")).to_contain_text("this message has changed")
    expect(said(page)).to_have_text(["one", "the bot's"])
    assert server.said(uuid) == ["one", "the bot's"]

    server.post(uuid, "regenerate").raise_for_status()
    expect(page.locator(".message .warning")).to_contain_text("was deleted")
    expect(editor).to_have_value("mine")
    expect(editor).to_be_focused()


def test_unsaved_work_survives_a_switch_and_a_reload(page, server, uuid):
    server.put(uuid="elsewhere")
    server.put(uuid=uuid, messages=dialogue("one", "two"), settings={"max_length": 0})
    visit(page, uuid)
    send(page, "FOREVER")
    expect(replying(page)).to_contain_text("xxx")
    page.locator("#query").fill("a draft")
    press(message(page, "one"), "Edit")
    page.get_by_label("Edit message").fill("an edit")
    press(page, "Settings")
    page.get_by_label("Persona").fill("a persona")
    visit(page, "elsewhere")
    expect(page.locator("#settings")).to_be_hidden()
    expect(page.locator("#query")).to_be_empty()

    page.reload()
    visit(page, uuid)
    expect(page.get_by_label("Persona")).to_have_value("a persona")
    press(page.locator("#settings"), "Cancel")
    expect(page.locator("#query")).to_have_value("a draft")
    expect(page.get_by_label("Edit message")).to_have_value("an edit")
    expect(replying(page)).to_contain_text("xxx")
    press(page, "Stop")
    expect(page.locator(".assistant footer")).to_contain_text("stopped")
    assert server.said(uuid)[:-1] == ["one", "two", "FOREVER"]

    visit(page, "elsewhere")
    server.http.delete(f"/sessions/{uuid}").raise_for_status()
    is_dropped = "uuid => !Object.keys(sessionStorage).some(name => name.endsWith(uuid))"
    page.wait_for_function(is_dropped, arg=uuid)


def test_an_untouched_editor_can_put_back_the_text_that_a_bot_replaced(page, server, uuid):
    server.put(uuid=uuid, messages=dialogue("one"))
    path = f"/sessions/{uuid}/messages/{server.get(f'/sessions/{uuid}')['messages'][-1]['id']}"
    visit(page, uuid)
    press(message(page, "one"), "Edit")
    server.http.patch(path, json={"content": "the bot's"}).raise_for_status()
    expect(page.locator(".message .warning")).to_contain_text("Save replaces that")
    press(page, "Save")
    expect(page.get_by_label("Edit message")).to_be_hidden()
    assert server.said(uuid) == ["one"]
