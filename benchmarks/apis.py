"""A turn's round trip through each API, on a model so small that the API's cost is what shows."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

from benchmarks.harness import Harness
from benchmarks.results import Result, paired
from benchmarks.servers import Json, PeerServer, RequestFailed, Server
from sessions.client import Client
from tests.support.tiny_gguf import Shape, write_gguf

_CONTEXT = 32768
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Each API's path, and its body for a history and a reply of one token.
_STATELESS: dict[str, tuple[str, Callable[[list[Json]], Json]]] = {
    "chat completions": ("/v1/chat/completions", lambda m: {"messages": m, "max_tokens": 1}),
    "responses": ("/v1/responses", lambda m: {"input": m, "max_output_tokens": 1}),
    "responses that are not stored": (
        "/v1/responses",
        lambda m: {"input": m, "max_output_tokens": 1, "store": False},
    ),
    "Anthropic's messages": (
        "/v1/messages",
        lambda m: {"system": m[0]["content"], "messages": m[1:], "max_tokens": 1},
    ),
    "Ollama's chat": (
        "/api/chat",
        lambda m: {"messages": m, "stream": False, "options": {"num_predict": 1}},
    ),
}


def apis(harness: Harness) -> Iterator[Result]:
    """The peer is llama-server's /v1/chat/completions in every row."""
    model = harness.folder() / "tiny.gguf"
    shape = Shape(layers=1, heads=1, kv_heads=1)
    write_gguf(model, "llama", _CHATML, shape, vocabulary=harness.gguf)
    with (
        harness.ours(_CONTEXT, 1, model=model) as ours,
        PeerServer(harness.peer, model, _CONTEXT, 1) as peer,
    ):
        for tokens in (100, 30_000):
            history = harness.texts.history(tokens)
            for name in ("/chat", "the Python client", *_STATELESS):
                with closing(ours.connect()) as to_us, closing(peer.connect()) as to_peer:
                    turns = (
                        _stateless(to_us, name, history)
                        if name in _STATELESS
                        else _stored(ours, to_us, name, history),
                        _stateless(to_peer, "chat completions", history),
                    )
                    for turn in turns:
                        turn()  # Prefills the history.
                    sides = (partial(_milliseconds, (ours, peer), turn) for turn in turns)
                    result = paired(f"{tokens:,} tokens: {name}", "ms", harness.rounds, *sides)
                    yield result.named(["llama-server"])


def _milliseconds(servers: Iterable[Server], turn: Callable[[], object], _round: int) -> float:
    for server in servers:
        server.wait_until_idle()
    began = time.perf_counter()
    turn()
    return 1000 * (time.perf_counter() - began)


def _stored(
    server: Server, connection: HTTPConnection, name: str, history: list[Json]
) -> Callable[[], object]:
    body = {"messages": history, "overflow": "error"}
    uuid = server.call("PUT", "/prompt", body)["uuid"]
    if name == "/chat":
        return partial(_post, connection, name, {"uuid": uuid, "query": "Yes?", "max_length": 1})
    conversation = Client(f"http://127.0.0.1:{server.port}").conversation(uuid)
    return partial(conversation.say, "Yes?", max_length=1)


def _stateless(connection: HTTPConnection, name: str, history: list[Json]) -> Callable[[], None]:
    path, body = _STATELESS[name]
    messages = list(history)

    def turn() -> None:
        messages.append({"role": "user", "content": "Yes?"})
        _post(connection, path, {"model": "tiny", **body(messages)})
        messages.append({"role": "assistant", "content": "No."})

    return turn


def _post(connection: HTTPConnection, path: str, body: Json) -> None:
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    answer = response.read()
    if response.status != 200:
        raise RequestFailed(answer.decode())
