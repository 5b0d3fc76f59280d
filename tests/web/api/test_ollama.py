"""Ollama's API. tests/slow/test_programs.py has its real client, and the oracle."""

import json

import pytest

from sessions.config.settings import Settings
from sessions.web.api.ollama.bodies import ChatBody
from tests.support.embeddings import write_tiny_gguf
from tests.support.openai_client import ADD, RECITING, THOUGHT, TWO_CALLS, user
from tests.support.server import Server, eventually


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    flags = ["--embedding-model", write_tiny_gguf(folder / "bert.gguf"), "--no-cpu-kernels"]
    with Server(folder, *flags, command=RECITING) as server:
        yield server
        assert "A request failed" not in server.log


def post(server, route, **body):
    return server._ok(server.http.post(f"/api/{route}", json={"stream": False} | body))


def streamed(server, route, **body):
    response = server.http.post(f"/api/{route}", json=body)
    assert response.headers["content-type"] == "application/x-ndjson"
    return [*map(json.loads, response.text.splitlines())]


def test_a_chat_streams_by_default_with_its_thought_apart(server):
    *pieces, last = streamed(server, "chat", model="llama3.2", messages=user(THOUGHT))
    whole = post(server, "chat", model="llama3.2", messages=user(THOUGHT))
    assert whole["message"] == {"role": "assistant", "content": "Yes.", "thinking": "Hm."}
    for field in ("content", "thinking"):
        assert "".join(each["message"].get(field, "") for each in pieces) == whole["message"][field]
    assert not any(each["done"] for each in pieces) and last.keys() == whole.keys()
    assert (last["model"], last["done_reason"]) == ("llama3.2", "stop")


def test_a_tool_loop_without_ids_keeps_the_cache(server):
    messages = user(TWO_CALLS)
    reply = post(server, "chat", messages=messages, tools=[ADD])
    calls = [{"function": each["function"]} for each in reply["message"]["tool_calls"]]
    assert calls[1]["function"] == {"index": 1, "name": "add", "arguments": {"a": 3, "b": 4}}
    messages.append(reply["message"] | {"tool_calls": calls})
    messages += [{"role": "tool", "tool_name": "add", "content": text} for text in "37"]
    second = post(server, "chat", messages=messages, tools=[ADD])
    assert second["message"]["content"] == "3"
    assert second["cached_tokens"] >= reply["prompt_eval_count"]


def test_results_find_their_calls_by_name():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "ab"]
    results = [{"role": "tool", "tool_name": name, "content": name} for name in "ba"]
    body = ChatBody.parse(
        {"messages": [{"role": "assistant", "tool_calls": calls}, *results]}, Settings()
    )
    first, again = (body.to_prompt(None, None).messages for _ in range(2))
    ids = [call["id"] for call in first[0].tool_calls]
    assert first == again and [each.tool_call_id for each in first[1:]] == ids[::-1]


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"options": {"num_predict": "2", "num_gpu": 1}}, "He", "length"),
        ({"options": {"num_predict": -2, "stop": ["ll"], "repeat_last_n": 0}}, "He", "stop"),
        ({"format": {"const": "Hello"}}, '"Hello"', "stop"),
        ({"format": "", "think": False, "keep_alive": "1h30m"}, "Hello", "stop"),
    ],
)
def test_options_and_formats(server, fields, text, reason):
    reply = post(server, "generate", prompt="«Hello»", **fields)
    assert (reply["response"], reply["done_reason"]) == (text, reason)


def test_generate_goes_on_from_its_context_or_is_raw(server):
    first = post(server, "generate", prompt="«Héllo»", system="S" * 99)
    second = post(server, "generate", prompt="More", system="S" * 99, context=first["context"])
    assert second["cached_tokens"] >= first["prompt_eval_count"] + len("Héllo")
    raw = post(server, "generate", prompt="USER: Hi\nASSISTANT:", raw=True, logprobs=True)
    assert (raw["prompt_eval_count"], "context" in raw) == (19, False)
    assert [each["token"] for each in raw["logprobs"]] == ["o", "k"]


def test_a_long_history_loses_its_oldest_messages_in_large_steps(server):
    messages, replies = [{"role": "system", "content": "Be brief."}], []
    for number in range(90):
        messages += user(f"Line {number} " + "." * 40)
        replies.append(post(server, "chat", messages=messages, options={"num_ctx": 2048}))
        messages.append(replies[-1]["message"])
    assert max(each["prompt_eval_count"] for each in replies) <= 1536
    misses = [each for each in replies if each["prompt_eval_count"] - each["cached_tokens"] > 100]
    assert replies[-1]["dropped_messages"] > 100 and len(misses) <= 10
    long = post(server, "chat", messages=[*messages, *user("." * 3000)], options={"num_ctx": 2048})
    assert long["dropped_messages"] and long["message"]["content"] == "ok"


def test_keep_alive_loads_and_unloads(server):
    def loaded():
        return [each["name"] for each in server.get("/api/ps")["models"]]

    assert post(server, "chat", keep_alive=0)["done_reason"] == "unload"
    assert "scripted:latest" not in loaded()
    assert post(server, "generate", keep_alive=-1)["done_reason"] == "load"
    assert "scripted:latest" in loaded()
    assert post(server, "generate", prompt="Hi", keep_alive="50ms")["response"] == "ok"
    eventually(lambda: "scripted:latest" not in loaded(), 20)


def test_models_bots_and_embeddings(server):
    server.http.put("/bots/Mira", json={"system": "You keep the inn."})
    names = [each["name"] for each in server.get("/api/tags")["models"]]
    assert names == ["scripted:latest", "loud:latest", "bert:latest", "Mira:latest"]
    capabilities = [post(server, "show", model=name)["capabilities"] for name in names]
    assert capabilities[2:] == [["embedding"], ["completion", "tools"]]
    sizes = [
        post(server, "generate", model=n, prompt="Hi")["prompt_eval_count"] for n in names[::3]
    ]
    assert sizes[1] > sizes[0] + 17
    assert post(server, "generate", model="loud:latest", prompt="«hi»")["response"] == "HI"
    texts = ["a cat", "b " * 500]
    vectors = post(server, "embed", model="nomic-embed-text", input=texts)["embeddings"]
    assert post(server, "embeddings", prompt=texts[0])["embedding"] == pytest.approx(
        vectors[0], abs=1e-4
    )
    assert post(server, "pull", model="scripted:latest") == {"status": "success"}


@pytest.mark.parametrize(
    ("route", "body", "problem"),
    [
        ("POST /api/pull", {"model": "hf.co/a/b:Q8_0"}, "sessions models pull hf.co/a/b:Q8_0"),
        ("POST /api/create", {"model": "a; rm"}, "sessions bots put 'a; rm' --system"),
        ("DELETE /api/delete", {"model": "a:latest"}, "sessions models rm a"),
        ("POST /api/generate", {"prompt": "Hi", "context": [1, 9999]}, "context is not from"),
        ("POST /api/generate", {"prompt": "Hi", "keep_alive": "soon"}, "keep_alive should be"),
        ("POST /api/generate", {"prompt": "Hi", "format": "yaml"}, "format "),
        ("POST /api/generate", {"prompt": "Hi", "options": {"top_p": 2}}, "options.top_p"),
        ("POST /api/embed", {"input": "b " * 500, "truncate": False}, "tokens"),
        ("POST /api/push", {}, "no such route"),
    ],
)
def test_an_error_is_one_string(server, route, body, problem):
    response = server.http.request(*route.split(), json=body)
    assert response.status_code in (400, 404) and problem in response.json()["error"]


def test_a_failure_ends_a_stream(server):
    *pieces, last = streamed(server, "generate", prompt="FAIL")
    assert pieces and "Generation failed" in last["error"]
