"""Turns on a hybrid model, whose recurrent layers cannot be rewound."""

import time
from collections.abc import Iterator

from benchmarks.harness import Harness
from benchmarks.latency import after_restart_ms, first_text_ms
from benchmarks.llama_cpp_source import llama_cpp_source
from benchmarks.results import Result
from benchmarks.servers import Json, OurBot, OurServer, PeerServer, Turn
from tests.support.tiny_gguf import Shape, write_gguf

_SHAPE = Shape(
    layers=8,
    width=1024,
    feed_forward=3584,
    heads=8,
    kv_heads=2,
    head_size=256,
    full_attention_interval=4,
    recurrent_heads=16,
    state_size=128,
)
"""Qwen3.5's architecture, at the width of a small real model but with fewer layers."""


class _ChatCompletionsBot:
    """A llama-server client that sends messages, so that the server can checkpoint between them.

    With thinking off, the template ends each prompt with an empty thought that the next one lacks.
    """

    slot = 0

    def __init__(self, server: PeerServer, messages: list[Json]) -> None:
        self._server = server
        self._messages = list(messages)

    def say(self, query: str, max_length: int, **fields: object) -> Turn:
        self._messages.append({"role": "user", "content": query})
        body = {
            "messages": self._messages,
            "max_tokens": max_length,
            "id_slot": self.slot,
            "chat_template_kwargs": {"enable_thinking": False},
        }
        text, arrivals, last = self._server.stream(
            "/v1/chat/completions", body | fields, _content, time.perf_counter()
        )
        self._messages.append({"role": "assistant", "content": text})
        return Turn(text, last["timings"]["predicted_n"], arrivals)


def _content(event: Json) -> str | None:
    return event["choices"][0]["delta"].get("content") if "choices" in event else None


def hybrid(harness: Harness) -> Iterator[Result]:
    template = (llama_cpp_source() / "models/templates/Qwen3.5-4B.jinja").read_text()
    path = harness.folder() / "hybrid.gguf"
    write_gguf(path, "qwen35", template, _SHAPE, vocabulary=harness.gguf, q8=True)
    with harness.sides(model=path) as sides:
        history = harness.texts.history(2000)
        query = harness.texts.sentence()
        ours, *peers = sides
        bots = {ours: OurBot(ours, history, settings={"think": False})}
        bots |= {peer: _ChatCompletionsBot(peer, history) for peer in peers}
        for bot in bots.values():
            bot.say(query, 8, ignore_eos=True)

        def next_turn(server: OurServer | PeerServer) -> float:
            return first_text_ms(harness, bots[server])

        def restart(server: OurServer | PeerServer) -> float:
            return after_restart_ms(harness, server, bots[server])

        name = "Hybrid model: next turn, 2,000 tokens of history"
        yield harness.compare(name, "ms", sides, next_turn)
        name = "Hybrid model: first turn after a restart"
        yield harness.compare(name, "ms", sides, restart, long=True)
