"""The prompt inspector, with pins, recall, the summary and provenance."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP, dialogue, field, message, press, said, visit
from tests.support.server import eventually

CAT = f"My cat is Biscuit. {MARKUP}"


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def test_the_inspector_shows_the_exact_prompt_and_what_fell_out(page, server, uuid):
    lines = [f"line {n} " + "." * 3000 for n in range(8)]
    server.put(uuid=uuid, template="chatml", messages=dialogue(*lines))
    server.chat(uuid, "Hi", max_length=2)
    reply = server.chat(uuid, "Again", max_length=2)
    visit(page, uuid)
    page.locator("#query").fill(draft := "typed <|im_end|>  \ttext")
    prompt = server.get(f"/sessions/{uuid}/prompt", query=draft)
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
    # Not the reply's `rate`: the stored seconds are rounded, and a scripted reply takes under 1 ms.
    stats = server.get(f"/sessions/{uuid}")["messages"][-1]["stats"]
    assert float(speed) == pytest.approx(stats["tokens"] / stats["seconds"], abs=0.06)
    page.get_by_label("Token ids").check()
    assert page.locator("#prompt").text_content().split() == list(map(str, tokens))
    page.get_by_label("Token ids").uncheck()

    page.locator("#query").fill("too long " * 2000)
    expect(page.locator("#prompt-problem")).to_contain_text("tokens")


def test_the_inspector_shows_what_answer_sends(page, server, uuid):
    server.put(uuid=uuid, messages=dialogue("Hi"))
    visit(page, uuid)
    expect(page.locator("#prompt-title")).to_have_text("Prompt of Answer")
    assert page.locator("#prompt").text_content() == "USER: Hi\nASSISTANT:"
    shown = int(page.locator("#used").text_content())
    press(page, "Answer")
    expect(said(page)).to_have_text(["Hi", "ok"])
    assert server.get(f"/sessions/{uuid}")["messages"][-1]["stats"]["prompt_tokens"] == shown
    expect(page.locator("#prompt-title")).to_have_text("Next prompt")


def test_free_is_what_fits_before_the_window_moves(page, server, uuid):
    server.put(uuid=uuid, messages=dialogue("Hi", "ok"), memory={"recall": 500})
    visit(page, uuid)
    expect(page.locator("#set-aside")).to_have_text("500 kept for memory")
    free = int(page.locator("#free").text_content().split()[0].replace(",", ""))
    page.locator("#query").fill("." * free)
    expect(page.locator("#free")).to_have_text("0 free")
    expect(page.locator("#dropped")).to_be_hidden()
    page.locator("#query").fill("." * (free + 1))
    expect(page.locator("#dropped")).to_be_visible()


def test_a_pin_brings_a_message_back_into_the_prompt(page, server, uuid):
    server.put(uuid=uuid, messages=dialogue("No nuts.", "." * 20_000, "Hi", "ok"))
    visit(page, uuid)
    expect(page.locator(".message.dropped")).to_have_count(2)
    press(message(page, "No nuts."), "Pin")
    expect(page.locator("#prompt")).to_contain_text("No nuts.")
    expect(page.locator(".message.dropped")).to_have_count(1)
    press(message(page, "No nuts."), "Unpin")
    expect(page.locator("#prompt")).not_to_contain_text("No nuts.")
    assert server.get(f"/sessions/{uuid}/messages", pinned=True)["messages"] == []


def test_pins_recall_and_why_it_said_that(page, server, uuid):
    call = {"id": "a", "function": {"name": "menu", "arguments": "{}"}}
    messages = [
        user("No nuts.", pinned=True),
        user(CAT),
        {"role": "assistant", "tool_calls": [call], "pinned": True},
        {"role": "tool", "tool_call_id": "a", "content": "Stew."},
        user("." * 20_000),
        user("Nice weather."),
    ]
    server.put(uuid=uuid, messages=messages, memory={"recall": 300})
    reply = server.chat(uuid, "My cat?", seed=2**63 + 1, temperature=0.5)
    visit(page, uuid)
    expect(page.locator("#memory-settings")).to_have_text("Recall: 300 tokens · Summary: off")
    expect(page.locator(".message.dropped .content")).to_have_text([CAT, "." * 20_000])
    expect(page.locator("#dropped li")).to_contain_text([CAT, "..."])
    expect(page.locator(".window-edge + .message")).to_contain_text("Nice weather.")
    expect(page.locator(".message .tag:visible")).to_have_text(["Pinned"] * 3)
    expect(page.locator("#pins li")).to_have_text(
        ["User No nuts.", "Assistant menu({})", "Tool Stew."]
    )

    page.locator("#query").fill("Biscuit")
    page.locator("#recalled summary").click()
    expect(page.locator("#recalled li").first).to_have_text(f"User {CAT}")

    why = page.locator("#why")
    press(page.locator("#transcript"), "Why?")
    facts = [reply["model"], "none", "temperature=0.5", str(2**63 + 1), "none", "No nuts."]
    expect(why.locator("dd")).to_contain_text([*facts, "Nice weather.", CAT])
    assert page.locator("body img[src=x], body script").count() == 0
    why.get_by_role("link", name="Biscuit").click()
    expect(page.locator(".found")).to_contain_text(CAT)
    press(page.locator("#transcript"), "Why?")
    expect(page.locator(".found")).not_to_be_in_viewport()
    why.get_by_role("link", name="Biscuit").click()
    expect(page.locator(".found")).to_be_in_viewport()

    cat_id = reply["recalled"][0]
    server.http.delete(f"/sessions/{uuid}/messages/{cat_id}").raise_for_status()
    press(page.locator("#replies"), "Why?")
    expect(why.locator("dd").last.locator("li").first).to_have_text(
        f"Message {cat_id} was deleted."
    )
    press(why, "Close")


def test_the_summary_is_edited_and_settings_keep_the_memory(page, server, uuid):
    messages = [{"role": "system", "content": "Old."}, user("No nuts.", pinned=True)]
    server.put(uuid=uuid, messages=messages, memory={"recall": 50, "summary": 100})
    pin = server.get(f"/sessions/{uuid}")["messages"][1]
    visit(page, uuid)
    page.locator("#summary summary").click()
    press(page, "Edit summary")
    editor = page.locator("#summary-editor")
    editor.locator("[name=text]").fill("long " * 100)
    press(editor, "Save")
    expect(editor.locator(".error")).to_contain_text("Summary is longer than the 100 tokens")
    editor.locator("[name=text]").fill(MARKUP)
    editor.get_by_label("Instruction").fill("List the facts.")
    press(editor, "Save")
    expect(page.locator("#summary-text")).to_have_text(MARKUP)

    press(page, "Settings")
    field(page, "Persona").fill("New.")
    press(page.locator("#settings"), "Save")
    expect(page.locator("#prompt")).to_contain_text("New.")
    expect(page.locator("#prompt")).to_contain_text(MARKUP)
    stored = server.get(f"/sessions/{uuid}")
    assert stored["stored_memory"] == {
        "recall": 50,
        "summary": 100,
        "instruction": "List the facts.",
    }
    assert stored["messages"][1:] == [pin]

    press(page, "Clear summary")
    press(page.locator("#confirm"), "Delete")
    expect(page.locator("#summary-text")).to_have_text("None yet.")
    assert server.get(f"/sessions/{uuid}/summary")["text"] == ""


def test_the_budgets_are_those_in_force(page, server, uuid):
    server.put(uuid=uuid, settings={"model": "second"}, memory={"recall": 512, "summary": 256})
    granted = server.get(f"/sessions/{uuid}/prompt", query="")["memory"]
    assert granted["recall"] + granted["summary"] < 512
    visit(page, uuid)
    expect(page.locator("#memory-settings")).to_have_text(
        f"Recall: {granted['recall']} tokens (512 asked for) · "
        f"Summary: {granted['summary']} tokens (256 asked for)"
    )


@pytest.mark.parametrize("mine", ["Mine.", ""], ids=["edit", "clear"])
def test_the_summary_that_waits_is_shown_edited_and_cleared(page, server, uuid, mine):
    path = f"/sessions/{uuid}"
    memory = {"summary": 40, "instruction": "«Facts.»"}
    settings = {"model": "second", "max_length": 16}
    server.put(uuid=uuid, messages=dialogue(*["." * 20] * 12), memory=memory, settings=settings)
    visit(page, uuid)
    eventually(lambda: server.get(f"{path}/summary")["next"])
    page.locator("#summary").evaluate("details => details.open = true")
    expect(page.locator("#newest-summary")).to_have_text("After the window movesFacts.")
    expect(page.locator("#summary-text")).to_have_text("None in this prompt.")
    page.locator("#query").fill("long enough to move the window" * 4)
    expect(page.locator("#prompt")).to_contain_text("Facts.")
    expect(page.locator("#summary-text")).to_have_text("Facts.")
    expect(page.locator("#newest-summary")).to_be_hidden()

    if mine:
        press(page, "Edit summary")
        expect(field(page, "Summary")).to_have_value("Facts.")
        field(page, "Summary").fill(mine)
        press(page, "Save")
    else:
        press(page, "Clear summary")
        expect(page.locator("#confirm-detail")).to_have_text("Facts.")
        press(page.locator("#confirm"), "Delete")
    expect(page.locator("#summary-text")).to_have_text(mine or "None yet.")
    expect(page.locator("#prompt")).not_to_contain_text("Facts.")
    press(page, "Send")
    press(page.locator("#transcript"), "Why?")
    expect(page.locator("#why dd").nth(4)).to_have_text("in the prompt" if mine else "none")
    press(page, "Close")


def test_an_excerpt_has_the_answer_and_not_an_inline_thought(page, server, uuid):
    server.put(uuid=uuid)
    server.chat(uuid, "«<think>Hm.</think>Yes.»")
    server.chat(uuid, "«<think>Cut short»")
    visit(page, uuid)
    expect(page.locator("#replies tbody td:first-child")).to_have_text(["Yes.", "Cut short"])
