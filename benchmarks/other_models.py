"""The workloads with history, on a larger model at Q8_0."""

from collections.abc import Iterator

from benchmarks.harness import Harness
from benchmarks.latency import next_turn_ms
from benchmarks.results import Result
from benchmarks.throughput import speed_with_history

_REPLY_TOKENS = 48


def larger_model(harness: Harness) -> Iterator[Result]:
    model = harness.convert("HuggingFaceTB/SmolLM2-1.7B-Instruct", "q8_0")
    label = "SmolLM2-1.7B"
    # The contexts are short and there is one peer, so that the KV caches fit into memory.
    with harness.sides(model=model, context=2560, slots=2, tuned=False) as sides:
        measure = speed_with_history(harness, sides, 1, 2000, _REPLY_TOKENS)
        name = f"{label}: one stream, 2,000 tokens of history"
        yield harness.compare(name, "tokens/s", sides, measure, long=True)
        name = f"{label}: next turn, 2,000 tokens of history"
        yield harness.compare(name, "ms", sides, next_turn_ms(harness, sides), long=True)
    with harness.sides(model=model, context=1280, slots=8, tuned=False) as sides:
        measure = speed_with_history(harness, sides, 8, 1000, _REPLY_TOKENS)
        name = f"{label}: 8 bots, 1,000 tokens of history each"
        yield harness.compare(name, "tokens/s", sides, measure, long=True)
