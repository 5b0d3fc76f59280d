"""Clients of Ollama's and Anthropic's APIs, and Codex, with only the address changed.

Each runs in an environment of its own, as in test_frameworks.py. Ollama and llama-server are the
oracles for what the APIs return.
"""

import json
import re
import shutil
import sys

import httpx
import pytest

from benchmarks.chat_peers import OllamaServer
from tests.slow.test_frameworks import KEY, SCRIPTS, require_node, run, run_client
from tests.support.docs import examples
from tests.support.embeddings import write_tiny_gguf
from tests.support.llama_server import LlamaServer
from tests.support.openai_client import RECITING, user
from tests.support.pictures import drawn
from tests.support.server import Server, events, free_port

PAGE = "docs/connecting.md"
QUESTION = [{"role": "system", "content": "Be brief."}, *user("What is the capital of France?")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    embedder = ["--embedding-model", write_tiny_gguf(folder / "bert.gguf"), "--no-cpu-kernels"]
    flags = ["-m", "seeing", "-c", 131072, "--api-key", KEY, *embedder]
    with Server(folder, *flags, command=RECITING) as server:
        yield server
        assert "A request failed" not in server.log


@pytest.fixture(scope="module")
def real(tmp_path_factory, gguf_file, cache_dir):
    flags = ["-m", gguf_file, "-c", 512, "--cache-dir", cache_dir, "--prefill-chunk", 64]
    with Server(tmp_path_factory.mktemp("real"), *flags) as server:
        yield server


def computed_last(server):
    """The prompt tokens that the latest reply had to compute."""
    *_, (prompt, cached) = re.findall(r"prompt_tokens=(\d+) cached_tokens=(\d+)", server.log)
    return int(prompt) - int(cached)


def run_package(server, folder, package, heading, **variables):
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    run("venv/bin/python", "-I", "-m", "pip", "install", "--no-compile", package, cwd=folder)
    (folder / "recipe.py").write_text(examples(PAGE, "python", heading)[0])
    drawn().save(folder / "red.png")
    script = shutil.copy(SCRIPTS / f"with_{package.partition('=')[0]}.py", folder)
    run_client(server, "venv/bin/python", script, cwd=folder, **variables)
    assert computed_last(server) < 30


def test_the_ollama_package(server, tmp_path):
    variables = {"OLLAMA_HOST": str(server.http.base_url), "OLLAMA_API_KEY": KEY}
    run_package(server, tmp_path, "ollama==0.6.5", "Ollama's clients", **variables)


def test_the_anthropic_package(server, tmp_path):
    variables = {"ANTHROPIC_BASE_URL": str(server.http.base_url), "ANTHROPIC_API_KEY": KEY}
    run_package(server, tmp_path, "anthropic==2.25.0", "Anthropic's clients", **variables)


def test_codex(server, tmp_path):
    require_node(18)
    (tmp_path / "package.json").write_text("{}")
    options = ["--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"]
    run("npm", "install", *options, "@openai/codex@0.177.4", cwd=tmp_path)
    [config] = examples(PAGE, "toml", "Codex")
    (tmp_path / ".codex").mkdir()
    config = config.replace("localhost:8013", f"127.0.0.1:{server.port}")
    (tmp_path / ".codex/config.toml").write_text(f"{config}\n[analytics]\nenabled = false\n")
    nowhere = f"http://127.0.0.1:{free_port()}"  # Whatever else it would call ends here.
    variables = {"HTTPS_PROXY": nowhere, "HTTP_PROXY": nowhere, "NO_PROXY": "127.0.0.1"}

    def codex(*words):
        command = ["node_modules/.bin/codex", "exec", "--skip-git-repo-check", "-o", "said", *words]
        run_client(server, *command, cwd=tmp_path, SESSIONS_KEY=KEY, **variables)
        return (tmp_path / "said").read_text()

    assert codex("«Hello.»") == "Hello."
    assert codex("resume", "--last", "«Again.»") == "Again." and computed_last(server) < 60
    call = json.dumps({"name": "exec_command", "arguments": {"cmd": "echo $((6 * 7))"}})
    assert codex("resume", "--last", f"«<tool_call>\n{call}\n</tool_call>»")
    assert "finish_reason=tool_calls" in server.log and computed_last(server) < 600


def shape(value):
    if isinstance(value, dict):
        return {name: shape(each) for name, each in value.items()}
    return [*map(shape, value[:1])] if isinstance(value, list) else type(value)


def has_shape(ours, theirs):
    if isinstance(theirs, dict):
        return all(name in ours and has_shape(ours[name], theirs[name]) for name in theirs)
    return all(map(has_shape, ours, theirs)) if isinstance(theirs, list) else ours == theirs


def test_ollama_answers_alike(real, gguf_file, tmp_path):
    if not (program := shutil.which("ollama")):
        pytest.skip("This needs Ollama: micromamba create -n ollama -c conda-forge ollama")
    greedy = {"options": {"temperature": 0, "repeat_penalty": 1, "num_predict": 12}}
    raw = {"prompt": "One, two, three,", "raw": True}
    with (
        OllamaServer(program, gguf_file, 512, 1, tmp_path) as peer,
        httpx.Client(
            base_url=f"http://127.0.0.1:{peer.port}", trust_env=False, timeout=120
        ) as http,
    ):

        def both(route, **body):
            method, body = ("POST", {"model": "model"} | body) if body else ("GET", None)
            replies = (
                each.request(method, f"/api/{route}", json=body) for each in (real.http, http)
            )
            ours, theirs = ([*map(json.loads, each.text.splitlines())] for each in replies)
            for end in (0, -1):
                assert has_shape(shape(ours[end]), shape(theirs[end])), (ours[end], theirs[end])
            return ours[-1], theirs[-1]

        for route, body, text in (
            ("chat", {"messages": QUESTION}, "message"),
            ("generate", {"system": "Be brief.", "prompt": QUESTION[1]["content"]}, "response"),
            ("generate", raw | {"options": greedy["options"] | {"num_predict": 3}}, "response"),
        ):
            both(route, **greedy | body)
            ours, theirs = both(route, **greedy | body, stream=False)
            same = (text, "done_reason", "prompt_eval_count", "eval_count")
            assert [ours[name] for name in same] == [theirs[name] for name in same]
        for route in ("tags", "ps", "version"):
            both(route)
        both("chat", messages=QUESTION, format="yaml")
        ours, theirs = both("chat", keep_alive=0)
        assert ours["done_reason"] == theirs["done_reason"] == "unload"


def test_llama_servers_messages_are_alike(real, gguf_file, tmp_path):
    body = {"system": "Be brief.", "messages": QUESTION[1:], "max_tokens": 12, "temperature": 0}
    with LlamaServer(tmp_path, gguf_file) as peer:

        def both(route="", **more):
            return (
                each.http.post(f"/v1/messages{route}", json=body | more) for each in (real, peer)
            )

        for more in ({}, {"max_tokens": 2}):
            ours, theirs = (each.json() for each in both(**more))
            assert has_shape(shape(ours), shape(theirs))
            for name in ("content", "stop_reason"):
                assert ours[name] == theirs[name]
        ours, theirs = (each.json() for each in both("/count_tokens"))
        assert ours == theirs
        ours, theirs = ([*dict.fromkeys(e["type"] for e in events(r))] for r in both(stream=True))
        assert ours == theirs
