"""What a model's files recommend, on each back end and API."""

import json

import pytest

from sessions.backends.convert import checkpoint_to_gguf
from sessions.backends.llama_cpp.tokenizer import LlamaTokenizer
from sessions.backends.loader import checkpoint_tokenizer
from sessions.errors import StartError
from tests.support.server import Server
from tests.support.tiny import CHATML, build_model, edit_json

pytestmark = pytest.mark.slow

RECOMMENDED = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "repetition_penalty": 1.05}
ALLOWED = [70, 71]
TOOL_USE = "Tools: {{ tools | tojson }}" + CHATML
PING = {"type": "function", "function": {"name": "ping"}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = build_model(tmp_path_factory.mktemp("model"))
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    suppressed = [token for token in range(size + 5) if token not in ALLOWED]
    stated = RECOMMENDED | {"min_p": 7, "mirostat": None, "suppress_tokens": suppressed}
    edit_json(folder / "generation_config.json", **stated)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(TOOL_USE)
    return folder


@pytest.fixture(scope="module", params=["llama.cpp", "transformers"])
def server(request, model, tmp_path_factory, cache_dir):
    flags = [
        "-m",
        model,
        "--backend",
        request.param,
        "--cache-dir",
        cache_dir,
        "--prefill-chunk",
        64,
    ]
    flags += ["--generation", '{"top_p": 0.7, "max_length": 30, "stream": true}']
    with Server(tmp_path_factory.mktemp("data"), *flags) as server:
        yield server


def test_a_checkpoint_and_its_gguf_file_state_the_same(model, tmp_path):
    original = checkpoint_tokenizer(model)
    converted = LlamaTokenizer(checkpoint_to_gguf(model, tmp_path, "f16"))
    for tokenizer in (original, converted):
        assert tokenizer.recommended == pytest.approx(RECOMMENDED | {"min_p": 7})
        assert sorted({*range(len(tokenizer))} - tokenizer.suppressed) == ALLOWED
        assert tokenizer.tool_template == TOOL_USE


def test_a_malformed_list_of_tokens_is_named(tmp_path):
    edit_json(build_model(tmp_path) / "generation_config.json", suppress_tokens="all")
    with pytest.raises(StartError, match="suppress_tokens"):
        checkpoint_tokenizer(tmp_path)


def test_get_model_says_where_each_default_is_from(server):
    about = server.get("/model")
    shown = {name: (about["defaults"][name], about["sources"][name]) for name in about["defaults"]}
    assert shown["top_p"] == (0.7, "server")
    assert shown["temperature"] == (0.6, "model") and shown["repetition_penalty"] == (1.05, "model")
    assert shown["min_p"] == (0, "built-in")  # The model's is out of range.


@pytest.mark.parametrize("path", ["/chat", "/v1/responses"])
def test_the_order_is_request_conversation_server_model_and_ours(server, path):
    server.put(uuid="a", settings={"top_k": 5, "min_p": 0.1})
    body = {"uuid": "a", "query": "Hi"} if path == "/chat" else {"conversation": "a", "input": "Hi"}
    server.http.post(path, json=body | {"min_p": 0.2}).raise_for_status()
    params = server.get("/sessions/a")["messages"][-1]["provenance"]["params"]
    expected = {"min_p": 0.2, "top_k": 5, "top_p": 0.7, "max_length": 30, "temperature": 0.6}
    assert {name: params[name] for name in expected} == expected


def test_a_callers_penalty_replaces_the_default_one(server):
    server.put(uuid="b", settings={"stream": False})
    server.chat("b", "Hi", repetition_penalty=1.2)
    params = server.get("/sessions/b")["messages"][-1]["provenance"]["params"]
    assert (params["repetition_penalty"], params["self_repeat_penalty"]) == (1.2, 0)


def test_the_servers_settings_hold_on_v1_but_do_not_make_it_stream(server):
    body = {"messages": [{"role": "system", "content": "Hi"}]}
    assert (
        server.http.post("/v1/chat/completions", json=body).json()["usage"]["completion_tokens"]
        == 30
    )


def test_suppressed_tokens_are_never_sampled(server):
    fields = {"temperature": 5, "top_k": 0, "top_p": 1, "logit_bias": {"72": 100}}
    reply = server.complete("Hi", stream=False, logprobs=0, **fields)
    assert {entry["id"] for entry in reply["logprobs"]} == {*ALLOWED}


def test_the_tool_use_template_renders_the_prompts_that_have_tools(server):
    for tools in ([], [PING]):
        server.put(uuid="c", tools=tools)
        text = server.get("/sessions/c/prompt", query="Hi")["text"]
        assert text.startswith("Tools: ") == bool(tools)
