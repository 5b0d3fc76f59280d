"""A chat stream beside a large request for embeddings."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import mean

from benchmarks.harness import Harness
from benchmarks.latency import STORYTELLER, story_query
from benchmarks.results import Result

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_TEXTS = 2000


def embeddings(harness: Harness) -> Iterator[Result]:
    body = {"input": [harness.texts.sentence(24) for _ in range(_TEXTS)]}
    with harness.ours(4096, 4, "--embedding-model", _MODEL) as server:

        def seconds_to_embed() -> float:
            began = time.perf_counter()
            server.call("POST", "/v1/embeddings", body | {"encoding_format": "base64"})
            return time.perf_counter() - began

        def pauses() -> list[float]:
            story = server.bot(STORYTELLER).say(story_query(harness), 100, ignore_eos=True)
            return [1000 * (b - a) for a, b in pairwise(story.arrivals)]

        server.call("POST", "/v1/embeddings", {"input": "This loads the model."})
        yield Result("Embedding 2,000 texts", "texts/s", [_TEXTS / seconds_to_embed()])
        alone = pauses()
        beside = []
        with ThreadPoolExecutor(1) as pool:
            request = pool.submit(seconds_to_embed)
            while not request.done():
                beside += pauses()
        yield Result("… beside a chat stream", "texts/s", [_TEXTS / request.result()])
        yield Result("… the stream's longest pause", "ms", [max(beside)])
        yield Result("… its mean pause", "ms", [mean(beside)])
        yield Result("… its mean pause alone", "ms", [mean(alone)])
        yield Result("… its longest pause alone", "ms", [max(alone)])
