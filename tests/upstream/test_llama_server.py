"""In front of a real llama-server, which, called directly, is also the oracle."""

import json
import math
import shlex
import signal

import psutil
import pytest
from openai import OpenAI

from sessions.backends.convert import adapter_to_gguf, checkpoint_to_gguf
from sessions.upstream.llama_server import _recover_tokens
from tests.support.llama_server import LlamaServer, program
from tests.support.restarts import LETTERS, hold_conversations_through_kills
from tests.support.scripted import ByteTokenizer
from tests.support.server import Server, events, eventually, free_port
from tests.support.tiny import build_adapter, build_model

GREEDY = {"temperature": 0, "repetition_penalty": 1}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}


@pytest.fixture(scope="module")
def llama(tmp_path_factory, gguf_file):
    with LlamaServer(tmp_path_factory.mktemp("llama"), gguf_file, slots=2) as llama:
        yield llama


@pytest.fixture(scope="module")
def server(tmp_path_factory, llama, checkpoint):
    flags = "-m", checkpoint, "--upstream", f"127.0.0.1:{llama.port}"
    with Server(tmp_path_factory.mktemp("data"), *flags) as server:
        yield server


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A GGUF model, and an adapter for it."""
    folder = tmp_path_factory.mktemp("tiny")
    model = checkpoint_to_gguf(build_model(folder / "model"), folder, "f16")
    adapter = adapter_to_gguf(build_adapter(folder / "model", folder / "lora"), model, folder)
    return model, adapter.rename(folder / "pirate.gguf")


def direct(llama, prompt, **fields):
    body = {"prompt": prompt, "return_tokens": True, **fields}
    return llama.http.post("/completion", json=body).raise_for_status().json()


def test_sampling_is_passed_on_in_its_order(server, llama):
    order = ["top_k", "penalties", "typ_p", "min_p", "temperature"]
    same = {"seed": 5, "temperature": 1.4, "top_k": 30, "min_p": 0.02, "samplers": order}
    same |= {"typical_p": 0.9, "logit_bias": [[260, False]]}
    direct(llama, "Once upon a time", n_predict=1)  # Both then start from the same cache.
    theirs = direct(llama, "Once upon a time", n_predict=12, repeat_penalty=1.15, **same)
    ours = server.complete("Once upon a time", max_length=12, repetition_penalty=1.15, **same)
    assert (ours["text"], ours["tokens"], ours["finish_reason"]) == (
        theirs["content"],
        12,
        "length",
    )


def test_a_thought_has_its_budget_and_a_reply_can_be_continued(server):
    server.put(uuid="thinks", settings={"reasoning": "separate", "ignore_eos": True, **GREEDY})
    reply = server.chat("thinks", "Hi", reply_prefix="<think>Well,", think_budget=3, max_length=6)
    assert reply["reasoning"].startswith("Well,") and reply["text"] and reply["tokens"] == 6
    more = server.http.post("/sessions/thinks/continue", json={"max_length": 3}).json()
    assert more["text"] and more["content"] == reply["text"] + more["text"]


def test_characters_of_several_tokens_arrive_whole(server, llama):
    text = "🦩 é鬱\u0e4d🙂!"
    grammar = f'root ::= "{text}"'
    theirs = direct(llama, "Look:", grammar=grammar, temperature=0)
    body = {"query": "Look:", "grammar": grammar, "stream": True, **GREEDY}
    *deltas, last = events(server.http.post("/complete", json=body))
    assert "".join(each["delta"] for each in deltas) == last["text"] == text
    assert last["tokens"] == len(theirs["tokens"]) > len(deltas) + 1
    asked = {"prompt": "Look:", "grammar": grammar, "temperature": 0}
    assert direct(server, **asked)["tokens"] == theirs["tokens"]
    assert server.complete("Look:", grammar=grammar, stop="🙂")["text"] == text[:-2]


@pytest.mark.parametrize(
    "content, left_out, last, expected",
    [("é", 1, 0xA9, "é"), ("\ufffd", 2, 0xBD, "\ufffd"), ("\ufffda", 1, ord("a"), "a")],
)
def test_only_bytes_that_were_no_character_are_dropped(content, left_out, last, expected):
    assert bytes(_recover_tokens(content, left_out, last, ByteTokenizer())).decode() == expected


def test_logprobs_are_the_upstreams(server, llama):
    direct(llama, "The capital of France is", n_predict=1)
    theirs = direct(llama, "The capital of France is", n_predict=3, n_probs=2, temperature=0)
    ours = server.complete("The capital of France is", max_length=3, logprobs=2, **GREEDY)
    for our, their in zip(ours["logprobs"], theirs["completion_probabilities"], strict=True):
        assert math.isclose(our["logprob"], their["logprob"], abs_tol=0.05)
        assert [each["id"] for each in our["top"]] == [each["id"] for each in their["top_logprobs"]]
    after = direct(server, "Hi", n_predict=1, n_probs=2, post_sampling_probs=True, top_k=1)
    assert after["completion_probabilities"][0]["prob"] == 1


def guidance(server, prompt, **fields):
    response = server.http.post("/api/v1/call", json={"prompt": prompt, **fields})
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]["choices"][0]


def test_guidance_with_logprobs_is_greedy(server):
    choice = guidance(server, "My favourite", max_tokens=4, temperature=0, logprobs=5)
    tops = choice["logprobs"]["top_logprobs"]
    assert [len(top) for top in tops] == [5] * 4
    assert choice["text"] == "".join(max(top, key=top.get) for top in tops)


def test_guidance_selects_by_the_biased_logprobs(server, llama, reference_tokenizer):
    prompt = "The capital of Italy is"
    ids = [reference_tokenizer.encode(option)[0] for option in (" Milan", " Rome", " Venice")]
    neutral = {"samplers": ["top_k"], "top_k": 3, "n_probs": 3, "post_sampling_probs": True}
    direct(llama, prompt, n_predict=1)
    theirs = direct(llama, prompt, n_predict=1, logit_bias=[[id, 100] for id in ids], **neutral)
    top = theirs["completion_probabilities"][0]["top_probs"]
    expected = {each["token"]: math.log(each["prob"]) for each in top}
    choice = guidance(server, prompt, max_tokens=1, logit_bias=dict.fromkeys(ids, 100), logprobs=3)
    assert choice["text"] == " Rome"
    assert choice["logprobs"]["top_logprobs"] == [pytest.approx(expected, abs=0.05)]


def test_constraints_hold(server):
    choices = ['say "\\n"\n', "naïve\t[x]"]
    assert server.complete("Pick:", choices=choices)["text"] in choices
    assert json.loads(server.complete("Where?", json_schema=CITY)["text"])["city"] in (
        "Oslo",
        "Rome",
    )


@pytest.mark.parametrize(
    "field, fields",
    [
        *((name, {name: 0.5}) for name in ("tfs_z", "top_a", "skew")),
        ("regex", {"regex": "a+"}),
        ("token_healing", {"token_healing": True}),
        ("echo", {"echo": True, "logprobs": 1}),
        ("ignore_eos", {"ignore_eos": True, "choices": ["a"]}),
        ("grammar", {"grammar": 'start: "Lark"'}),
        ("json_schema", {"json_schema": {"properties": {"a": {"type": "number", "minimum": 1}}}}),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(server, field, fields):
    response = server.http.post("/complete", json={"query": "Hi", **fields})
    assert response.status_code == 400
    assert (response.json()["error"], response.json()["field"]) == ("unsupported", field)


def test_a_tool_is_called(server):
    names = ("weather", "clock")
    tools = [{"type": "function", "function": {"name": n, "parameters": CITY}} for n in names]
    server.put(uuid="tools", messages=[], tools=tools)
    reply = server.chat("tools", "Weather in Oslo?", tool_choice="required", **GREEDY)
    call = reply["tool_calls"][0]["function"]
    assert call["name"] in names and json.loads(call["arguments"])["city"] in ("Oslo", "Rome")


def test_a_reply_that_may_call_no_tool_is_generated_again_without_markup(server):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    exchange = [
        {"role": "user", "content": "Weather in Oslo?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    server.put(uuid="no tools", messages=exchange * 3, tools=tools)
    fields = GREEDY | {"max_length": 16, "repetition_penalty": 1}
    assert server.chat("no tools", "Weather in Oslo?", **fields | {"max_length": 60})["tool_calls"]
    reply = server.http.post("/sessions/no tools/regenerate", json=fields | {"tool_choice": "none"})
    assert reply.json()["text"].strip() and "<tool" not in reply.json()["text"]


def test_the_openai_package_works_through_it(server):
    client = OpenAI(base_url=f"{server.http.base_url}/v1", api_key="-", max_retries=0)
    asked = {"model": server.get("/health")["model"], "max_tokens": 24, "temperature": 0}
    asked["messages"] = [{"role": "user", "content": "Say hello."}]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    with client:
        several = client.chat.completions.create(**asked | {"max_tokens": 3}, n=3, logprobs=True)
        assert [len(each.logprobs.content) for each in several.choices] == [3, 3, 3]
        (free,) = client.chat.completions.create(**asked, tools=tools).choices
        assert free.message.content or free.message.tool_calls


def is_idle(llama):
    return not any(slot["is_processing"] for slot in llama.get("/slots"))


def test_a_stop_frees_the_slot_for_the_next_request(server):
    prompt = "Counting, as anyone can, and without ever leaving a number out: 1, 2, 3,"
    for _ in range(3):
        reply = server.complete(prompt, stop=",", max_length=0, **GREEDY)
        prompt += reply["text"] + ","
    assert prompt.endswith("6,") and reply["cached_tokens"] >= reply["prompt_tokens"] - 1


def test_prefetch_warms_its_cache(server, llama):
    def last_task():
        return max(slot.get("id_task", 0) for slot in llama.get("/slots"))

    before = last_task()
    server.put(uuid="warm", messages=[{"role": "system", "content": "Ahoy, matey! " * 15}])
    eventually(lambda: last_task() > before and is_idle(llama), 30)
    reply = server.chat("warm", "Hi", max_length=1)
    assert reply["prompt_tokens"] - reply["cached_tokens"] < 10 < reply["cached_tokens"]


def test_a_client_that_leaves_frees_its_slot(server, llama):
    body = {"query": "Once", "max_length": 0, "ignore_eos": True}

    def decoded():
        slots = [slot for slot in llama.get("/slots") if slot.get("params", {}).get("ignore_eos")]
        return max((slot["next_token"][0]["n_decoded"] for slot in slots), default=0)

    with server.send("/complete", body):
        eventually(lambda: decoded() > 1)
    eventually(lambda: is_idle(llama))
    assert decoded() < 400


def started_with(tmp_path, tiny, *flags):
    port, (model, adapter) = free_port(), tiny
    command = [program(), "-m", model, "--lora", adapter, "--port", port, "-t", 1, "-c", 512]
    # Through a shell, so that the server is a child of the child, as vLLM's workers are.
    line = shlex.join(["sh", "-c", shlex.join(map(str, command)) + "; true"])
    upstream = "--upstream", f"127.0.0.1:{port}", "--upstream-command", line
    return Server(tmp_path, "-m", model, *upstream, *flags), port


def are_gone(processes):
    return not any(each.is_running() and each.status() != "zombie" for each in processes)


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL", "the child dies"])
def test_the_child_and_the_service_end_together(tmp_path, tiny, ending):
    server, _ = started_with(tmp_path, tiny)
    with server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert "llama-server" in family[-1].name()
        if ending == "the child dies":
            family[-1].kill()
            assert server.process.wait(60) == 3 and "--upstream-command has ended" in server.log
        else:
            server.stop(getattr(signal, ending))
        eventually(lambda: are_gone(family), 30)


def test_the_child_gets_the_key_and_its_adapters_have_names(tmp_path, tiny):
    (tmp_path / "key").write_text("\ufeffupstream-secret\r\n")
    server, port = started_with(tmp_path, tiny, "--upstream-key-file", tmp_path / "key")
    with server:
        url, same = f"http://127.0.0.1:{port}/completion", {"temperature": 0, "grammar": LETTERS}
        assert server.http.post(url, json={"prompt": "a"}).status_code == 401
        texts = []
        for name, scale in (("", 0), ("pirate", 1)):
            body = {"prompt": "a", "n_predict": 8, "lora": [{"id": 0, "scale": scale}], **same}
            headers = {"Authorization": "Bearer upstream-secret", "Connection": "close"}
            theirs = server.http.post(url, json=body, headers=headers).json()
            ours = server.complete("a", max_length=8, lora=name, repetition_penalty=1, **same)
            texts.append(ours["text"])
            assert texts[-1] == theirs["content"]
        assert texts[0] != texts[1] and "upstream-secret" not in server.log


def test_no_turn_is_lost_or_doubled_when_it_is_killed(tmp_path, tiny):
    hold_conversations_through_kills(tmp_path, tiny[0], bots=4, kills=2)


def test_a_calls_arguments_are_valid_whatever_their_order(server):
    span = {"type": "object", "properties": {"to": {"enum": [2]}, "fro": {"enum": [1]}}}
    tool = {"name": "read", "parameters": span | {"required": ["to", "fro"]}}
    server.put(uuid="order", tools=[{"type": "function", "function": tool}])
    reply = server.chat("order", "Read fro 1 to 2.", tool_choice="required", temperature=0)
    assert json.loads(reply["tool_calls"][0]["function"]["arguments"]) == {"fro": 1, "to": 2}


def test_the_default_penalty_is_off_and_refused_if_asked_for(server):
    assert server.get("/model")["defaults"]["self_repeat_penalty"] == 0
    server.put(uuid="penalty")
    body = {"uuid": "penalty", "query": "Hi", "self_repeat_penalty": 1}
    assert server.http.post("/chat", json=body).json()["field"] == "self_repeat_penalty"
