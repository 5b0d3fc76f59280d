"""How long a stream pauses while another conversation's large KV cache is saved and restored."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median

from benchmarks.harness import Harness
from benchmarks.results import Result
from benchmarks.servers import OurServer
from tests.support.tiny import CHATML
from tests.support.tiny_gguf import Shape, write_gguf

_SHAPE = Shape(layers=16, heads=32, kv_heads=32, head_size=128)  # 262 kB of KV cache for a token.
_TOKENS = 1900


def large_cache(harness: Harness) -> Iterator[Result]:
    model, cache = (
        write_gguf(harness.folder() / "wide.gguf", "llama", CHATML, _SHAPE),
        harness.folder(),
    )
    flags = ("--no-prefetch", "--no-speculative-decoding")
    saving, restoring = [], []
    with OurServer(model, harness.folder(), cache, 2048, 2, *flags) as server:

        def longest_pause(meanwhile: Callable[[], object]) -> float:
            body = {"query": "Go", "max_length": 400, "ignore_eos": True, "regex": "[a-z]*"}
            with ThreadPoolExecutor(1) as pool:
                stream = pool.submit(server.stream, "/complete", body, lambda e: e.get("delta"), 0)
                time.sleep(0.3)
                meanwhile()
                return 1000 * max(b - a for a, b in pairwise(stream.result()[1]))

        for number in range(harness.long_rounds):
            bot = server.bot([{"role": "system", "content": str(number) * _TOKENS}])
            bot.say("Hi", 1)
            saving.append(longest_pause(lambda: None))  # The save is due a second after the turn.
            server.stop()
            os.sync()
            for file in cache.glob("state/*/*"):
                with file.open("rb") as opened:
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            server.start()
            restoring.append(longest_pause(lambda bot=bot: bot.say("", 1)))
    yield Result(
        "A stream's longest pause beside an idle KV cache of 500 MB", "ms", [median(saving)]
    )
    yield Result("… beside a turn that restores it from a cold disk", "ms", [median(restoring)])
