"""The settings form, while a bot changes the same conversation."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import dialogue, field, message, press, said, send, visit
from tests.support.two_keys import ENDLESS


def save(page):
    press(page.locator("#settings"), "Save")
    expect(page.locator("#settings")).to_be_hidden()


def refused(page, text):
    page.locator("#settings [type=submit]").click()
    expect(page.locator("#settings .error")).to_contain_text(text)


def test_only_the_edited_fields_are_saved(page, server, uuid):
    persona = {"role": "system", "content": "Old.\r\n", "metadata": {"chat": 2**62 + 1}}
    settings = {"stop": ["END"], "seed": 2**63 + 1, "top_k": 7}
    server.put(uuid=uuid, messages=[persona, *dialogue("Hi")], settings=settings)
    visit(page, uuid)
    press(page, "Settings")
    expect(field(page, "Seed")).to_have_value(str(2**63 + 1))
    field(page, "Top-k").fill("")
    field(page, "Temperature").fill("0,8")
    field(page, "Presence penalty").fill("-0,5")
    field(page, "Reply tokens").fill("1,024")
    field(page, "Recall tokens").fill("64,0")

    bots = settings | {"top_p": 0.3, "stop": ["BYE"]}
    server.put(uuid=uuid, resume=True, settings=bots, memory={"summary": 50}, prefix="> ")
    expect(field(page, "Top-p")).to_have_value("0.3")
    expect(field(page, "Recall tokens")).to_be_focused()
    save(page)
    stored = server.get(f"/sessions/{uuid}")
    edited = {"temperature": 0.8, "presence_penalty": -0.5, "max_length": 1024}
    assert stored["settings"] == {"stop": ["BYE"], "seed": 2**63 + 1, "top_p": 0.3, **edited}
    assert (stored["stored_memory"], stored["prefix"]) == ({"recall": 64, "summary": 50}, "> ")
    assert persona.items() <= stored["messages"][0].items()


def test_a_field_that_a_bot_changed_too_is_replaced_only_after_a_warning(page, server, uuid):
    server.put(uuid=uuid, messages=[{"role": "system", "content": "Old."}])
    visit(page, uuid)
    press(page, "Settings")
    field(page, "Persona").fill("Mine.")
    server.put(uuid=uuid, resume=True, messages=[{"role": "system", "content": "The bot's."}])
    refused(page, "Persona was changed by another client, to “The bot's.”")
    assert server.get(f"/sessions/{uuid}")["messages"][0]["content"] == "The bot's."
    field(page, "Format").select_option("chatml")
    server.put(uuid=uuid, resume=True, prefix="> ")
    refused(page, "Format was changed by another client, to “custom affixes”")
    save(page)
    assert server.get(f"/sessions/{uuid}")["messages"][0]["content"] == "Mine."


@pytest.mark.parametrize("bots_field", ["top_p", "top_k"])
def test_a_save_is_checked_against_a_bots_change_that_is_queued(page, server, uuid, bots_field):
    server.put(uuid=uuid)
    visit(page, uuid)
    press(page, "Settings")
    field(page, "Top-k").fill("7")
    with (
        server.start(uuid, **ENDLESS),
        server.send(f"/sessions/{uuid}", {"settings": {bots_field: 1}}, "PATCH"),
    ):
        server.wait_for_queue(1)
        press(page.locator("#settings"), "Save")
        server.wait_for_queue(2)
        server.post(uuid, "cancel").raise_for_status()
        if bots_field == "top_k":
            expect(page.locator("#settings .error")).to_contain_text("another client, to “1”")
            press(page.locator("#settings"), "Cancel")
        expect(page.locator("#settings")).to_be_hidden()
    assert server.get(f"/sessions/{uuid}")["settings"] == {"top_k": 7} | {bots_field: 1}


def test_escape_asks_before_it_drops_typed_text(page, server, uuid):
    server.put(uuid=uuid, messages=dialogue("one"))
    visit(page, uuid)
    question = page.get_by_text("Press Esc again").filter(visible=True)
    for within, name, label in [
        (page, "Settings", "Persona"),
        (message(page, "one"), "Edit", "Edit message"),
    ]:
        press(within, name)
        page.keyboard.press("Escape")
        expect(page.get_by_label(label)).to_be_hidden()
        press(within, name)
        for text in "ab":  # Typing on takes the question back.
            page.keyboard.type(text)
            expect(question).to_be_hidden()
            page.keyboard.press("Escape")
            expect(question).to_be_visible()
        expect(page.get_by_label(label)).to_have_value(re.compile("ab"))
        page.keyboard.press("Escape")
        expect(page.get_by_label(label)).to_be_hidden()
    assert server.said(uuid) == ["one"]


def test_errors_name_the_forms_labels(page, server, uuid):
    server.put(uuid=uuid)
    visit(page, uuid)
    press(page, "Settings")
    for label, value in [("Reply tokens", "many"), ("Top-p", "7"), ("Summary tokens", "-1")]:
        field(page, label).fill(value)
        refused(page, re.compile(f"^{label} should"))
        expect(field(page, label)).to_be_focused()
        field(page, label).fill("")
    press(page, "Cancel")

    press(page, "New conversation")
    field(page, "Name").fill(uuid)
    refused(page, "Name: A conversation has that name already")
    press(page, "Cancel")


def test_affixes_are_shown_edited_and_never_erased_unannounced(page, server, uuid):
    server.put(uuid=uuid, messages=dialogue("Hi", "ok"), prefix="Q\\: ", infix="\r\n")
    visit(page, uuid)
    expect(page.locator("#format")).to_have_text("Format: custom affixes")
    press(page, "Settings")
    expect(field(page, "Format").locator(":checked")).to_have_text("custom affixes")
    expect(field(page, "Infix")).to_have_value(r"\r\n")
    field(page, "Format").select_option("default")
    expect(page.locator("#format-warning")).to_be_visible()
    expect(field(page, "Prefix")).to_have_value("USER: ")
    field(page, "Format").select_option("custom affixes")
    field(page, "Suffix").fill(r"\nA\\n:")
    field(page, "End").fill("")
    save(page)
    assert server.get(f"/sessions/{uuid}/prompt", query="")["text"].startswith(
        "Q\\: Hi\r\n\nA\\n:okQ\\: "
    )

    press(page, "Settings")
    field(page, "Format").select_option("the model’s own")
    field(page, "Prefix").fill("> ")
    field(page, "Suffix").press("End")
    page.keyboard.type("A:")
    expect(field(page, "Format")).to_have_value("default")
    expect(page.locator("#affix-sample")).to_have_text("> Hi.A:Hello.")
    field(page, "Format").select_option("chatml")
    field(page, "End").fill("!")
    save(page)
    expect(page.locator("#format")).to_have_text("Format: chatml with custom affixes")
    expect(page.locator("#prompt")).to_contain_text("ok!<|im_start|>user")


def test_a_new_conversation_gets_its_model_adapter_and_thinking(page, server):
    page.goto("/")
    press(page, "New conversation")
    field(page, "Name").fill("made")
    field(page, "Adapter").select_option("loud")
    field(page, "Think").select_option("low effort")
    field(page, "Thought tokens").fill("40")
    field(page, "Summary tokens").fill("30")
    press(page, "Create")
    expect(page.locator("#title")).to_have_text("made")
    stored = server.get("/sessions/made")
    assert stored["settings"] == {"lora": "loud", "think": "low", "think_budget": 40}
    assert stored["stored_memory"] == {"summary": 30}
    send(page, "«quiet»")
    expect(said(page).last).to_have_text("QUIET")

    press(page, "Settings")
    field(page, "Model").select_option("second")
    field(page, "Adapter").select_option("none (base model)")
    field(page, "Think").select_option("default")
    save(page)
    expect(page.locator("#model")).to_contain_text(re.compile("second.* 512 tokens"))
    send(page, "«quiet»")
    expect(said(page).last).to_have_text("quiet")
    stored = server.get("/sessions/made")
    assert stored["settings"] == {"model": "second", "lora": "", "think_budget": 40}
    assert stored["messages"][-1]["provenance"]["model"] == "second"


def test_thinking_and_memory_are_in_view_when_the_form_opens(page, server, uuid):
    server.put(uuid=uuid)
    visit(page, uuid)
    press(page, "Settings")
    footer = page.locator("#settings footer").bounding_box()
    for label in ["Think", "Recall tokens"]:
        box = field(page, label).bounding_box()
        assert box["y"] + box["height"] <= footer["y"]
