"""Bots, their documents, and what the inspector shows of them."""

from playwright.sync_api import expect

from tests.support.browser import MARKUP, field, message, press, send, visit
from tests.support.inn import FAQ


def test_a_bot_is_made_given_a_document_and_talked_to(page, server):
    page.goto("/")
    press(page, "Bots")
    press(page, "New bot")
    field(page, "The bot’s name").fill("Mira")
    field(page, "System prompt").fill("You keep the inn.")
    field(page, "Time zone").fill("Oslo?")
    press(page, "Save")
    expect(page.locator("#bot .error")).to_contain_text("Time zone")
    field(page, "Time zone").fill("Europe/Oslo")
    press(page, "Save")
    press(page, "Mira")
    faq = {"name": "faq.md", "mimeType": "text/markdown", "buffer": (FAQ + MARKUP).encode()}
    page.locator("#bot [type=file]").set_input_files(faq)
    press(page, "faq")
    expect(page.locator("#document-text")).to_contain_text(MARKUP)

    server.http.put("/bots/Mira", json={"system": "Theirs.", "memory": {"documents": 300}})
    field(page, "System prompt").fill("Mine.")
    press(page, "Save")
    expect(page.locator("#bot .error")).to_contain_text("changed by another client, to “Theirs.”")
    press(page, "Save")
    press(page.locator("#bots"), "Close")
    stored = server.get("/bots/Mira")
    assert (stored["system"], stored["memory"]) == ("Mine.", {"documents": 300})

    press(page, "New conversation")
    field(page, "Bot").select_option("Mira")
    press(page, "Create")
    expect(page.locator("#prompt")).to_contain_text("Mine.")
    page.locator("#query").fill("Are there towels?")
    page.locator("#sources summary").click()
    expect(page.locator("#sources li")).to_contain_text(["faq > The Gull Inn > Baths: Hot water"])
    expect(page.locator("#sources li")).to_contain_text([MARKUP])
    send(page, "Are there towels?")
    expect(message(page, "ok")).to_be_visible()

    press(page, "Bots")
    press(page, "Delete Mira")
    press(page.locator("#confirm"), "Delete")
    expect(page.locator("#bots li")).to_have_count(0)
    assert server.get("/bots")["bots"] == []


def test_a_reply_says_where_its_lines_and_passages_came_from(page, server, uuid):
    server.http.put("/bots/Otto", json={"memory": {"across_rooms": True}})
    server.http.put("/bots/Otto/documents/faq", json={"text": FAQ})
    told = {"role": "user", "content": "I fear ghosts.", "speaker": "u1"}
    server.put(uuid="#yard", bot="Otto", shared=True, messages=[told])
    server.put(uuid=uuid, bot="Otto")
    server.chat(uuid, "A ghost?", speaker="u1")
    visit(page, uuid)
    message(page, "ok").hover()
    press(message(page, "ok"), "Why?")
    expect(page.locator("#why")).to_contain_text("#yard: ")
    expect(page.locator("#why")).to_contain_text("rattles chains")
    page.locator("#why").get_by_role("link", name="I fear ghosts.").click()
    expect(page.locator("#title")).to_have_text("#yard")
