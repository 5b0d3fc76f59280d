"""How long a short turn waits while another client asks for all the slots."""

import time
from contextlib import ExitStack

import pytest

from tests.support.server import SCRIPTED, Server, eventually

ENDLESS = {"query": "FOREVER", "max_length": -1, "ignore_eos": True}
FLOODS = {
    "16 endless completions": (1, ENDLESS | {"n": 16}),
    "100 queued requests": (100, ENDLESS | {"max_length": 200}),
    "more requests than the queue holds": (280, ENDLESS | {"max_length": 200}),
}


def metric(server, name):
    lines = server.http.get("/metrics").text.splitlines()
    return float(next(line for line in lines if line.startswith(f"sessions_{name} ")).split()[1])


@pytest.mark.parametrize("flood", FLOODS)
@pytest.mark.parametrize("has_keys", [True, False])
def test_a_short_turn_starts_within_about_a_second(tmp_path, flood, has_keys):
    count, body = FLOODS[flood]
    (tmp_path / "keys").write_text("hog=first-secret-key\nbot=second-secret-key\n")
    flags = ["--api-key-file", tmp_path / "keys"] if has_keys else []
    with Server(tmp_path, *flags, command=SCRIPTED) as server, ExitStack() as sockets:
        server.http.headers["Authorization"] = "Bearer second-secret-key"
        server.put(uuid="bot")
        hog = {"Authorization": "Bearer first-secret-key"}
        for _ in range(count):
            sockets.enter_context(server.send("/complete", body, headers=hog))
        completions = min(count * body.get("n", 1), 260)
        eventually(lambda: metric(server, "waiting") == completions - 4, 10)
        waits = []
        for _ in range(4):
            began = time.monotonic()
            assert server.chat("bot", "Hi")["text"] == "ok"
            waits.append(time.monotonic() - began)
    print(f"{flood}: the slowest of {len(waits)} turns took {max(waits):.2f} s")
    assert max(waits) < 2
