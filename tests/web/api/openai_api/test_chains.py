"""Stored responses, through the official client."""

import os
import signal
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from tests.support.openai_client import ADD, RECITING, TWO_CALLS, connect
from tests.support.server import BIN, Server, environment, eventually


def respond(client, input, previous=None, **fields):
    previous_id = previous and previous.id
    return client.responses.create(
        model="any", input=input, previous_response_id=previous_id, **fields
    )


def chain(client, *inputs, **fields):
    responses = [None]
    for input in inputs:
        responses.append(respond(client, input, responses[-1], **fields))
    return responses[1:]


def saw(client, previous, *queries):
    """Whether a response after `previous` gets just these turns, each answered with "ok"."""
    turns = [[("user", query), ("assistant", "ok")] for query in queries]
    items = [{"role": role, "content": text} for turn in turns for role, text in turn]
    sent = respond(client, [*items, {"role": "user", "content": "?"}], store=False).usage
    usage = respond(client, "?", previous, store=False).usage
    return sent.input_tokens == usage.input_tokens == usage.input_tokens_details.cached_tokens + 1


def is_gone(client, response):
    for call in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError):
            call(response.id)
    with pytest.raises(openai.NotFoundError, match="no stored response"):
        respond(client, "a", response)
    return True


def test_the_next_link_is_cached_and_has_only_its_own_instructions(client):
    first, second = chain(client, "one " * 20, "two", instructions="Be brief.")
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1
    assert saw(client, second, "one " * 20, "two")


def test_a_chain_branches_also_at_the_same_time(client):
    root, straight = chain(client, "root " * 20, "straight")
    assert saw(client, respond(client, "late", root), "root " * 20, "late")
    with ThreadPoolExecutor(4) as pool:
        branches = list(pool.map(lambda n: respond(client, f"branch {n}", straight), range(4)))
    for n, branch in enumerate(branches):
        further = respond(client, "on", branch)
        assert saw(client, further, "root " * 20, "straight", f"branch {n}", "on")
    assert client.responses.retrieve(root.id) == root


def test_deleting_keeps_only_what_later_responses_build_on(server, client):
    queries = ["one " * 20, "two", "three", "four"]
    one, two, three, four = chain(client, *queries)
    branch = respond(client, "aside", two)
    client.responses.delete(two.id)
    assert is_gone(client, two) and saw(client, four, *queries)
    client.responses.delete(four.id)
    assert is_gone(client, four) and saw(client, three, *queries[:3])
    client.responses.delete(three.id)
    assert server.said(one.id) == [queries[0], "ok"]
    client.responses.delete(one.id)
    assert saw(client, branch, *queries[:2], "aside")
    client.responses.delete(branch.id)
    assert not {one.id, branch.id} & {each["uuid"] for each in server.get("/sessions")["sessions"]}


def test_truncation_moves_the_start_rarely(client):
    queries = (f"{n} " * 50 for n in range(10, 40))  # Eleven such turns fill the context.
    responses = chain(client, *queries, truncation="auto", max_output_tokens=16)
    new = [r.usage.input_tokens - r.usage.input_tokens_details.cached_tokens for r in responses]
    assert 2 <= sum(count > 200 for count in new) <= 5
    with pytest.raises(openai.BadRequestError, match="holds 2048") as refusal:
        respond(client, "a", responses[-1])
    assert refusal.value.code == "context_length_exceeded"


def test_a_response_whose_chain_is_deleted_meanwhile_is_not_stored(server, client):
    first = respond(client, "one")
    stream = respond(client, "FOREVER", first, stream=True, max_output_tokens=100)
    begun = next(stream).response
    client.responses.delete(first.id)
    with pytest.raises(openai.APIError, match=r"deleted|no stored response"):
        list(stream)
    assert is_gone(client, begun)


@pytest.mark.slow
def test_a_straight_chain_takes_space_in_proportion(tmp_path):
    def size():
        with closing(sqlite3.connect(next(tmp_path.glob("*.db")))) as db:
            return len(db.serialize())

    with Server(tmp_path, "-c", 512, command=RECITING) as server, connect(server) as client:
        sizes, last = [size()], None
        for _ in range(2):
            for _ in range(50):
                last = respond(client, "word " * 20, last, truncation="auto")
            sizes.append(size())
    assert sizes[2] - sizes[1] < 1.3 * (sizes[1] - sizes[0]) < 50 * 3000


@pytest.mark.slow
def test_chains_belong_to_their_key_and_outlive_a_kill_a_restart_and_an_export(tmp_path):
    def sessions(*arguments, folder):
        variables = environment(SESSIONS_DATA_DIR=tmp_path / folder)
        return subprocess.check_output([BIN / "sessions", *arguments], env=variables)

    def serving(folder):
        keys = ("--api-key", "ann=secret-of-ann", "--api-key", "bob=secret-of-bob")
        return Server(tmp_path / folder, *keys, command=RECITING)

    tools = {"tools": [{"type": "function", **ADD["function"]}], "metadata": {"a": "b"}}
    with serving("old") as server, connect(server, "secret-of-ann") as client:
        called = respond(client, TWO_CALLS.replace("«", "«<think>Hm.</think>"), **tools)
        result = {"type": "function_call_output", "call_id": called.output[2].call_id, "output": 3}
        kept = [called, respond(client, [result], called, **tools), *chain(client, "one " * 20)]
        assert is_gone(client.with_options(api_key="secret-of-bob"), called)
        os.kill(server.worker_pid, signal.SIGKILL)
        server.process.wait(60)
    exported = sessions("export", folder="old")
    (tmp_path / "export.jsonl").write_bytes(exported)
    sessions("import", tmp_path / "export.jsonl", folder="new")
    assert sessions("export", folder="new") == exported and b'"reasoning": "Hm."' in exported
    for folder in ("old", "new"):
        with serving(folder) as server, connect(server, "secret-of-ann") as client:
            assert [client.responses.retrieve(each.id) for each in kept] == kept
            assert saw(client, respond(client, "two", kept[2]), "one " * 20, "two")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses"])
def test_a_client_that_leaves_frees_the_model_and_stores_nothing(server, route, stream):
    before, steps = server.get("/sessions"), server.steps
    asked = {"responses": "input", "completions": "prompt"}.get(route)
    body = {asked: "FOREVER"} if asked else {"messages": [{"role": "user", "content": "FOREVER"}]}
    lines = server.log.count(f"POST /v1/{route} ")
    with server.send(f"/v1/{route}", body | {"stream": stream}):
        eventually(lambda: server.steps > steps + 3)
    eventually(lambda: server.log.count(f"POST /v1/{route} ") > lines)
    assert server.steps < steps + 1000 and server.get("/sessions") == before


def test_a_cancelled_response_is_incomplete(server, client):
    (first,) = chain(client, "one")
    with ThreadPoolExecutor(1) as pool:
        steps = server.steps
        running = pool.submit(respond, client, "FOREVER", first)
        eventually(lambda: server.steps > steps + 3)
        assert server.http.post(f"/sessions/{first.id}/cancel").json()["cancelled"]
    assert running.result().status == "incomplete"
    assert client.responses.retrieve(running.result().id) == running.result()
