"""Chatting and editing on the page. What it shows is compared with the API."""

import re
from urllib.parse import quote

import pytest
from playwright.sync_api import Error, expect

from sessions.web.page import FILES
from tests.support.browser import (
    KEY,
    MARKUP,
    dialogue,
    message,
    press,
    replying,
    said,
    send,
    tab,
    visit,
)


def test_files_come_with_a_strict_policy_and_are_revalidated(server):
    for path in FILES:
        first = server.http.get(path)
        policy = first.headers["content-security-policy"]
        assert first.status_code == 200 and first.headers["x-content-type-options"] == "nosniff"
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy and first.headers["cache-control"] == "no-cache"
        again = server.http.get(path, headers={"If-None-Match": first.headers["etag"]})
        assert (again.status_code, again.content) == (304, b"")


def test_a_conversation_is_made_and_held_by_keyboard_alone(page, server):
    keys = page.keyboard
    page.goto("/")
    expect(page.locator("#model")).to_contain_text("16,384 tokens")
    keys.press("Tab")  # Bots.
    keys.press("Tab")
    keys.press("Enter")
    expect(page.get_by_label("Name", exact=True)).to_be_focused()
    keys.type("galley")
    keys.press("Tab")
    keys.type("Be brief.")
    keys.press("Shift+Tab")
    keys.press("Enter")
    expect(page.locator("#query")).to_be_focused()
    keys.type("Hi")
    keys.press("Shift+Enter")
    keys.type("there\n")
    expect(said(page)).to_have_text(["Hi\nthere", "ok"])

    keys.press("ArrowUp")
    keys.press("ControlOrMeta+a")
    keys.type("Bye\nand a next line")
    expect(said(page)).to_have_text(["Bye", "ok"])
    expect(page.locator("#query")).to_have_value("and a next line")
    stored = server.get("/sessions/galley")["messages"]
    assert [each["content"] for each in stored] == ["Be brief.", "Bye", "ok"]

    keys.press("Escape")
    keys.press("/")
    keys.press("ArrowDown")
    expect(page.locator("#list a", has_text="galley")).to_be_focused()


def test_a_reply_streams_survives_a_look_elsewhere_and_stops(page, server, uuid):
    server.put(uuid="elsewhere")
    server.put(uuid=uuid, settings={"max_length": 0})
    visit(page, uuid)
    send(page, "FOREVER")
    expect(replying(page)).to_contain_text("xxx")
    assert server.said(uuid) == []
    visit(page, "elsewhere")
    expect(page.locator(".message")).to_have_count(0)
    visit(page, uuid)
    expect(replying(page)).to_contain_text("xxx")
    press(page, "Stop")
    expect(page.locator(".assistant footer")).to_contain_text("stopped")
    expect(said(page)).to_have_text(kept := server.said(uuid))

    press(page, "Regenerate")
    expect(replying(page)).to_contain_text("xxx")
    page.keyboard.press("Escape")
    expect(said(page)).to_have_text(kept)
    assert server.said(uuid) == kept


def test_the_thought_streams_apart_from_the_answer(page, server, uuid):
    live, stored = page.locator("[aria-busy]"), page.locator(".assistant[data-id]")
    server.put(uuid="elsewhere")
    server.put(uuid=uuid, settings={"max_length": 0, "think_budget": -1})
    visit(page, uuid)
    send(page, "«<think><b>Hm.</b></think>Yes.»")
    expect(stored.locator(".content")).to_have_text("Yes.")
    expect(stored.locator("details div")).to_have_text("<b>Hm.</b>")

    press(page, "Undo")
    expect(stored).to_have_count(0)
    send(page, "«<think>» FOREVER")
    expect(live.locator("details[open] div")).to_contain_text("xxx")
    expect(live.locator(".content")).to_be_empty()
    visit(page, "elsewhere")
    visit(page, uuid)
    live.get_by_text("Reasoning").click()
    so_far = live.locator("details div").text_content()
    expect(live.locator("details:not([open]) div")).to_contain_text(so_far + "x")
    press(page, "Stop")
    expect(stored.locator("details div")).to_contain_text(so_far)

    press(page, "Settings")
    page.get_by_label("Thought tokens").fill("5")
    press(page, "Save")
    press(page, "Regenerate")
    expect(live.locator(".content")).to_contain_text("xxx")
    expect(live.locator("details:not([open]) div")).to_have_text("xxxxx")
    press(page, "Stop")


def test_a_reply_that_thinks_under_an_adapter_is_continued_and_edited(page, server, uuid):
    script = "<think>\nHm.\n</think>\n\nYes, and more."
    reply = page.locator(".assistant[data-id]")
    server.put(uuid=uuid, settings={"lora": "loud", "max_length": 25, "think_budget": -1})
    visit(page, uuid)
    page.locator("#query").fill(f"«{script}»")
    expect(page.locator("#prompt")).to_contain_text("more.»")
    shown = int(page.locator("#used").text_content())
    press(page, "Send")
    expect(reply.locator("footer")).to_contain_text(re.compile(f"^25 tokens.* of {shown} cached"))
    press(page, "Continue")
    expect(reply.locator(".content")).to_have_text("YES, AND MORE.")
    tokens = server.get(f"/sessions/{uuid}")["messages"][-1]["stats"]["tokens"]
    assert tokens > len(script)
    expect(reply.locator("footer")).to_contain_text(f"{tokens} tokens")

    press(reply, "Edit")
    page.get_by_label("Edit message").fill("No.")
    press(reply, "Save")
    expect(reply.locator("> footer")).to_have_text("edited")
    expect(reply.locator("details div")).to_have_text("HM.")
    expect(page.locator("#replies tbody td").nth(1)).to_have_text("–")
    press(reply, "Why?")
    expect(page.locator("#why dd").nth(1)).to_have_text("loud")
    press(page, "Close")


def test_a_failed_turn_gives_the_line_back(page, server, uuid):
    server.put(uuid=uuid)
    visit(page, uuid)
    send(page, "FAIL")
    expect(page.locator("#problem")).to_be_visible()
    expect(page.locator("#query")).to_have_value("FAIL")
    expect(page.locator(".message")).to_have_count(0)


def test_regenerate_undo_fork_answer_and_delete(page, server, uuid):
    server.put(uuid=uuid, messages=dialogue("one", "two", "three", "four"))
    visit(page, uuid)
    press(page, "Regenerate")
    expect(said(page)).to_have_text(["one", "two", "three", "ok"])

    press(message(page, "three"), "Fork")
    page.get_by_label("Name of the copy").fill(uuid)
    press(page.locator("#fork"), "Fork")
    expect(page.locator("#fork .error")).not_to_be_empty()
    page.get_by_label("Name of the copy").fill("branch")
    press(page.locator("#fork"), "Fork")
    expect(said(page)).to_have_text(["one", "two", "three"])
    press(page, "Answer")
    expect(said(page)).to_have_count(4)
    press(message(page, "two"), "Delete")
    press(page.locator("#confirm"), "Delete")
    expect(said(page)).to_have_text(["one", "three", "ok"])
    expect(page.locator("#query")).to_be_focused()
    press(page, "Undo")
    expect(said(page).last).not_to_have_text("ok")
    page.keyboard.type("a next line")
    expect(page.locator("#query")).to_have_value("a next line")
    page.locator("#query").clear()
    expect(said(page)).to_have_text(server.said("branch"))

    press(page, "Delete conversation")
    press(page.locator("#confirm"), "Delete")
    expect(page.locator("#welcome")).to_be_visible()
    assert server.http.get("/sessions/branch").status_code == 404
    assert server.said(uuid) == ["one", "two", "three", "ok"]


@pytest.mark.parametrize("name", [MARKUP, "#ops/général ?a=1&b+%2F 🙂", "-100123"])
def test_markup_and_odd_names_stay_text(page, server, name):
    server.put(uuid=name, messages=[{"role": "user", "content": MARKUP, "name": MARKUP}])
    page.goto("/")
    page.locator("#list a").filter(has=page.get_by_text(name, exact=True)).click()
    expect(page.locator("#title")).to_have_text(name)
    send(page, MARKUP)
    expect(said(page)).to_have_text([MARKUP, MARKUP, "ok"])
    expect(page.locator("#prompt")).to_contain_text(f"{MARKUP}: {MARKUP}")
    assert page.locator("body img[src=x], body script").count() == 0
    assert server.said(quote(name, safe="")) == [MARKUP, MARKUP, "ok"]


def test_code_keeps_its_indentation_and_stays_text(page, server, uuid):
    fenced, bare = f"  if a:\n\n\t{MARKUP}", "    first\ndef f():\n    return 1"
    prose = "Stages:\n- one\n    - nested"
    server.put(uuid=uuid, messages=dialogue(bare, f" Try:\r\n```py\n{fenced}\n```\n{prose}"))
    visit(page, uuid)
    blocks = page.locator(".content pre")
    assert blocks.all_inner_texts() == [bare, fenced]
    assert page.locator(".content p").all_inner_texts() == ["Try:", prose]
    expect(blocks.last).to_have_css("font-family", re.compile("monospace"))
    assert page.locator("body img[src=x], body script").count() == 0


def test_a_fence_takes_no_more_than_its_code(page, server, uuid):
    cases = {
        "```x = 1\ny = 2```\nDone.": ["pre x = 1\ny = 2", "p Done."],
        "```f(\n1)``` Done.": ["pre f(\n1)", "p Done."],
        "```py\nx = 1```\nDone.": ["pre x = 1", "p Done."],
        "~~~ hello ~~~\nDone.": ["p ~~~ hello ~~~\nDone."],
        "```x = 1```\nDone.": ["p ```x = 1```\nDone."],
        "~~~ Dear diary\nDone.": ["p ~~~ Dear diary\nDone."],
        "````md\n```py\n```\n````": ["pre ```py\n```"],
        "```\nSay ```a```\n```": ["pre Say ```a```"],
        "```py\ncut short": ["pre cut short"],
    }
    server.put(uuid=uuid, messages=dialogue(*cases))
    visit(page, uuid)
    blocks = "all => all.map(n => [...n.children].map(b => `${b.localName} ${b.textContent}`))"
    assert said(page).evaluate_all(blocks) == list(cases.values())


def test_a_second_click_or_escape_elsewhere_does_no_harm(page, server, uuid):
    server.put(uuid=uuid, messages=dialogue("a", "b", "c"), settings={"max_length": 0})
    visit(page, uuid)
    undo = page.get_by_role("button", name="Undo")
    undo.click()
    expect(said(page)).to_have_text(["a", "b"])
    expect(undo).to_be_enabled()
    undo.hover()
    page.mouse.down(click_count=2)  # The second half of a slow double click.
    page.mouse.up(click_count=2)

    page.locator("#query").fill("FOREVER")
    page.locator("#send").dblclick()
    expect(replying(page)).to_contain_text("xxx")
    page.locator("#send").click(force=True)
    page.get_by_label("Search").press("Escape")
    expect(replying(page)).to_contain_text(replying(page).text_content() + "x" * 20)
    assert [turn["stopping"] for turn in server.live(uuid)["turns"]] == [False]
    assert server.said(uuid) == ["a", "b"]


def test_the_focus_stays_on_regenerate_continue_and_undo(page, server, uuid):
    server.put(uuid=uuid, messages=dialogue("«one two»", "old"), settings={"max_length": 4})
    visit(page, uuid)
    for name, outcome in [("Regenerate", ["one"]), ("Continue", ["one two"]), ("Undo", [])]:
        button = page.locator(".last-actions").get_by_role("button", name=name)
        expect(button).to_be_enabled()
        button.press("Enter")
        expect(said(page)).to_have_text(["«one two»", *outcome])
        expect(button).to_be_focused()
    assert server.said(uuid) == ["«one two»"]


def test_the_browser_refuses_to_parse_a_string_as_markup(browser, server):
    with browser.new_page() as page:
        page.goto(str(server.http.base_url))
        with pytest.raises(Error, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>bold</b>'")


@pytest.mark.parametrize(("name", "why"), [("gone", "no conversation named"), ("..", "address")])
def test_a_conversation_that_cannot_be_opened_says_why(page, name, why):
    page.goto(f"/#uuid={name}")
    expect(page.locator("#problem")).to_contain_text(why)


def test_a_phone_shows_one_pane_at_a_time(browser, server):
    name = "phone" * 40
    memory = {"recall": 10_000, "summary": 10_000}
    server.put(uuid=name, messages=dialogue("w" * 500, "ok"), memory=memory)
    phone = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
    with tab(browser, server.port, KEY, color_scheme="dark", **phone) as page:

        def shows_only(pane):
            expect(page.locator("#panes > :visible")).to_have_id(pane)
            assert page.locator(f"#{pane}").bounding_box()["width"] == 360
            assert page.evaluate("document.documentElement.scrollWidth") == 360

        page.goto("/")
        page.locator("#list a", has_text=name).tap()
        expect(said(page)).to_have_count(2)
        shows_only("chat-pane")
        send(page, "Hi")
        expect(page.locator("#query")).to_have_value("Hi\n")
        press(page, "Send")
        expect(said(page)).to_have_count(4)
        press(page, "Prompt")
        shows_only("inspector-pane")
        expect(page.locator("#memory-settings")).to_contain_text("asked for")
        for heading in page.locator("#inspector-pane h3").all():
            assert heading.evaluate("h => h.scrollWidth <= h.clientWidth && h.clientHeight < 30")
        assert page.locator("#inspector-pane").evaluate("pane => pane.scrollWidth") == 360
        press(page, "Conversations")
        shows_only("list-pane")
        page.locator("#list a", has_text=name).tap()
        expect(page.locator("#query")).to_be_visible()
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert all(int(part) < 64 for part in re.findall(r"\d+", background))
