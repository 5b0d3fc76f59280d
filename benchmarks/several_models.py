"""Waking a model that was unloaded, and a model's speed beside another."""

import json
import time
from collections.abc import Iterator
from statistics import median

from benchmarks.harness import Harness
from benchmarks.latency import first_text_ms
from benchmarks.results import Result, paired
from benchmarks.servers import OurBot, OurServer, PeerServer
from benchmarks.throughput import STORYTELLER

_IDLE_SECONDS = 2


def _is_asleep(server: OurServer | PeerServer) -> bool:
    if isinstance(server, PeerServer):
        return bool(server.call("GET", "/props")["is_sleeping"])
    return server.call("GET", "/v1/models")["data"][0]["status"]["value"] == "unloaded"


def _let_sleep(server: OurServer | PeerServer) -> None:
    while not _is_asleep(server):
        time.sleep(0.5)
    server.wait_until_idle()


def waking(harness: Harness) -> Iterator[Result]:
    history = harness.texts.history(2000)
    peer = PeerServer(harness.peer, harness.gguf, 4096, 4, "--sleep-idle-seconds", _IDLE_SECONDS)
    with harness.ours(4096, 4, "--unload-after", _IDLE_SECONDS) as ours, peer:
        sides = (ours, peer)
        bots = {server: server.bot(history) for server in sides}
        for bot in bots.values():
            bot.say("Hello.", 8, ignore_eos=True)
        returned: dict[object, list[float]] = {server: [] for server in sides}

        def measure(server: OurServer | PeerServer) -> float:
            for each in sides:
                _let_sleep(each)
            milliseconds = first_text_ms(harness, bots[server])
            awake = server.megabytes()
            _let_sleep(server)
            returned[server].append(100 * (1 - server.megabytes() / awake))
            return milliseconds

        name = "First turn after an unload, 2,000 tokens of history"
        yield harness.compare(name, "ms", sides, measure, long=True)
        shares = [median(each) for each in returned.values()]
        yield Result("… resident memory that the unload returns", "%", shares)


def second_model(harness: Harness) -> Iterator[Result]:
    """The baseline is the same server with the second model unloaded."""
    models = json.dumps({"second": str(harness.gguf)})
    with harness.ours(4096, 4, "--models", models, "--no-speculative-decoding") as server:

        def tokens_per_second() -> float:
            server.wait_until_idle()
            turn = OurBot(server, STORYTELLER).say("Tell a story.", 128, ignore_eos=True)
            return turn.tokens / turn.arrivals[-1]

        def beside(round: int) -> float:
            OurBot(server, STORYTELLER).say("Hello.", 8, model="second")
            return tokens_per_second()

        def alone(round: int) -> float:
            server.call("POST", "/models/unload", {"model": "second"})
            return tokens_per_second()

        name = "One stream with a second model loaded, against none"
        yield paired(name, "tokens/s", harness.rounds, beside, alone)
