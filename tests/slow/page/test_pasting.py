import pytest
from playwright.sync_api import expect

from tests.support.browser import KEY, launch, page_server, tab, visit
from tests.support.pictures import drawn, encoded


@pytest.fixture
def server(tmp_path):
    with page_server(tmp_path, further_models='[models.seeing]\nmodel = "seeing"\n') as server:
        yield server


@pytest.fixture
def page(server):
    with launch() as browser, tab(browser, server.port, KEY) as page:
        yield page


def test_a_pasted_or_dropped_picture_joins_the_conversation(page, server):
    server.put(uuid="a", settings={"model": "seeing"})
    visit(page, "a")
    send_file = """([base64, kind]) => {
        const transfer = new DataTransfer();
        const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
        transfer.items.add(new File([bytes], "picture.png"));
        const options = { bubbles: true, clipboardData: transfer, dataTransfer: transfer };
        const event = new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options);
        document.querySelector("#query").dispatchEvent(event);
    }"""
    for count, kind in enumerate(("paste", "drop"), 1):
        page.evaluate(send_file, [encoded(drawn()), kind])
        expect(page.locator(".pictures img")).to_have_count(count)
        expect(page.locator(".pictures img").last).to_have_js_property("naturalWidth", 64)
    expect(page.locator("#prompt")).to_contain_text("[picture]")
    page.evaluate(send_file, ["dGV4dA==", "drop"])
    expect(page.locator("#problem")).to_contain_text("is not a PNG")
