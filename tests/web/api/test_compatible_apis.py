"""What holds on the routes of every compatible API, on a scripted model."""

import json
import re
import socket

import pytest

from tests.support.scripted import BOS, EOS
from tests.support.server import SCRIPTED, Server, events, eventually, response_on

pytestmark = pytest.mark.slow

ROUTES = {
    "/completion": {"prompt": "a"},
    "/tokenize": {"content": "a"},
    "/detokenize": {"tokens": [1]},
    "/props": None,
    "/v1/models": None,
    "/v1/models/HuggingFaceTB/SmolLM2-135M-Instruct": None,
    "/api/v1/model": None,
    "/api/v1/encode": {"text": "a"},
    "/api/v1/decode": {"tokens": [1]},
    "/api/v1/call": {"prompt": "a"},
}
MIB = 2**20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--model-name", "HuggingFaceTB/SmolLM2-135M-Instruct", "--slots", 1]
    with Server(tmp_path_factory.mktemp("compatible"), *flags, command=SCRIPTED) as server:
        yield server
        assert "A request failed" not in server.log


def problem(response, status):
    assert response.status_code == status, response.text
    body = response.json()
    return (body if response.url.path.startswith("/api/") else body["error"])["message"]


@pytest.mark.parametrize("path", ROUTES)
def test_foreign_origins_and_hosts_are_refused(server, path):
    def send(**headers):
        method = "POST" if ROUTES[path] else "GET"
        return server.http.request(method, path, json=ROUTES[path], headers=headers)

    assert send().status_code == 200
    assert "--allow-origin" in problem(send(Origin="https://other.example"), 403)
    assert "--allow-host" in problem(send(Host="other.example"), 403)


@pytest.mark.parametrize("path", [path for path, body in ROUTES.items() if body])
def test_the_limits_on_a_body_hold(server, path):
    assert "limit" in problem(server.http.post(path, content=b" " * (10 * MIB + 1)), 413)
    deep = '{"a": ' + "[" * 99 + "]" * 99 + "}"
    assert "nested" in problem(server.http.post(path, content=deep), 400)


@pytest.mark.parametrize(
    "path, body, status, cause",
    [
        ("/completion", {}, 400, "prompt is required"),
        ("/completion", {"prompt": ""}, 400, "prompt is empty"),
        ("/completion", {"prompt": []}, 400, "prompt is empty"),
        ("/completion", {"prompt": ["a", "b"]}, 400, "list of 2 prompts"),
        ("/completion", {"prompt": [1, True]}, 400, "prompt should be"),
        ("/completion", {"prompt": [-1]}, 400, "from 0 to 259"),
        ("/completion", {"prompt": "a" * 2 * MIB}, 400, "context holds"),
        ("/completion", {"prompt": [1, "a" * 2 * MIB]}, 413, "limit"),
        ("/completion", {"prompt": "a", "n_predict": "many"}, 400, "n_predict should"),
        ("/completion", {"prompt": "a", "n_probs": 129}, 400, "n_probs should"),
        ("/completion", {"prompt": "a", "n_cmpl": 17}, 400, "n_cmpl should"),
        ("/completion", {"prompt": "a", "repeat_penalty": 0}, 400, "repeat_penalty should"),
        ("/completion", {"prompt": "a", "stop": ["a"] * 65}, 400, "limit is 64"),
        ("/completion", {"prompt": "a", "grammar": "a" * MIB}, 400, "limit"),
        ("/completion", {"prompt": "a", "lora": [{"id": 0, "scale": 1}]}, 400, "adapter's name"),
        ("/tokenize", {"content": "é" * (MIB // 2 + 1)}, 413, f"limit of {MIB} bytes"),
        ("/tokenize", {"content": [""] * (MIB + 1)}, 413, "more than 655360"),
        ("/tokenize", {"content": [260], "with_pieces": True}, 400, "from 0 to 259"),
        ("/detokenize", {"tokens": [BOS] * (MIB // 2)}, 413, "limit"),
        ("/detokenize", {"tokens": [-1]}, 400, "from 0 to 259"),
        ("/detokenize", {"tokens": [1, "a"]}, 400, "tokens[1] should"),
        ("/api/v1/encode", {"text": "a" * (MIB + 1)}, 413, "limit"),
        ("/api/v1/decode", {"tokens": 260}, 400, "from 0 to 259"),
        ("/api/v1/call", {"prompt": "a", "max_tokens": 0}, 400, "max_tokens should"),
        ("/api/v1/call", {"prompt": "a", "n": 17}, 400, "at most 16"),
        ("/api/v1/call", {"prompt": "a", "pattern": "("}, 400, "pattern "),
        ("/api/v1/call", {"prompt": "a", "pattern": "a" * MIB}, 400, "pattern has"),
        ("/api/v1/call", {"prompt": "a" * 20_000}, 400, "context holds"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else None,
)
def test_a_refusal_names_its_cause(server, path, body, status, cause):
    assert cause in problem(server.http.post(path, json=body), status)


@pytest.mark.parametrize(
    "path, fields",
    [("/completion", {}), ("/completion", {"stream": True}), ("/api/v1/call", {"n": 2})],
)
def test_a_client_that_leaves_frees_the_only_slot(server, path, fields):
    steps = server.steps
    with server.send(path, {"prompt": "FOREVER", "max_tokens": 10_000, **fields}):
        eventually(lambda: server.steps > steps + 3)
    assert server.complete("a")["text"] == "ok"
    assert server.steps < steps + 5000


def test_a_fault_ends_a_stream_with_an_error(server):
    body = {"prompt": "FAIL", "stream": True}
    *parts, last = events(server.http.post("/completion", json=body))
    assert "".join(part["content"] for part in parts) == "abc"
    assert (last["error"]["code"], last["error"]["type"]) == (500, "server_error")


def test_values_are_read_as_people_type_them(server):
    body = {"Prompt": "a", "N_Predict": "1", "stream": "false", "samplers": "Top-K; temp"}
    reply = server.http.post("/completion", content=json.dumps(body).encode("utf-8-sig")).json()
    assert (reply["content"], reply["stop_type"]) == ("o", "limit")
    assert reply["generation_settings"]["samplers"] == ["top_k", "temperature"]
    assert server.http.post("/detokenize", json={"tokens": ["97", EOS]}).json() == {
        "content": "a</s>"
    }


def test_a_model_is_found_with_its_slash_as_it_is_or_encoded(server):
    [model] = server.get("/v1/models")["data"]
    assert (model["object"], type(model["created"])) == ("model", int) and model["owned_by"]
    for id in (model["id"], model["id"].replace("/", "%2F")):
        assert server.get(f"/v1/models/{id}") == model
    assert model["id"] in problem(server.http.get("/v1/models/other/model"), 404)


def test_a_refused_body_that_comes_late_is_not_read_as_a_request(server):
    head = b"POST /tokenize HTTP/1.1\r\nHost: other.example\r\nContent-Length: 2\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(head)
        refusal = response_on(connection)
        assert (refusal.status, refusal.getheader("Connection")) == (403, "close")


def test_every_reference_in_the_openapi_document_leads_to_a_schema(server):
    document = server.get("/openapi.json")
    named = set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document)))
    assert "NestedError" in named and named <= document["components"]["schemas"].keys()
