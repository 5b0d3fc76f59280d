"""The list, beyond the newest conversations that the polls cover."""

from playwright.sync_api import expect

from tests.support.browser import dialogue, press


def test_an_old_conversation_leaves_the_results_whoever_deletes_it(page, server):
    for name in ["mine", "the bots"]:
        server.put(uuid=name, messages=dialogue("a quince"))
    for n in range(55):
        server.put(uuid=f"room {n}")
    page.goto("/")
    page.get_by_label("Search").fill("quince")
    expect(page.locator("#list b")).to_have_text(["the bots", "mine"])
    page.locator("#list a", has_text="mine").click()
    press(page, "Delete conversation")
    press(page.locator("#confirm"), "Delete")
    expect(page.locator("#welcome")).to_be_visible()
    assert page.locator("#list b").all_text_contents() == ["the bots"]
    server.http.delete("/sessions/the bots").raise_for_status()
    expect(page.locator("#list a")).to_have_count(0)
