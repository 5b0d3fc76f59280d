"""Driving an ordinary Firefox over WebDriver BiDi. Playwright needs a build of its own."""

import json
import re
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest
from websockets.sync.client import connect

from tests.support.server import eventually

ENTER, ESCAPE, UP = "\ue007", "\ue00c", "\ue013"


@contextmanager
def firefox(folder):
    """Fails on a script error."""
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("needs Firefox on the PATH: apt install firefox-esr")
    log = folder / "log"
    flags = ["--headless", "--no-remote", "--profile", folder, "--remote-debugging-port", "0"]
    with log.open("w") as output:
        process = subprocess.Popen([program, *flags], stdout=output, stderr=output)
    try:
        address = eventually(lambda: re.search(r"listening on (ws://\S+)\n", log.read_text()))
        with connect(f"{address[1]}/session", proxy=None) as socket:
            tab = Tab(socket)
            yield tab
            assert tab.errors == []
    finally:
        process.terminate()
        process.wait(60)


class Tab:
    """Clicks and keys are real input events. Elements are named by CSS selectors."""

    def __init__(self, socket):
        self._socket = socket
        self.errors = []
        self._call("session.new", capabilities={})
        self._call("session.subscribe", events=["log.entryAdded"])
        self._tab = {"context": self._call("browsingContext.create", type="tab")["context"]}
        viewport = {"width": 1280, "height": 800}
        self._call("browsingContext.setViewport", viewport=viewport, **self._tab)

    def goto(self, url):
        self._call("browsingContext.navigate", url=url, wait="complete", **self._tab)

    def reload(self):
        self._call("browsingContext.reload", wait="complete", **self._tab)

    def type(self, keys):
        actions = [{"type": move, "value": key} for key in keys for move in ("keyDown", "keyUp")]
        self._act("key", actions)

    def click(self, selector, text=""):
        """Clicks the last such element that has this text, once it is visible and enabled."""
        script = f"""{{
            const node = {_visible(selector)}.findLast(
                (each) => each.textContent.includes({json.dumps(text)}) && !each.ariaDisabled);
            node?.scrollIntoView({{ block: "nearest" }});
            node;
        }}"""
        node = eventually(lambda: self._evaluate(script).get("sharedId"))
        origin = {"type": "element", "element": {"sharedId": node}}
        move = {"type": "pointerMove", "x": 0, "y": 0, "origin": origin}
        click = [{"type": name, "button": 0} for name in ("pointerDown", "pointerUp")]
        self._act("pointer", [move, *click])

    def expect(self, selector, *patterns):
        """Waits until the visible elements have one text or value for each regular expression."""
        script = f"{_visible(selector)}.map((each) => each.value ?? each.textContent)"
        deadline = time.monotonic() + 60
        while True:
            texts = [each["value"] for each in self._evaluate(script).get("value", [])]
            if len(texts) == len(patterns) and all(map(re.fullmatch, patterns, texts)):
                return
            assert time.monotonic() < deadline, texts
            time.sleep(0.05)

    def _act(self, kind, actions):
        source = {"type": kind, "id": kind, "actions": actions}
        self._call("input.performActions", actions=[source], **self._tab)

    def _evaluate(self, expression):
        options = {"expression": expression, "target": self._tab, "awaitPromise": False}
        return self._call("script.evaluate", **options)["result"]

    def _call(self, method, **params):
        self._socket.send(json.dumps({"id": 0, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv()))["type"] == "event":
            if message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]


def _visible(selector):
    return (
        f"[...document.querySelectorAll({json.dumps(selector)})].filter(e => e.checkVisibility())"
    )
