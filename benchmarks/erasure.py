"""Erasing one speaker from many conversations, each of which has a KV cache file."""

import time
from collections.abc import Iterator

from benchmarks.harness import Harness
from benchmarks.results import Result
from benchmarks.servers import OurServer
from tests.support.tiny import CHATML
from tests.support.tiny_gguf import Shape, write_gguf

_CONVERSATIONS = 5000


def speaker_erasure(harness: Harness) -> Iterator[Result]:
    model, cache = harness.folder() / "tiny.gguf", harness.folder()
    write_gguf(model, "llama", CHATML, Shape(layers=1))

    def count_files() -> int:
        return sum(1 for _ in cache.glob("state/*/*"))

    with OurServer(model, harness.folder(), cache, 1024, 4, "--threads", 1) as server:
        for uuid in range(_CONVERSATIONS):
            server.call("PUT", "/prompt", {"uuid": uuid})
            query = f"{uuid}. " + "I live at 12 Quayside. " * 24  # Long enough for a file.
            server.call(
                "POST", "/chat", {"uuid": uuid, "query": query, "name": "ann", "max_length": 1}
            )
        while count_files() < _CONVERSATIONS:
            time.sleep(0.2)
        began = time.perf_counter()
        server.call("DELETE", "/messages?name=ann")
        answered = time.perf_counter() - began
        while count_files():
            time.sleep(0.2)
        erased = time.perf_counter() - began
    yield Result("Erasing a speaker from 5,000 conversations", "s", [answered])
    yield Result("… until their 5,000 KV cache files are gone", "s", [erased])
