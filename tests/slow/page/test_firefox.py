"""A tour of the page in Firefox. All other tests of the page use Chromium."""

import re

from tests.support.browser import KEY
from tests.support.firefox import ENTER, ESCAPE, UP, firefox

SAID = ".message[data-id]:not(.system) .content"
SEED = str(2**63 + 1)


def test_a_conversation_from_the_key_to_its_deletion(server, tmp_path):
    with firefox(tmp_path) as tab:
        tab.goto(f"http://127.0.0.1:{server.port}/")
        tab.expect("#key input:focus", "")
        tab.type(ESCAPE + KEY + ENTER)
        tab.click("#new")
        tab.type("fox" + ESCAPE)
        tab.expect("#settings .waiting", "Press Esc again.*")
        for name, value in [("max_length", "0"), ("seed", SEED)]:
            tab.click(f"#settings [name={name}]")
            tab.type(value)
        tab.type(ENTER)
        tab.expect("#query:focus", "")

        server.http.patch("/sessions/fox", json={"settings": {"lora": "loud"}}).raise_for_status()
        tab.type("«<think>Hm.</think>Yes.» FOREVER" + ENTER)
        tab.expect("[aria-busy] .content", "YES.x+")
        tab.click("#stop")
        tab.expect(".assistant[data-id] details", "ReasoningHM.")
        tab.expect("#send:not([aria-disabled])", "")
        tab.type(UP + " plum " + ENTER + "a draft")
        tab.expect(SAID, ".*plum.*", "YES.x+")
        tab.reload()
        tab.expect("#query", "a draft")
        tab.expect(
            "#prompt", re.escape(server.get("/sessions/fox/prompt", query="a draft")["text"])
        )
        tab.click("#transcript button", "Why?")
        tab.expect("#why dd:nth-of-type(2), #why dd:nth-of-type(4)", "loud", SEED)
        tab.type(ESCAPE)

        server.chat("fox", "«one more plum»")
        tab.expect(SAID, ".*", ".*", ".*", "ONE MORE PLUM")
        tab.click("#transcript button", "Delete")
        tab.click("#confirm .danger")
        tab.expect(SAID, ".*", ".*", "«one more plum»")
        tab.expect("#query:focus", "a draft")
        tab.click("#search")
        tab.type("plum")
        tab.click("#list mark")
        tab.click("#older-match")
        tab.expect(".found .content", ".*FOREVER.*")

        tab.click("#delete")
        tab.click("#confirm .danger")
        tab.expect("#leftovers pre", "a draft")
        assert server.http.get("/sessions/fox").status_code == 404
