"""Pins, recall, the summary and provenance on the page, in headless Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP, launch, press, tab, visit

CAT = f"My cat is Biscuit. {MARKUP}"


@pytest.fixture(scope="module")
def page(scripted):
    with launch() as browser, tab(browser, scripted.port) as page:
        yield page


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def test_pins_recall_and_why_it_said_that(page, scripted, uuid):
    call = {"id": "a", "function": {"name": "menu", "arguments": "{}"}}
    messages = [
        user("No nuts.", pinned=True),
        user(CAT),
        {"role": "assistant", "tool_calls": [call], "pinned": True},
        {"role": "tool", "tool_call_id": "a", "content": "Stew."},
        user("." * 20_000),
        user("Nice weather."),
    ]
    scripted.put(uuid=uuid, messages=messages, memory={"recall": 300})
    reply = scripted.chat(uuid, "My cat?", seed=2**63 + 1, temperature=0.5)
    visit(page, uuid)
    expect(page.locator("#memory-settings")).to_have_text("Recall: 300 tokens · Summary: off")
    expect(page.locator(".message.dropped .content")).to_have_text([CAT, "." * 20_000])
    expect(page.locator("#dropped li")).to_contain_text([CAT, "..."])
    expect(page.locator(".window-edge + .message")).to_contain_text("Nice weather.")
    expect(page.locator(".message .tag")).to_have_text(["Pinned", "Pinned"])
    expect(page.locator("#pins li")).to_have_text(["User No nuts.", "Assistant", "Tool Stew."])

    page.locator("#query").fill("Biscuit")
    page.locator("#recalled summary").click()
    expect(page.locator("#recalled li").first).to_have_text(f"User {CAT}")

    why = page.locator("#why")
    press(page.locator("#transcript"), "Why?")
    facts = [reply["model"], "none", "temperature=0.5", str(2**63 + 1), "Nice weather.", CAT]
    expect(why.locator("dd")).to_contain_text(facts)
    assert page.locator("body img[src=x], body script").count() == 0
    why.get_by_role("link", name="Biscuit").click()
    expect(page.locator(".found")).to_contain_text(CAT)

    cat_id = reply["recalled"][0]
    scripted.http.delete(f"/sessions/{uuid}/messages/{cat_id}").raise_for_status()
    press(page.locator("#replies"), "Why?")
    expect(why.locator("li").first).to_have_text(f"Message {cat_id} was deleted.")
    press(why, "Close")


def test_the_summary_is_edited_and_settings_keep_the_memory(page, scripted, uuid):
    messages = [{"role": "system", "content": "Old."}, user("No nuts.", pinned=True)]
    scripted.put(uuid=uuid, messages=messages, memory={"recall": 50, "summary": 100})
    pin = scripted.get(f"/sessions/{uuid}")["messages"][1]
    visit(page, uuid)
    page.locator("#summary summary").click()
    press(page, "Edit summary")
    editor = page.locator("#summary-editor")
    editor.locator("[name=text]").fill("long " * 100)
    press(editor, "Save")
    expect(editor.locator(".error")).to_contain_text("100 tokens")
    editor.locator("[name=text]").fill(MARKUP)
    editor.get_by_label("Instruction").fill("List the facts.")
    press(editor, "Save")
    expect(page.locator("#summary-text")).to_have_text(MARKUP)

    press(page, "Settings")
    page.get_by_label("Persona").fill("New.")
    press(page.locator("#settings"), "Save")
    expect(page.locator("#prompt")).to_contain_text("New.")
    expect(page.locator("#prompt")).to_contain_text(MARKUP)
    stored = scripted.get(f"/sessions/{uuid}")
    assert stored["memory"] == {"recall": 50, "summary": 100, "instruction": "List the facts."}
    assert stored["messages"][1:] == [pin]

    press(page, "Clear summary")
    press(page.locator("#confirm"), "Delete")
    expect(page.locator("#summary-text")).to_have_text("None yet.")
    assert scripted.get(f"/sessions/{uuid}/summary")["text"] == ""
