"""Several models over a socket: choosing, listing, loading, unloading and SIGHUP."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from sessions.cli import main
from tests.support.server import SCRIPTED, Server, events, eventually, forever, response_on

pytestmark = pytest.mark.slow

CONFIG = """
model = "{folder}/{first}.gguf"
model_name = "first"
lora = [{lora}]
max_loaded = 0
[models.second]
model = "{folder}/second.gguf"
length = 512
lora = "loud={folder}/first.gguf"
[models.broken]
model = "{folder}/broken.gguf"
"""
HI = {"messages": [{"role": "user", "content": "Hi"}]}


def configure(folder, lora="", more="", first="first"):
    text = CONFIG.format(folder=folder, lora=lora, first=first)
    (folder / "config.toml").write_text(text + more)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("first", "second"):
        (folder / f"{name}.gguf").write_text("GGUF")
    configure(folder)
    with Server(folder, "--config", folder / "config.toml", command=SCRIPTED) as server:
        yield server
        assert server.stop() == 0 and "Traceback" not in server.log


def states(server):
    return {each["id"]: each["status"]["value"] for each in server.get("/v1/models")["data"]}


def sessions_models(server, *arguments):
    return CliRunner().invoke(main, ["models", *arguments, "--url", str(server.http.base_url)])


def reload(server, **changes):
    """Returns the log's line about it."""

    def lines():
        return [line for line in server.log.splitlines() if "he models" in line]

    before = len(lines())
    configure(server.folder, **changes)
    server.process.send_signal(signal.SIGHUP)
    return eventually(lambda: lines()[before:])[0]


def test_the_terminal_lists_loads_and_unloads(server):
    assert sessions_models(server, "unload", "Second").output.splitlines() == [
        "NAME         KIND               SIZE  QUANT  CONTEXT  MEMORY  RUNS ON  STATUS",
        "first        chat, the default               16,384           CPU      loaded",
        "second       chat                            512                       unloaded",
        "second:loud  adapter of second                                         unloaded",
        "broken       chat                                                      unloaded",
    ]
    listed = json.loads(sessions_models(server, "load", "second", "--json").output)
    assert (listed[1]["status"]["value"], listed[1]["meta"]["n_ctx"]) == ("loaded", 512)
    assert "Choose one of: 'first', 'second'" in sessions_models(server, "load", "third").output


@pytest.mark.parametrize(
    "name, answered",
    [("second", "second"), ("second:loud",) * 2, ("", "first"), ("second:lou", None), ("x", None)],
)
@pytest.mark.parametrize(
    "path, body",
    [("chat/completions", HI), ("completions", {"prompt": "Hi"}), ("responses", {"input": "Hi"})],
)
def test_v1_takes_only_the_names_that_it_lists(server, path, body, name, answered):
    response = server.http.post(f"/v1/{path}", json=body | {"model": name})
    assert (response.status_code, response.json().get("model")) == (
        200 if answered else 404,
        answered,
    )
    assert answered or "'second:loud'" in response.json()["error"]["message"]


def test_an_unload_beside_an_endless_reply_stops_nobody_and_goes_with_its_client(server, uuid):
    server.put(uuid=uuid)
    with forever(server, uuid):
        with server.send("/models/unload", {"model": "first"}):
            for _ in range(3):
                assert server.complete("Hi")["text"] == "ok"
        eventually(lambda: "POST /models/unload 400" in server.log)
    server.chat(uuid, "Hi")
    assert "Unloaded first" not in server.log


def test_a_native_request_names_an_offered_model_and_never_a_path(server):
    assert server.complete("Hi", model="second")["model"] == "second"
    assert server.get("/model", model="second")["adapters"] == ["loud"]
    for name in (str(server.folder / "second.gguf"), "HuggingFaceTB/SmolLM2-135M-Instruct"):
        error = server.http.post("/complete", json={"query": "Hi", "model": name}).json()
        assert (error["error"], error["field"]) == ("invalid_request", "model")


def test_a_model_that_cannot_load_fails_only_its_own_requests(server, uuid):
    server.put(uuid=uuid)
    key = {"Idempotency-Key": uuid}
    body = {"uuid": uuid, "query": "Hi", "model": "broken", "stream": True}
    response = server.http.post("/chat", json=body, headers=key)
    message = "The model 'broken' could not be loaded. Cannot load broken.gguf as a GGUF model."
    assert response.json() == {"error": "model_failed", "message": message}
    assert server.get("/health")["status"] == "ok" and server.chat(uuid, "Hi")["text"] == "ok"
    assert server.said(uuid) == ["Hi", "ok"]


def test_a_load_blocks_neither_health_nor_other_models_and_a_retry_needs_none(server, uuid):
    server.put(uuid=uuid, settings={"model": "second"})
    body = {"uuid": uuid, "query": "Hi", "stream": True}
    request = {"url": "/chat", "json": body, "headers": {"Idempotency-Key": uuid}}
    sessions_models(server, "unload", "second")
    (server.folder / "keep-loading").touch()
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(server.http.post, **request)
        eventually(lambda: states(server)["second"] == "loading")
        assert server.get("/health") and server.complete("Hi")["model"] == "first"
        (server.folder / "keep-loading").unlink()
        *_, reply = events(turn.result())
    sessions_models(server, "unload", "second")
    assert list(events(server.http.post(**request)))[-1] == reply
    assert states(server)["second"] == "unloaded"


def test_an_unload_waits_for_the_running_turn_and_health_wakes_nothing(server, uuid):
    server.put(uuid=uuid)
    running = forever(server, uuid, max_length=40)
    assert server.http.post("/models/unload", json={"model": "first"}).is_success
    assert json.loads(response_on(running).read())["tokens"] == 40
    assert server.get("/health")["context_length"] == server.get("/model")["context_length"]
    assert states(server)["first"] == "unloaded"


def test_sighup_brings_a_new_adapter_and_model_without_losing_a_turn_or_its_cache(server, uuid):
    server.put(uuid=uuid, messages=[{"role": "system", "content": "Be brief. " * 30}])
    running = forever(server, uuid, max_length=40)
    lora = f'"new={server.folder}/first.gguf"'
    assert "changed: 2" in reload(server, lora=lora, more='[models.third]\nmodel = "third"')
    assert response_on(running).status == 200
    assert server.chat(uuid, "Hi")["cached_tokens"] > 300
    assert server.chat(uuid, "Hi", lora="new") and server.chat(uuid, "Hi", model="third")
    for mistake in ({"lora": '"typo=/nowhere"'}, {"more": "[models"}):
        assert "unchanged" in reload(server, **mistake)
        assert server.chat(uuid, "Hi", lora="new")
    (server.folder / "broken.gguf").write_text("GGUF")
    reload(server, lora=lora, first="broken")
    eventually(lambda: "first goes back" in server.log)
    assert server.chat(uuid, "Hi", lora="new")["model"] == "first"
    reload(server)
    assert "third" not in states(server)
    error = server.http.post("/chat", json={"uuid": uuid, "query": "Hi", "lora": "new"}).json()
    assert "no adapter of first: 'new'" in error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_turn_that_waits_for_its_model_can_be_cancelled(server, stream):
    uuid = server.put()["uuid"]
    server.chat(uuid, "Hi", model="second")
    server.http.post("/models/unload", json={"model": "second"}).raise_for_status()
    (server.folder / "keep-loading").touch()
    try:
        body = {"uuid": uuid, "query": "Still there?", "model": "second", "stream": stream}
        with server.send("/chat", body) as connection:
            eventually(lambda: states(server)["second"] == "loading")
            assert server.http.post(f"/sessions/{uuid}/cancel").json()["cancelled"]
            response = response_on(connection)
            last = json.loads(response.read().split(b"data: ")[-1])
    finally:
        (server.folder / "keep-loading").unlink()
    assert (response.status, last["finish_reason"], last["rate"]) == (200, "cancelled", 0)
    assert "Still there?" in server.said(uuid)
