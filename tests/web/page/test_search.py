"""The list of conversations, and the search."""

import re

from playwright.sync_api import expect

from tests.support.browser import dialogue, message, press, said, send, visit


def test_search_finds_names_speakers_and_tool_calls(page, server):
    call = {"id": "a", "function": {"name": "forecast", "arguments": '{"city": "Tromsø"}'}}
    server.put(uuid="quarterdeck", messages=dialogue("Hi"))
    server.put(uuid="spoken", messages=[{"role": "user", "name": "Ishmael", "content": "Hi"}])
    server.put(uuid="called", messages=[{"role": "assistant", "tool_calls": [call]}])
    page.goto("/")
    expect(page.locator("#list a", has_text="called")).to_contain_text("forecast(")
    for query, found in [("quarter", "quarterdeck"), ("ishmael", "spoken"), ("Tromsø", "called")]:
        page.get_by_label("Search").fill(query)
        expect(page.locator("#list b")).to_have_text([found])
        expect(page.locator("#list mark")).to_have_text(re.compile(query, re.I))


def test_the_list_pages_and_a_search_leads_into_a_long_conversation(page, server):
    lines = [f"line {n}" for n in range(1200)]
    lines[70] = "the rare kumquat"
    server.put(uuid="long", messages=dialogue(*lines))
    for n in range(55):
        server.put(uuid=f"room {n}")
    page.goto("/")
    expect(page.locator("#list a")).to_have_count(50)
    press(page, "Show more")
    everything = [each["uuid"] for each in server.get("/sessions")["sessions"]]
    expect(page.locator("#list b")).to_have_text(everything)

    visit(page, "long")
    expect(said(page)).to_have_text(lines[-100:])
    expect(said(page).last).to_be_in_viewport()
    page.get_by_text("Show earlier (1,100 messages)").click()
    expect(said(page)).to_have_text(lines[-200:])

    page.get_by_label("Search").fill('"Kumquat(')
    expect(page.locator("#list b")).to_have_text(["long"])
    page.locator("#list mark", has_text="kumquat").click()
    expect(page.locator(".found")).to_contain_text("the rare kumquat")
    expect(page.locator(".found")).to_be_in_viewport()
    page.get_by_text("Show later").click()
    expect(said(page)).to_have_text(lines[21:221])
    old_id = message(page, "kumquat").get_attribute("data-id")
    server.http.patch(f"/sessions/long/messages/{old_id}", json={"content": lines[70] + "s"})
    expect(page.locator(".found")).to_contain_text("kumquats")
    send(page, "Hi")
    expect(said(page)).to_have_text([*lines[-100:], "Hi", "ok"])
    page.get_by_label("Search").fill("nowhere")
    expect(page.locator("#list-note")).to_contain_text("Nothing has")


def test_every_match_in_a_conversation_can_be_reached(page, server, uuid):
    lines = [f"line {n}" for n in range(300)]
    lines[3], lines[150], lines[290] = matches = ["one mango", "two Mángo", "three mango"]
    server.put(uuid=uuid, messages=dialogue(*lines))
    page.goto("/")
    page.get_by_label("Search").fill("mango")
    page.locator("#list mark").click()
    for button, place in [(None, 3), ("Older", 2), ("Older", 1), ("Newer", 2)]:
        if button:
            press(page, button)
        expect(page.locator("#matches p")).to_have_text(f"Match {place} of 3 for “mango”")
        expect(page.locator(".found .content")).to_have_text(matches[place - 1])
        expect(page.locator(".found")).to_be_in_viewport()
