"""The limit on a reply's logprobs, and replies too large to encode at once, on every API."""

import json
import sqlite3
from contextlib import closing

import pytest

from sessions.web.api.openai.response_formatter import from_stored
from tests.support.openai_client import RECITING
from tests.support.server import Server, events

LIMIT = 4000
TOP = 99
MESSAGES = [{"role": "user", "content": "DICE"}]
# For each route: a body whose reply never ends, and how many tokens fit in the limit.
ROUTES = {
    "chat": ("/chat", {"uuid": "dice", "query": "DICE", "logprobs": TOP}, 40),
    "complete": ("/complete", {"query": "DICE", "logprobs": TOP, "n": 2}, 20),
    "echo": ("/complete", {"query": "DICE", "logprobs": TOP, "n": 2, "echo": True}, 16),
    "prompts": ("/v1/completions", {"prompt": ["DICE"] * 2, "logprobs": TOP, "n": 2}, 10),
    "messages": ("/v1/chat/completions", {"messages": MESSAGES, "top_logprobs": TOP}, 40),
    "responses": ("/v1/responses", {"input": "DICE", "top_logprobs": TOP}, 40),
    "llama-server": ("/completion", {"prompt": "DICE", "n_probs": TOP, "n": 4}, 10),
    "guidance": ("/api/v1/call", {"prompt": "DICE", "logprobs": TOP}, 40),
}


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logprobs")
    with Server(folder, "--max-reply-logprobs", LIMIT, command=RECITING) as server:
        server.put(uuid="dice")
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("path, body, tokens", ROUTES.values(), ids=ROUTES)
def test_the_limit_counts_the_tokens_to_be_generated(limited, path, body, tokens):
    steps = limited.steps
    over = limited.http.post(path, json=body | {"max_tokens": tokens + 1, "stream": True})
    assert over.status_code == 400 and "logprobs, and the limit is" in over.text
    assert limited.steps == steps
    assert limited.http.post(path, json=body | {"max_tokens": tokens}).status_code == 200


@pytest.mark.slow
def test_a_reply_without_a_length_limit_ends_at_the_limit_on_logprobs(limited):
    body = {"messages": MESSAGES, "top_logprobs": TOP, "n": 2}
    choices = limited.http.post("/v1/chat/completions", json=body).json()["choices"]
    assert [(c["finish_reason"], len(c["logprobs"]["content"])) for c in choices] == [
        ("length", 20)
    ] * 2


def test_a_large_reply_is_the_same_whole_streamed_and_replayed(server):
    server.put(uuid="large")
    body = {"uuid": "large", "query": "DICE", "logprobs": 128, "max_length": 200, "seed": 1}
    key = {"Idempotency-Key": "large"}
    first, again = (server.http.post("/chat", json=body, headers=key) for _ in range(2))
    assert first.headers["transfer-encoding"] == "chunked" and first.content == again.content
    assert first.text == json.dumps(first.json(), ensure_ascii=False) + "\n"
    logprobs = first.json()["logprobs"]
    assert [len(each["top"]) for each in logprobs] == [128] * 200
    server.put(uuid="large")
    with server.http.stream("POST", "/chat", json=body | {"stream": True}) as response:
        *deltas, last = events(response)
    assert [each for delta in deltas for each in delta["logprobs"]] == last["logprobs"] == logprobs


def test_a_small_reply_has_a_content_length(server):
    reply = server.http.post("/complete", json={"query": "Hi", "logprobs": 2})
    assert int(reply.headers["content-length"]) == len(reply.content)


def test_a_stored_response_keeps_its_logprobs_packed(server):
    body = {"input": "«%s»" % ("é" * 50), "top_logprobs": 128}
    sent = server.http.post("/v1/responses", json=body)
    response = sent.json()
    logprobs = response["output"][0]["content"][0]["logprobs"]
    assert bytes(each["bytes"][0] for each in logprobs).decode() == "é" * 50
    assert server.get(f"/v1/responses/{response['id']}") == response
    with closing(sqlite3.connect(server.folder / "sessions.db")) as db:
        [(size,)] = db.execute("SELECT max(length(response)) FROM messages")
    assert size < len(sent.content) / 2


@pytest.mark.parametrize("output", [None, [1, {"content": [{"logprobs": [{"token": "a"}]}]}]])
def test_a_response_that_was_stored_unpacked_is_returned_as_it_is(output):
    assert from_stored({"output": output}) == {"output": output}
