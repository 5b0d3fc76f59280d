"""Turns on a hybrid model, whose recurrent layers cannot be rewound."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.chat_peers import ChatBot, ChatServer
from benchmarks.harness import Harness
from benchmarks.latency import after_restart_ms, first_text_ms
from benchmarks.llama_cpp_source import llama_cpp_source
from benchmarks.quantised import FOLDER, quantise
from benchmarks.results import Result
from benchmarks.servers import OurBot, OurServer, PeerServer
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


def template() -> str:
    return (llama_cpp_source() / "models/templates/Qwen3.5-4B.jinja").read_text()


def four_bit_hybrid_file() -> Path:
    """Random weights in the shape of Qwen3.5-0.8B, with its vocabulary, at Q4_K_M."""
    result = FOLDER / "hybrid-Q4_K_M.gguf"
    if not result.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            exact, partial = Path(scratch, "f32.gguf"), Path(scratch, "quantised.gguf")
            vocabulary = llama_cpp_source() / "models/ggml-vocab-qwen35.gguf"
            write_gguf(exact, "qwen35", template(), replace(_SHAPE, layers=24), vocabulary)
            quantise(exact, partial, "Q4_K_M")
            partial.replace(result)
    return result


def hybrid(harness: Harness) -> Iterator[Result]:
    path = harness.folder() / "hybrid.gguf"
    write_gguf(path, "qwen35", template(), _SHAPE, vocabulary=harness.gguf, q8=True)
    with harness.sides(model=path, peer_type=ChatServer) as sides:
        history = harness.texts.history(2000)
        query = harness.texts.sentence()
        ours, *peers = sides
        bots = {ours: OurBot(ours, history, settings={"think": False})}
        # A peer that gets messages can keep checkpoints between them.
        bots |= {peer: ChatBot(peer, history, id_slot=ChatBot.slot) for peer in peers}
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
