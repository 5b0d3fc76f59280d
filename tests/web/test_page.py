"""The page, in headless Chromium against gunicorn. What it shows is compared with the API."""

import os
import re
import signal
from contextlib import suppress
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import Error, expect

from sessions.web.page import FILES
from tests.support.browser import MARKUP, launch, press, tab, visit
from tests.support.openai_client import RECITING
from tests.support.server import SCRIPTED, Server, eventually, free_port

KEY = "a-key-for-the-page"


@pytest.fixture(scope="module")
def browser():
    with launch() as browser:
        yield browser


@pytest.fixture(scope="module")
def shared_tab(browser, scripted):
    with tab(browser, scripted.port) as page:
        yield page


@pytest.fixture
def page(shared_tab):
    yield shared_tab
    shared_tab.keyboard.press("Escape")  # A failed test may leave a dialog or a turn open.


def send(page, line):
    page.locator("#query").fill(line)
    page.keyboard.press("Enter")


def said(page):
    return page.locator(".message[data-id]:not(.system) .content")


def dialogue(*lines):
    roles = ["user", "assistant"]
    return [{"role": roles[n % 2], "content": line} for n, line in enumerate(lines)]


def test_files_come_with_a_strict_policy_and_are_revalidated(scripted):
    for path in FILES:
        first = scripted.http.get(path)
        policy = first.headers["content-security-policy"]
        assert first.status_code == 200 and first.headers["x-content-type-options"] == "nosniff"
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy and first.headers["cache-control"] == "no-cache"
        again = scripted.http.get(path, headers={"If-None-Match": first.headers["etag"]})
        assert (again.status_code, again.content) == (304, b"")


def test_a_conversation_is_made_and_held_by_keyboard_alone(page, scripted):
    keys = page.keyboard
    page.goto("/")
    expect(page.locator("#model")).to_contain_text("16,384 tokens")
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
    keys.type("Bye\n")
    expect(said(page)).to_have_text(["Bye", "ok"])
    expect(page.locator(".user .edit")).to_be_focused()
    stored = scripted.get("/sessions/galley")["messages"]
    assert [message["content"] for message in stored] == ["Be brief.", "Bye", "ok"]

    keys.press("/")
    keys.press("ArrowDown")
    expect(page.locator("#list a", has_text="galley")).to_be_focused()


def test_a_reply_streams_survives_a_look_elsewhere_and_stops(page, scripted, uuid):
    scripted.put(uuid="elsewhere")
    scripted.put(uuid=uuid, settings={"max_length": 0})
    visit(page, uuid)
    send(page, "FOREVER")
    expect(page.locator("[aria-busy] .content")).to_contain_text("xxx")
    assert scripted.said(uuid) == []
    visit(page, "elsewhere")
    expect(page.locator(".message")).to_have_count(0)
    visit(page, uuid)
    expect(page.locator("[aria-busy] .content")).to_contain_text("xxx")
    press(page, "Stop")
    expect(page.locator(".assistant footer")).to_contain_text("stopped")
    expect(said(page)).to_have_text(kept := scripted.said(uuid))

    press(page, "Regenerate")
    expect(page.locator("[aria-busy] .content")).to_contain_text("xxx")
    page.keyboard.press("Escape")
    expect(said(page)).to_have_text(kept)
    assert scripted.said(uuid) == kept


def test_the_thought_streams_apart_from_the_answer(browser, tmp_path):
    with Server(tmp_path, command=RECITING) as server, tab(browser, server.port) as page:
        live, stored = page.locator("[aria-busy]"), page.locator(".assistant[data-id]")
        server.put(uuid="elsewhere")
        server.put(uuid="a", settings={"max_length": 0, "think_budget": -1})
        visit(page, "a")
        send(page, "«<think><b>Hm.</b></think>Yes.»")
        expect(stored.locator(".content")).to_have_text("Yes.")
        expect(stored.locator("details div")).to_have_text("<b>Hm.</b>")

        press(page, "Undo")
        expect(stored).to_have_count(0)
        send(page, "«<think>» FOREVER")
        expect(live.locator("details[open] div")).to_contain_text("xxx")
        expect(live.locator(".content")).to_be_empty()
        visit(page, "elsewhere")
        visit(page, "a")
        live.get_by_text("Reasoning").click()
        so_far = live.locator("details div").text_content()
        expect(live.locator("details:not([open]) div")).to_contain_text(so_far + "x")
        press(page, "Stop")
        expect(stored.locator("details div")).to_contain_text(so_far)

        server.put(uuid="a", resume=True, settings={"max_length": 0, "think_budget": 5})
        press(page, "Regenerate")
        expect(live.locator(".content")).to_contain_text("xxx")
        expect(live.locator("details:not([open]) div")).to_have_text("xxxxx")
        press(page, "Stop")


def test_a_failed_turn_gives_the_line_back(page, scripted, uuid):
    scripted.put(uuid=uuid)
    visit(page, uuid)
    send(page, "FAIL")
    expect(page.locator("#problem")).to_be_visible()
    expect(page.locator("#query")).to_have_value("FAIL")
    expect(page.locator(".message")).to_have_count(0)


def test_regenerate_undo_fork_answer_and_delete(page, scripted, uuid):
    scripted.put(uuid=uuid, messages=dialogue("one", "two", "three", "four"))
    visit(page, uuid)
    press(page, "Regenerate")
    expect(said(page)).to_have_text(["one", "two", "three", "ok"])

    press(page.locator(".message", has_text="three"), "Fork")
    page.get_by_label("Name of the copy").fill(uuid)
    press(page.locator("#fork"), "Fork")
    expect(page.locator("#fork .error")).not_to_be_empty()
    page.get_by_label("Name of the copy").fill("branch")
    press(page.locator("#fork"), "Fork")
    expect(said(page)).to_have_text(["one", "two", "three"])
    press(page, "Answer")
    expect(said(page)).to_have_count(4)
    press(page.locator(".message", has_text="two"), "Delete")
    press(page.locator("#confirm"), "Delete")
    expect(said(page)).to_have_text(["one", "three", "ok"])
    press(page, "Undo")
    expect(said(page).last).not_to_have_text("ok")
    expect(said(page)).to_have_text(scripted.said("branch"))

    press(page, "Delete conversation")
    press(page.locator("#confirm"), "Delete")
    expect(page.locator("#welcome")).to_be_visible()
    assert scripted.http.get("/sessions/branch").status_code == 404
    assert scripted.said(uuid) == ["one", "two", "three", "ok"]


def test_settings_change_only_what_was_changed(page, scripted, uuid):
    persona = {"role": "system", "content": "Old.", "metadata": {"chat": 2**62 + 1}}
    settings = {"stop": ["END"], "seed": 2**63 + 1, "top_k": 7}
    scripted.put(uuid=uuid, messages=[persona, *dialogue("Hi")], prefix="> ", settings=settings)
    visit(page, uuid)
    press(page, "Settings")
    page.get_by_label("Persona").fill("New.")
    page.get_by_label("Adapter").select_option("none (base model)")
    page.get_by_label("Top-k").fill("")
    page.get_by_label("Temperature").fill("hot")
    press(page, "Save")
    expect(page.locator("#settings .error")).to_contain_text("temperature")
    expect(page.get_by_label("Temperature")).to_be_focused()
    page.get_by_label("Temperature").fill("0,8")
    press(page, "Save")
    expect(page.locator("#prompt")).to_contain_text("New.> Hi")
    stored = scripted.get(f"/sessions/{uuid}")
    assert stored["settings"] == {
        "stop": ["END"],
        "seed": 2**63 + 1,
        "temperature": 0.8,
        "lora": "",
    }
    assert stored["messages"][0]["metadata"] == persona["metadata"]

    press(page, "Settings")
    page.get_by_label("Format").select_option("chatml")
    press(page, "Save")
    expect(page.locator("#prompt")).to_contain_text("<|im_start|>system")

    press(page, "New conversation")
    page.get_by_label("Name", exact=True).fill(uuid)
    press(page, "Create")
    expect(page.locator("#settings .error")).to_contain_text("has that name already")
    press(page, "Cancel")


def test_the_inspector_shows_the_exact_prompt_and_what_fell_out(page, scripted, uuid):
    lines = [f"line {n} " + "." * 3000 for n in range(8)]
    scripted.put(uuid=uuid, template="chatml", messages=dialogue(*lines))
    scripted.chat(uuid, "Hi", max_length=2)
    reply = scripted.chat(uuid, "Again", max_length=2)
    visit(page, uuid)
    page.locator("#query").fill(draft := "typed <|im_end|>  \ttext")
    prompt = scripted.get(f"/sessions/{uuid}/prompt", query=draft)
    tokens, dropped = prompt["tokens"], prompt["dropped_messages"]

    expect(page.locator("#prompt")).to_contain_text("typed")
    assert page.locator("#prompt").text_content() == prompt["text"]
    expect(page.locator("#prompt mark")).to_have_count(sum(token > 255 for token in tokens))
    expect(page.locator(".figure")).to_contain_text(f"{len(tokens):,} of 16,384 tokens")
    assert dropped
    expect(page.locator("#dropped summary")).to_contain_text(f"{dropped} messages fell out")
    expect(page.locator(".message.dropped")).to_have_count(dropped)
    expect(page.locator(".window-edge + .message")).to_contain_text(f"line {dropped} ")
    cached = f"{reply['cached_tokens']:,} / {reply['prompt_tokens']:,}"
    expect(page.locator("#replies tr").last).to_contain_text(cached)
    speed = page.locator("#replies tr").last.locator("td").nth(1).text_content()
    assert float(speed) == pytest.approx(reply["rate"], rel=0.05, abs=0.1)
    page.get_by_label("Token ids").check()
    assert page.locator("#prompt").text_content().split() == list(map(str, tokens))
    page.get_by_label("Token ids").uncheck()

    page.locator("#query").fill("too long " * 2000)
    expect(page.locator("#prompt-problem")).to_contain_text("tokens")


@pytest.mark.parametrize("name", [MARKUP, "#ops/général ?a=1&b+%2F 🙂", "-100123"])
def test_markup_and_odd_names_stay_text(page, scripted, name):
    scripted.put(uuid=name, messages=[{"role": "user", "content": MARKUP, "name": MARKUP}])
    page.goto("/")
    page.locator("#list a").filter(has=page.get_by_text(name, exact=True)).click()
    expect(page.locator("#title")).to_have_text(name)
    send(page, MARKUP)
    expect(said(page)).to_have_text([MARKUP, MARKUP, "ok"])
    expect(page.locator("#prompt")).to_contain_text(f"{MARKUP}: {MARKUP}")
    assert page.locator("body img[src=x], body script").count() == 0
    assert scripted.said(quote(name, safe="")) == [MARKUP, MARKUP, "ok"]


def test_the_browser_refuses_to_parse_a_string_as_markup(browser, scripted):
    with browser.new_page() as page:
        page.goto(str(scripted.http.base_url))
        with pytest.raises(Error, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>bold</b>'")


@pytest.mark.parametrize(("name", "why"), [("gone", "no conversation named"), ("..", "address")])
def test_a_conversation_that_cannot_be_opened_says_why(page, name, why):
    page.goto(f"/#uuid={name}")
    expect(page.locator("#problem")).to_contain_text(why)


def test_the_list_pages_and_a_search_leads_into_a_long_conversation(page, scripted):
    lines = [f"line {n}" for n in range(1200)]
    lines[70] = "the rare kumquat"
    scripted.put(uuid="long", messages=dialogue(*lines))
    for n in range(55):
        scripted.put(uuid=f"room {n}")
    page.goto("/")
    expect(page.locator("#list a")).to_have_count(50)
    press(page, "Show more")
    everything = [each["uuid"] for each in scripted.get("/sessions")["sessions"]]
    expect(page.locator("#list b")).to_have_text(everything)

    visit(page, "long")
    expect(said(page)).to_have_text(lines[-100:])
    expect(said(page).last).to_be_in_viewport()
    page.get_by_text("Show earlier (1,100 messages)").click()
    expect(said(page)).to_have_text(lines[-200:])

    page.get_by_label("Search messages").fill('"Kumquat(')
    expect(page.locator("#list b")).to_have_text(["long"])
    page.locator("#list mark", has_text="kumquat").click()
    expect(page.locator(".found")).to_contain_text("the rare kumquat")
    expect(page.locator(".found")).to_be_in_viewport()
    page.get_by_text("Show later").click()
    expect(said(page)).to_have_text(lines[21:221])
    send(page, "Hi")
    expect(said(page)).to_have_text([*lines[-98:], "Hi", "ok"])
    page.get_by_label("Search messages").fill("nowhere")
    expect(page.locator("#list-note")).to_contain_text("No message")


def test_a_phone_shows_one_pane_at_a_time(browser, scripted):
    name = "phone" * 40
    scripted.put(uuid=name, messages=dialogue("w" * 500, "ok"))
    phone = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
    with tab(browser, scripted.port, color_scheme="dark", **phone) as page:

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
        press(page, "Conversations")
        shows_only("list-pane")
        page.locator("#list a", has_text=name).tap()
        expect(page.locator("#query")).to_be_visible()
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert all(int(part) < 64 for part in re.findall(r"\d+", background))


def test_it_asks_for_the_key_and_waits_out_loading_and_a_crash(browser, tmp_path):
    port = free_port()
    flags = ["--api-key", KEY, "--port", port]
    (tmp_path / "keep-loading").touch()

    def serves_the_page():
        with suppress(httpx.TransportError):
            return first.http.get(f"http://127.0.0.1:{port}/").is_success

    with (
        Server(tmp_path, *flags, command=SCRIPTED, wait=False) as first,
        tab(browser, port) as page,
    ):
        eventually(serves_the_page)
        page.goto("/")
        for key, problem in [("ключ", "ASCII"), ("wrong", "does not know"), (f" {KEY} ", None)]:
            page.get_by_label("API key").fill(key)
            press(page, "Continue")
            if problem:
                expect(page.locator("#key .error")).to_contain_text(problem)
        expect(page.locator("#connection")).to_contain_text("still loading")
        (tmp_path / "keep-loading").unlink()
        press(page, "Start a conversation")
        page.get_by_label("Name", exact=True).fill("kept")
        page.get_by_label("Reply tokens").fill("0")
        press(page, "Create")
        expect(page.locator("#title")).to_have_text("kept")
        page.reload()
        expect(page.locator("#title")).to_have_text("kept")
        assert page.evaluate("localStorage.length") == 0

        send(page, "FOREVER")
        expect(page.locator("[aria-busy] .content")).to_contain_text("xxx")
        os.kill(first.worker_pid, signal.SIGKILL)
        first.process.wait(60)
        expect(page.locator("#connection")).to_contain_text("does not answer")
        with Server(tmp_path, *flags, command=SCRIPTED) as second:
            second.http.headers["Authorization"] = f"Bearer {KEY}"
            expect(page.locator("#connection")).to_be_empty()  # The turn streams again.
            press(page, "Stop")
            expect(said(page)).to_have_text(["FOREVER", re.compile("^x+$")])
            expect(said(page)).to_have_text(second.said("kept"))
            press(page, "Forget key")
            expect(page.get_by_label("API key")).to_be_visible()


def test_a_conversation_shows_the_model_that_its_settings_name(page, scripted, uuid):
    other = scripted.get("/model") | {"model": "other", "context_length": 512, "adapters": ["loud"]}
    page.route(re.compile(r"/model\?model=other$"), lambda route: route.fulfill(json=other))
    scripted.put(uuid=uuid, settings={"model": "other"})
    visit(page, uuid)
    expect(page.locator("#model")).to_contain_text(re.compile("other.* 512 tokens"))
    press(page, "Settings")
    page.get_by_label("Adapter").select_option("loud")
