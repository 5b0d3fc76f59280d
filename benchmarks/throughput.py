"""Tokens per second, memory and the time to start."""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher
from functools import partial

from benchmarks.peer import llama_server
from benchmarks.results import Result
from benchmarks.servers import Ours, Peer
from benchmarks.stage import MODEL, Stage
from benchmarks.texts import PASSAGE

STORYTELLER = [{"role": "system", "content": "You are a storyteller."}]


def story_query(stage: Stage) -> str:
    return f"Write a long story that starts: {stage.texts.sentence(6)}"


def tokens_per_second(server: Ours | Peer, stage: Stage, bots: int, length: int) -> float:
    queries = {server.bot(STORYTELLER): story_query(stage) for _ in range(bots)}
    server.wait_until_idle()
    with ThreadPoolExecutor(bots) as pool:
        began = time.perf_counter()
        turns = list(pool.map(lambda bot: bot.say(queries[bot], length, ignore_eos=True), queries))
        return sum(turn.tokens for turn in turns) / (time.perf_counter() - began)


def one_stream(stage: Stage) -> Iterator[Result]:
    with stage.sides() as sides:
        measure = partial(tokens_per_second, stage=stage, bots=1, length=128)
        yield stage.compare("One sampled stream", "tokens/s", sides, measure)
        yield Result("Resident memory after one stream", "MB", [side.megabytes() for side in sides])


def eight_bots(stage: Stage) -> Iterator[Result]:
    with stage.sides(slots=8) as sides:
        measure = partial(tokens_per_second, stage=stage, bots=8, length=96)
        yield stage.compare("8 bots at once, in total", "tokens/s", sides, measure)


def quoting(stage: Stage) -> Iterator[Result]:
    def measure(server: Ours | Peer) -> float:
        bot = server.bot([{"role": "system", "content": "You copy text exactly."}])
        query = f"Repeat this text word for word:\n\n{PASSAGE}"
        turn = bot.say(query, 128, temperature=0, repetition_penalty=1)
        likeness = SequenceMatcher(None, turn.text, PASSAGE, autojunk=False).ratio()
        assert likeness > 0.9, f"the reply is no quotation: {turn.text}"
        return (turn.tokens - 1) / (turn.arrivals[-1] - turn.arrivals[0])

    with stage.sides() as sides:
        yield stage.compare("A reply that quotes its input", "tokens/s", sides, measure)


def second_start(stage: Stage) -> Iterator[Result]:
    """By the model's hub id, so that looking it up and finding its conversion count too."""
    seconds = []
    for server in (stage.ours(4096, 4, model=MODEL), Peer(llama_server(), stage.gguf, 4096, 4)):
        starts = []
        for _ in range(stage.long_rounds + 1):
            starts.append(server.start())
            server.stop()
        seconds.append(statistics.median(starts[1:]))
    yield Result("Second start, until /health is 200", "s", seconds)
