"""The overhead of this service in front of an upstream server, and its peak turns per second."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from sys import executable

from benchmarks.harness import Harness
from benchmarks.results import Result, paired
from benchmarks.servers import OurBot, OurServer, PeerServer, Server
from benchmarks.throughput import STORYTELLER, tokens_per_second

_BOTS = 16
_TURNS_PER_ROUND = 8
_HISTORY_TOKENS = 1000


def _in_front_of(upstream: Server, harness: Harness, *flags: object) -> OurServer:
    return harness.ours(4096, 4, "--upstream", f"127.0.0.1:{upstream.port}", *flags)


def upstream(harness: Harness) -> Iterator[Result]:
    """Prefetch is off, so that the upstream does the same work with and without this service."""
    with (
        PeerServer(harness.peer, harness.gguf, 4096, 4) as peer,
        _in_front_of(peer, harness, "--no-prefetch") as ours,
    ):
        for name, bots, length in (("one stream", 1, 128), ("4 streams in total", 4, 96)):
            measure = partial(tokens_per_second, harness=harness, bots=bots, length=length)
            yield harness.compare(f"Upstream: {name}", "tokens/s", (ours, peer), measure)

        def first_text(server: OurServer | PeerServer, round: int) -> float:
            """Uses a cached prompt, because prefill time varies by more than the overhead."""
            samples = []
            for _ in range(4):
                bot = server.bot(STORYTELLER)
                peer.wait_until_idle()
                samples.append(bot.say("Tell me a story.", 2, temperature=0).arrivals[0])
            return 1000 * median(samples[1:])

        sides = (partial(first_text, server) for server in (ours, peer))
        yield paired("Upstream: first text", "ms", harness.rounds, *sides)


def instant_upstream(harness: Harness) -> Iterator[Result]:
    def talk(bot: OurBot, stream: bool) -> None:
        with closing(ours.connect()) as connection:
            for turn in range(_TURNS_PER_ROUND):
                body = {"uuid": bot.uuid, "query": f"And on day {turn}?", "stream": stream}
                connection.request("POST", "/chat", json.dumps(body).encode())
                response = connection.getresponse()
                assert b'"finish_reason": "eos"' in (answer := response.read()), answer

    program = Path(__file__).with_name("mock_upstream.py")
    with (
        Server(executable, "-P", program, harness.gguf) as instant,
        _in_front_of(instant, harness) as ours,
        ThreadPoolExecutor(_BOTS) as pool,
    ):
        for name, stream in (("Turns with an instant upstream", False), ("… streamed", True)):
            rates = []
            for _ in range(harness.rounds):
                bots = [ours.bot(harness.texts.history(_HISTORY_TOKENS)) for _ in range(_BOTS)]
                ours.wait_until_idle()
                began = time.perf_counter()
                list(pool.map(partial(talk, stream=stream), bots))
                rates.append(_BOTS * _TURNS_PER_ROUND / (time.perf_counter() - began))
            yield Result(name, "turns/s", [median(rates)])
