"""The workloads with history, on a larger model and on a 4-bit file."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Harness
from benchmarks.latency import next_turn_ms
from benchmarks.quantised import quantised
from benchmarks.results import Result
from benchmarks.throughput import speed_with_history

_REPLY_TOKENS = 48


def larger_model(harness: Harness) -> Iterator[Result]:
    model = harness.convert("HuggingFaceTB/SmolLM2-1.7B-Instruct", "q8_0")
    yield from _with_history(harness, "SmolLM2-1.7B", model)


def four_bits(harness: Harness) -> Iterator[Result]:
    model = quantised("HuggingFaceTB/SmolLM2-360M-Instruct", "Q4_0")
    yield from _with_history(harness, "SmolLM2-360M at Q4_0", model)


def _with_history(harness: Harness, label: str, model: Path) -> Iterator[Result]:
    """The contexts are short and there is one peer, so that the KV caches fit into memory."""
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
