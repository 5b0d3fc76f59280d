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

    editor.focus()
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
    expect(page.locator("#leftovers pre")).to_have_text(["a draft", "an edit"])
    page.reload()
    press(page, "Discard")
    expect(page.locator("#leftovers li")).to_have_count(0)
    assert "an edit" not in page.evaluate("JSON.stringify(sessionStorage)")


def test_an_untouched_editor_can_put_back_the_text_that_a_bot_replaced(page, server, uuid):
    server.put(uuid=uuid, messages=dialogue("one"))
    path = f"/sessions/{uuid}/messages/{server.get(f'/sessions/{uuid}')['messages'][-1]['id']}"
    visit(page, uuid)
    press(message(page, "one"), "Edit")
    server.http.patch(path, json={"content": "the bot's"}).raise_for_status()
    expect(page.locator(".message .warning")).to_contain_text("Saving replaces that")
    press(page, "Save")
    expect(page.locator("#problem")).to_contain_text("Save again")
    press(page, "Save")
    expect(page.get_by_label("Edit message")).to_be_hidden()
    assert server.said(uuid) == ["one"]


def test_typed_text_outlives_a_bots_put_and_deletion(page, server, uuid):
    server.put(uuid=uuid, messages=dialogue("one"))
    visit(page, uuid)
    page.locator("#query").fill("a draft")
    press(message(page, "one"), "Edit")
    page.get_by_label("Edit message").fill("an edit")
    press(page, "Settings")
    page.get_by_label("Persona").fill("a persona")
    server.put(uuid=uuid, messages=dialogue("new"))
    for reloads in [False, True]:
        if reloads:
            with failing(page):
                server.put(uuid=uuid, messages=dialogue("new"))
                page.reload()
        expect(page.locator("#problem")).to_contain_text("has replaced this conversation")
        expect(page.get_by_label("Persona")).to_have_value("a persona")
        expect(page.locator("#query")).to_have_value("a draft")
        expect(page.get_by_label("Edit message")).to_have_value("an edit")

    server.http.delete(f"/sessions/{uuid}").raise_for_status()
    expect(page.locator("#leftovers pre")).to_have_text(["a draft", "an edit", "a persona"])
    press(page, "Discard")


def test_a_key_does_not_press_undo_while_that_is_out_of_view(page, server, uuid):
    server.put(uuid=uuid, messages=dialogue(*(f"line {n}." for n in range(40))))
    visit(page, uuid)
    press(page, "Undo")
    expect(said(page)).to_have_count(39)
    page.mouse.wheel(0, -5000)
    expect(page.locator("#transcript")).to_be_focused()
    server.chat(uuid, "«unseen»")
    expect(said(page).last).to_have_text("unseen")
    expect(page.get_by_role("button", name="Undo")).to_be_enabled()
    page.keyboard.press("Space")
    expect(said(page).first).not_to_be_in_viewport()
    assert server.said(uuid)[-1] == "unseen"


@pytest.mark.parametrize("is_saved_meanwhile", [True, False], ids=["during", "after"])
def test_an_edit_does_not_overwrite_a_bots_continuation(page, server, uuid, is_saved_meanwhile):
    long = "a\n" * 60
    server.put(uuid=uuid, messages=dialogue(*["old"] * 20, f"«{long}» FOREVER", "a"))
    visit(page, uuid)
    press(page.locator(".message").last, "Edit")
    page.keyboard.type("mine")
    warning = page.locator(".message .warning")
    with server.start(uuid, path=f"/sessions/{uuid}/continue", max_length=0):
        expect(warning).to_contain_text("continued")
        if is_saved_meanwhile:
            page.keyboard.press("Enter")
            server.wait_for_queue(1)
        server.turn(uuid, lambda turn: "x" in turn["text"])
        server.post(uuid, "cancel").raise_for_status()
    expect(warning).to_contain_text("has changed")
    if not is_saved_meanwhile:
        expect(warning).to_be_in_viewport()
        page.keyboard.press("Enter")
    expect(page.locator("#problem")).to_contain_text("Save again")
    assert server.said(uuid)[-1].startswith(long)
    press(page, "Save")
    expect(said(page).last).to_contain_text("mine")
