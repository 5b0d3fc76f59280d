"""SIGTERM during a reply that takes several requests to the engine."""

import json
import signal

import httpx
import pytest

from tests.support.openai_client import ADD, RECITING, THOUGHT, TWO_CALLS
from tests.support.server import Server, eventually, response_on

pytestmark = pytest.mark.slow


def reply_across_sigterm(folder, path, body):
    """Hold the reply's first forward pass until the worker has taken the signal."""

    def is_stopping():
        try:
            return server.http.get("/health", timeout=0.5).status_code == 503
        except httpx.TransportError:
            return True

    # A prefetch could otherwise be the forward pass that is held.
    with Server(folder, "--no-prefetch", command=RECITING) as server:
        server.put(uuid="a")
        (folder / "hang").touch()
        with server.send(path, body) as connection:
            eventually(lambda: "sessions_generating 1" in server.http.get("/metrics").text)
            server.process.send_signal(signal.SIGTERM)
            eventually(is_stopping)
            (folder / "hang").unlink()
            response = response_on(connection)
            reply = json.load(response)
        assert (response.status, server.process.wait(60)) == (200, 0), reply
    return reply


def test_a_turn_thinks_calls_its_tools_and_is_stored(tmp_path):
    query = THOUGHT.removesuffix("Yes.»") + TWO_CALLS.removeprefix("«")
    body = {"uuid": "a", "query": query, "tools": [ADD], "think": True, "reasoning": "separate"}
    reply = reply_across_sigterm(tmp_path, "/chat", body)
    assert (reply["reasoning"], len(reply["tool_calls"])) == ("Hm.", 2)
    with Server(tmp_path, command=RECITING) as again:
        assert again.get("/sessions/a")["messages"][-1]["tool_calls"] == reply["tool_calls"]


def test_a_list_of_prompts_is_completed(tmp_path):
    reply = reply_across_sigterm(tmp_path, "/v1/completions", {"prompt": ["a", "b", "c"], "n": 2})
    assert [choice["text"] for choice in reply["choices"]] == ["ok"] * 6
