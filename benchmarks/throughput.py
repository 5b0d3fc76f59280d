"""Generation throughput, memory use and startup time."""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher
from functools import partial

from benchmarks import bandwidth
from benchmarks.harness import MODEL, Harness, Measure, Sides
from benchmarks.results import Result
from benchmarks.servers import Json, OurServer, PeerServer
from benchmarks.texts import PASSAGE

STORYTELLER = [{"role": "system", "content": "You are a storyteller."}]


def story_query(harness: Harness) -> str:
    return f"Write a long story that starts: {harness.texts.sentence(6)}"


def tokens_per_second(
    server: OurServer | PeerServer, harness: Harness, bots: int, length: int
) -> float:
    return _speed(server, harness, [STORYTELLER] * bots, length)


def speed_with_history(
    harness: Harness, sides: Sides, bots: int, history_tokens: int, length: int
) -> Measure:
    """Every round starts from the same histories, which each server has in its KV cache."""
    histories = harness.texts.histories(bots, history_tokens)
    for server in sides:
        _speed(server, harness, histories, 1)
    return lambda server: _speed(server, harness, histories, length)


def _speed(
    server: OurServer | PeerServer, harness: Harness, histories: list[list[Json]], length: int
) -> float:
    queries = {server.bot(history): story_query(harness) for history in histories}
    server.wait_until_idle()
    with ThreadPoolExecutor(len(queries)) as pool:
        began = time.perf_counter()
        turns = list(pool.map(lambda bot: bot.say(queries[bot], length, ignore_eos=True), queries))
        return sum(turn.tokens for turn in turns) / (time.perf_counter() - began)


def one_stream(harness: Harness) -> Iterator[Result]:
    with harness.sides() as sides:
        measure = partial(tokens_per_second, harness=harness, bots=1, length=128)
        short = harness.compare("One stream, no history", "tokens/s", sides, measure)
        yield short
        megabytes = [side.megabytes() for side in sides[:2]]
        yield Result("Resident memory after one stream", "MB", megabytes)
        measure = speed_with_history(harness, sides, 1, 2000, 128)
        long = harness.compare("One stream, 2,000 tokens of history", "tokens/s", sides, measure)
        yield long
    limit = bandwidth.bytes_per_second()
    yield Result("Memory bandwidth of this machine", "GB/s", [limit / 1e9])
    for label, result, context in (("no", short, 100), ("2,000 tokens of", long, 2100)):
        share = bandwidth.bytes_per_token(harness.gguf, context) / limit
        name = f"… the share that one stream uses, with {label} history"
        yield Result(name, "%", [100 * share * speed for speed in result.values])


def eight_bots(harness: Harness) -> Iterator[Result]:
    with harness.sides(slots=8) as sides:
        measure = partial(tokens_per_second, harness=harness, bots=8, length=96)
        yield harness.compare("8 bots, short conversations", "tokens/s", sides, measure)
        measure = speed_with_history(harness, sides, 8, 1000, 96)
        name = "8 bots, 1,000 tokens of history each"
        yield harness.compare(name, "tokens/s", sides, measure, long=True)


def quoting(harness: Harness) -> Iterator[Result]:
    def measure(server: OurServer | PeerServer) -> float:
        bot = server.bot([{"role": "system", "content": "You copy text exactly."}])
        query = f"Repeat this text word for word:\n\n{PASSAGE}"
        turn = bot.say(query, 128, temperature=0, repetition_penalty=1)
        similarity = SequenceMatcher(None, turn.text, PASSAGE, autojunk=False).ratio()
        assert similarity > 0.9, f"the reply is no quotation: {turn.text}"
        return (turn.tokens - 1) / (turn.arrivals[-1] - turn.arrivals[0])

    with harness.sides() as sides:
        yield harness.compare("A reply that quotes its input", "tokens/s", sides, measure)


def second_start(harness: Harness) -> Iterator[Result]:
    """Starts with the model's hub id, so the time includes finding it and its cached GGUF file."""
    seconds = []
    for server in (
        harness.ours(4096, 4, model=MODEL),
        PeerServer(harness.peer, harness.gguf, 4096, 4),
    ):
        starts = []
        for _ in range(harness.long_rounds + 1):
            starts.append(server.start())
            server.stop()
        seconds.append(statistics.median(starts[1:]))
    yield Result("Second start, until /health is 200", "s", seconds)
