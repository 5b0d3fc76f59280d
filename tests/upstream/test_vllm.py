"""The whole service in front of a stand-in for vLLM, which also plays every kind of failure."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from uuid import uuid4

import pytest
from click.testing import CliRunner

from sessions.backends.loader import load_tokenizer
from sessions.cli import main
from sessions.config.loading import load_settings
from sessions.errors import Busy, RetryableStartError, StartError
from sessions.service import build_service
from sessions.upstream.engine import UpstreamEngine
from tests.support.engine import result, submit
from tests.support.server import SCRIPTED, Server, events, eventually, free_port, response_on
from tests.support.tiny import build_tokenizer
from tests.support.vllm import Vllm

KEY, REPLY = "upstream-secret", "Hello there, friend."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


@pytest.fixture(scope="module")
def tokenizer_only(tmp_path_factory, checkpoint):
    folder = tmp_path_factory.mktemp("model")
    for file in checkpoint.glob("*.json"):
        shutil.copy(file, folder)
    return folder


@pytest.fixture(scope="module")
def shared_vllm(tokenizer_only):
    with Vllm(tokenizer_only, KEY) as vllm:
        yield vllm


@pytest.fixture
def vllm(shared_vllm):
    shared_vllm.reset()
    return shared_vllm


@pytest.fixture(scope="module")
def start(tmp_path_factory, tokenizer_only, shared_vllm):
    given = ["-m", tokenizer_only, "--upstream", f"{shared_vllm.url}/v1/", "--upstream-key", KEY]
    return lambda *flags: Server(tmp_path_factory.mktemp("data"), *given, *flags)


@pytest.fixture(scope="module")
def server(start):
    with start("--no-prefetch", "--upstream-retry", 0.5) as server:
        yield server


@pytest.fixture
def uuid(server):
    return server.put(uuid=str(uuid4()), messages=[])["uuid"]


def test_the_prompt_is_sent_as_our_token_ids(server, vllm, uuid, reference_tokenizer):
    reply = server.chat(uuid, "Hi 1234")
    expected = reference_tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi 1234"}], add_generation_prompt=True
    )
    assert vllm.seen[0]["prompt"] == expected["input_ids"]
    assert (reply["type"], reply["finish_reason"], reply["cached_tokens"]) == ("upstream", "eos", 3)
    assert server.said(uuid) == ["Hi 1234", REPLY]
    assert server.get("/model")["adapters"] == ["pirate"]
    assert server.get("/health")["context_length"] == 512


def test_no_runtime_is_loaded(server):
    with open(f"/proc/{server.worker_pid}/maps") as maps:  # noqa: PTH123
        assert not [line for line in maps if "libtorch" in line or "libllama" in line]


@pytest.mark.parametrize(
    "fields, sent",
    [
        ({}, {"model": "base", "temperature": 0.5, "top_k": 40, "repetition_penalty": 1}),
        ({"lora": "pirate", "seed": 7}, {"model": "pirate", "seed": 7}),
        ({"top_p": 0, "top_k": -1, "min_p": 0.1}, {"top_p": 1, "top_k": 0, "min_p": 0.1}),
        ({"samplers": ["top_k"]}, {"temperature": 1, "top_p": 1, "repetition_penalty": 1}),
        ({"logit_bias": {"5": False, "6": 2}}, {"logit_bias": {"5": -100, "6": 2}}),
        ({"ignore_eos": True}, {"logit_bias": {"2": -100}}),
        ({"max_length": 0}, {"max_tokens": 511}),
        ({"regex": "H.*"}, {"structured_outputs": {"regex": "H.*"}}),
        ({"choices": ["a", "b"]}, {"structured_outputs": {"choice": ["a", "b"]}}),
        ({"grammar": '\ufeffroot ::= "a"'}, {"structured_outputs": {"grammar": 'root ::= "a"'}}),
        ({"json_schema": CITY}, {"structured_outputs": {"json": CITY}}),
    ],
)
def test_fields_are_passed_on(server, vllm, fields, sent):
    server.complete("Hi", **fields)
    assert {name: vllm.seen[0][name] for name in sent} == sent


@pytest.mark.parametrize(
    "field, value",
    {
        **{"typical": 0.5, "tfs_z": 0.5, "top_a": 0.5, "top_n_sigma": 1, "mirostat": 2, "skew": 1},
        **{"dry_multiplier": 1, "xtc_probability": 1, "dynatemp_range": 1, "temperature": 3},
        **{"repetition_range": 8, "token_healing": True, "presence_penalty": -3},
        "samplers": ["top_p", "temperature"],
    }.items(),
)
def test_what_it_cannot_do_is_refused_by_name(server, vllm, field, value):
    body = {"query": "Hi", "stream": True, "repetition_penalty": 1.1, field: value}
    response = server.http.post("/complete", json=body)
    assert response.status_code == 400
    assert (response.json()["error"], response.json()["field"]) == ("unsupported", field)
    assert not vllm.seen


def test_its_own_refusal_reaches_the_caller(server, vllm):
    response = server.http.post("/complete", json={"query": "Hi", "logprobs": 21})
    assert response.status_code == 400 and "logprobs" in response.json()["message"]


def test_too_many_logprobs_are_refused_before_the_upstream_is_asked(server, vllm):
    body = {"query": "Hi", "logprobs": 128, "n": 16, "max_length": 1000}
    response = server.http.post("/complete", json=body)
    assert "the limit is 1000000" in response.json()["message"] and not vllm.seen


def test_llama_servers_api_works_with_its_defaults(server, vllm):
    assert server.http.post("/completion", json={"prompt": "Hi"}).json()["content"] == REPLY


@pytest.mark.parametrize(
    "fields, text, reason",
    [
        ({"stop": ["e, f"]}, "Hello ther", "stop"),
        ({"stop": ["ere", *"12345"]}, "Hello th", "stop"),
        ({"stop_regex": "t.e"}, "Hello ", "stop"),
        ({"max_length": 2}, "Hello there", "length"),
    ],
)
def test_replies_end_as_they_do_locally(server, vllm, fields, text, reason):
    reply = server.complete("Hi", **fields)
    assert (reply["text"], reply["finish_reason"]) == (text, reason)


def test_logprobs_with_and_without_the_prompts(server, vllm):
    scores = server.complete("Hi you", max_length=2, logprobs=2, echo=True)["logprobs"]
    assert [each["token"] for each in scores] == ["Hi", " you", "Hello", " there"]
    assert [each["logprob"] for each in scores] == [None, -5, -5, -5]
    assert [(each["id"], each["logprob"]) for each in scores[-1]["top"]] == [(1, -0.1), (2, -0.2)]
    assert server.complete("Hi you", max_length=2, logprobs=2)["logprobs"] == scores[2:]


@pytest.mark.parametrize("bias, asked", [({}, 2), ({"7": 100}, 20)])
def test_guidance_with_logprobs_is_sent_as_greedy(server, vllm, bias, asked):
    body = {"prompt": "Hi", "max_tokens": 1, "temperature": 0, "logprobs": 2, "logit_bias": bias}
    reply = server.http.post("/api/v1/call", json=body).raise_for_status().json()
    [top] = reply["choices"][0]["text"]["choices"][0]["logprobs"]["top_logprobs"]
    assert (vllm.seen[0]["temperature"], vllm.seen[0]["logprobs"]) == (0, asked)
    assert list(top.values()) == pytest.approx([0, -99.4] if bias else [-0.1, -0.2])


def test_each_of_n_completions_has_a_seed_of_its_own(server, vllm):
    server.complete("Hi", n=3, seed=-(2**63))
    assert len({each["seed"] for each in vllm.seen}) == 3


def test_a_tool_is_called(server, vllm, uuid):
    tools = [{"type": "function", "function": {"name": n, "parameters": CITY}} for n in "ab"]
    server.put(uuid=uuid, messages=[], tools=tools)
    (call,) = server.chat(uuid, "Weather?", tool_choice="required")["tool_calls"]
    assert call["function"] == {"name": "a", "arguments": '{"city": "Oslo"}'}
    assert vllm.seen[1]["structured_outputs"] == {"json": CITY | {"additionalProperties": False}}


def test_a_conversation_has_one_opaque_id(server, vllm, uuid):
    other = server.put(uuid=str(uuid4()), messages=[])["uuid"]
    for each in (uuid, uuid, other):
        server.chat(each, "Hi")
    server.complete("Hi")
    first, again, second, none = (each["headers"]["X-Session-ID"] for each in vllm.seen)
    assert first == again != second and none is None and uuid not in first


@pytest.mark.parametrize(
    "fault", [429, 500, 503, (0, "drop"), (0, "abort"), (0, "error"), (1, "drop")], ids=str
)
def test_a_failure_before_the_first_text_is_retried(server, vllm, uuid, fault):
    vllm.faults = [fault]
    reply = server.chat(uuid, "Hi", stop="Hello you")  # Which holds the first token back.
    assert (reply["tokens"], len(vllm.seen), server.said(uuid)) == (6, 2, ["Hi", REPLY])


@pytest.mark.parametrize("fault", ["drop", "abort", "error", "garbage"])
def test_a_later_failure_stores_nothing(server, vllm, uuid, fault):
    vllm.faults = [(2, fault)] * 2
    response = server.http.post("/chat", json={"uuid": uuid, "query": "Hi"})
    assert (response.status_code, response.json()["error"]) == (502, "upstream_failed")
    *deltas, last = events(
        server.http.post("/chat", json={"uuid": uuid, "query": "Hi", "stream": True})
    )
    assert (len(deltas), last["error"]) == (2, "upstream_failed")
    assert (len(vllm.seen), server.said(uuid)) == (2, [])


def test_retries_come_to_an_end(server, vllm, uuid):
    vllm.faults = [503] * 100
    response = server.http.post("/chat", json={"uuid": uuid, "query": "Hi"})
    assert response.status_code == 502 and "503" in response.json()["message"]
    assert server.said(uuid) == [] and KEY not in server.log


@pytest.mark.parametrize("fault", ["hang", (2, "hang")], ids=str)
def test_a_client_that_leaves_cancels_upstream(server, vllm, uuid, fault):
    vllm.faults = [fault]
    with server.send("/chat", {"uuid": uuid, "query": "Hi"}):
        eventually(lambda: vllm.seen)
        assert "sessions_generating 1.0" in server.http.get("/metrics").text
    eventually(lambda: vllm.left, 10)
    server.chat(uuid, "Again")
    assert server.said(uuid) == ["Again", REPLY]


def test_a_cancelled_turn_is_kept_as_far_as_it_got(server, vllm, uuid):
    vllm.faults = [(2, "hang")]
    with server.send("/chat", {"uuid": uuid, "query": "Hi", "stream": True}) as connection:
        next(line for line in response_on(connection) if b"there" in line)
        server.http.post(f"/sessions/{uuid}/cancel").raise_for_status()
    assert server.said(uuid) == ["Hi", "Hello there"]


def test_health_follows_the_upstream_which_must_come_back_the_same(server, vllm):
    vllm.health = 503
    eventually(lambda: server.http.get("/health").status_code == 503, 20)
    vllm.context, vllm.health = 256, 200
    response = server.http.post("/complete", json={"query": "Hi"})
    assert response.status_code == 502 and "holds 256 tokens" in response.json()["message"]
    vllm.context = 512
    eventually(lambda: server.http.get("/health").status_code == 200, 20)


def test_silence_times_out_and_stopping_lets_a_turn_finish(start, vllm):
    with start("--no-prefetch", "--upstream-timeout", 1) as server, ThreadPoolExecutor() as pool:
        vllm.faults = [(1, "ping"), "hang"]
        response = server.http.post("/complete", json={"query": "Hi"})
        assert response.status_code == 502 and "silent for 1 s" in response.json()["message"]
        reply = pool.submit(server.complete, "Hi")
        eventually(lambda: len(vllm.seen) == 2)
        assert server.stop(signal.SIGTERM) == 0
        assert reply.result()["text"] == REPLY


def test_prefetch_warms_the_same_replica_and_gives_way(start, vllm):
    with start(
        "--upstream-header",
        "X-Route",
        "--api-key",
        "a=one-long-enough",
        "--api-key",
        "b=two-long-enough",
    ) as server:
        server.http.headers["Authorization"] = "Bearer one-long-enough"
        vllm.faults = ["hang"]
        server.put(uuid="u", messages=[{"role": "system", "content": "You are a pirate."}])
        eventually(lambda: vllm.seen)
        server.http.headers["Authorization"] = "Bearer two-long-enough"
        server.complete("Hi")
        eventually(lambda: vllm.left and len(vllm.seen) == 3, 10)
        server.http.headers["Authorization"] = "Bearer one-long-enough"
        server.chat("u", "Hi")
        _, foreign, ahead, turn = vllm.seen[:4]
    assert ahead["max_tokens"] == 1 and ahead["prompt"] == turn["prompt"][: len(ahead["prompt"])]
    assert ahead["headers"]["X-Route"] == turn["headers"]["X-Route"] != None  # noqa: E711
    assert ahead["cache_salt"] == turn["cache_salt"] != foreign["cache_salt"]


def test_an_idle_engine_takes_only_continuations_between_stop_and_close(tokenizer_only, vllm):
    given = {"model": str(tokenizer_only), "upstream": vllm.url, "upstream_key": KEY}
    settings = load_settings(given, environ={})
    with closing(UpstreamEngine(load_tokenizer(settings), settings)) as engine:
        engine.stop(grace_seconds=600)
        assert not engine.wait(0.2)
        with pytest.raises(Busy):
            submit(engine)
        assert result(submit(engine, continuation=True)).text == REPLY
    with pytest.raises(Busy):
        submit(engine, continuation=True)


@pytest.fixture
def refusal(tmp_path, tokenizer_only, vllm):
    def refusal(**flags):
        given = {"model": str(tokenizer_only), "upstream": vllm.url, "upstream_key": KEY}
        with pytest.raises(StartError) as raised:
            build_service(load_settings(given | {"data_dir": tmp_path} | flags, environ={})).close()
        assert "secret" not in str(raised.value)
        return raised.value

    return refusal


@pytest.mark.parametrize(
    "flags, words",
    [
        ({"length": 1024}, "holds 512 tokens"),
        ({"upstream_key": "wrong-secret"}, "--upstream-key"),
        ({"upstream_key": "two secrets"}, "one key"),
        ({"upstream": "http://me:secret@127.0.0.1:1"}, "should be a URL"),
        ({"upstream": "127.0.0.1:port"}, "should be a URL"),
        ({"upstream": "", "upstream_command": "vllm serve"}, "needs --upstream"),
        ({"upstream_command": "vllm 'secret"}, "no closing quotation"),
        ({"upstream_header": "X Y"}, "header's name"),
        ({"lora": ["x"]}, "Leave out --lora"),
    ],
)
def test_a_wrong_setting_stops_the_start(refusal, flags, words):
    assert words in str(refusal(**flags))


def test_another_tokenizer_stops_the_start(refusal, tmp_path):
    build_tokenizer(tmp_path / "other")
    (tmp_path / "other/config.json").write_text(json.dumps({"vocab_size": 50_000}))
    assert "not those of --model" in str(refusal(model=str(tmp_path / "other")))


def test_an_upstream_that_is_not_there_may_yet_come(refusal):
    error = refusal(upstream=f"127.0.0.1:{free_port()}", upstream_retry=0)
    assert isinstance(error, RetryableStartError) and "cannot be reached" in str(error)


@pytest.mark.parametrize(
    "command, words", [("false", "status 1"), ("no-such-program", "no program")]
)
def test_a_command_that_fails_stops_the_start(refusal, command, words):
    assert words in str(refusal(upstream=f"127.0.0.1:{free_port()}", upstream_command=command))


def test_a_unit_holds_the_key_only_as_a_credential(tmp_path):
    (file := tmp_path / "upstream-key").write_text(KEY)
    install = [
        "service",
        "install",
        "--user",
        "--unit-dir",
        tmp_path,
        "--upstream",
        "127.0.0.1:8000",
    ]
    refused = CliRunner().invoke(main, [*map(str, install), "--upstream-key", KEY])
    assert "--upstream-key-file" in refused.output
    CliRunner().invoke(main, list(map(str, [*install, "--upstream-key-file", file])))
    unit = (tmp_path / "sessions.service").read_text()
    assert f"LoadCredential=upstream-key:{file}" in unit and "--upstream-key" not in unit
    environ = {"CREDENTIALS_DIRECTORY": str(tmp_path), "SESSIONS_UPSTREAM": "127.0.0.1:8000"}
    assert load_settings(environ=environ).upstream_key == KEY


def test_kv_cache_files_of_a_local_run_are_deleted(tmp_path, tokenizer_only, vllm):
    with Server(tmp_path, command=SCRIPTED) as local:
        local.put(uuid="a")
        local.chat("a", "Hi")
    assert list(tmp_path.glob("cache/state/*/*"))
    with Server(tmp_path, "-m", tokenizer_only, "--upstream", vllm.url, "--upstream-key", KEY):
        assert not list(tmp_path.glob("cache/state/*/*"))
