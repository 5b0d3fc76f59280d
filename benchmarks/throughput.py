"""Tokens per second, memory and the time to start."""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.results import Result
from benchmarks.servers import Ours, Peer
from benchmarks.stage import MODEL, Stage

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
    with stage.ours() as ours, stage.peer() as peer:
        measure = partial(tokens_per_second, stage=stage, bots=1, length=128)
        yield stage.compare("One sampled stream", "tokens/s", (ours, peer), measure)
        yield Result("Resident memory after that", "MB", ours.megabytes(), peer.megabytes())


def eight_bots(stage: Stage) -> Iterator[Result]:
    with stage.ours(slots=8) as ours, stage.peer(slots=8) as peer:
        measure = partial(tokens_per_second, stage=stage, bots=8, length=96)
        yield stage.compare("8 bots at once, in total", "tokens/s", (ours, peer), measure)


def second_start(stage: Stage) -> Iterator[Result]:
    """By the model's hub id, so that looking it up and finding its conversion count too."""
    seconds = []
    for server in (Ours(MODEL, stage.scratch, 4096, 4), stage.peer()):
        starts = []
        for _ in range(stage.rounds + 1):
            starts.append(server.start())
            server.stop()
        seconds.append(statistics.median(starts[1:]))
    yield Result("Second start, until /health is 200", "s", *seconds)
