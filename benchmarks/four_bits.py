"""The files that people download, at Q4_K_M, beside every peer that is at hand."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import bandwidth
from benchmarks.harness import Harness, Measure
from benchmarks.hybrid import four_bit_hybrid_file
from benchmarks.latency import next_turn_ms, prefill_ms
from benchmarks.quantised import quantised
from benchmarks.results import Result
from benchmarks.throughput import speed_with_history, tokens_per_second

_HISTORY = 1200
_REPLY = 96


def four_bits(harness: Harness) -> Iterator[Result]:
    model = quantised("HuggingFaceTB/SmolLM3-3B")
    results = _compare(harness, "SmolLM3-3B", model)
    one_stream = next(results)
    yield one_stream
    share = bandwidth.bytes_per_token(model, 100) / bandwidth.bytes_per_second()
    name = "… the share of the memory bandwidth that this uses"
    yield Result(name, "%", [100 * share * x for x in one_stream.values], peers=one_stream.peers)
    yield from results


def four_bit_mixture(harness: Harness) -> Iterator[Result]:
    model = quantised("ibm-granite/granite-3.1-1b-a400m-instruct")
    yield from _compare(harness, "Granite MoE", model)


def four_bit_hybrid(harness: Harness) -> Iterator[Result]:
    yield from _compare(harness, "Hybrid", four_bit_hybrid_file())


def _compare(harness: Harness, label: str, model: Path) -> Iterator[Result]:
    harness = harness.with_model(model)
    with harness.all_peers(context=2048, slots=4) as (names, sides):

        def compare(workload: str, unit: str, measure: Measure) -> Result:
            name, rounds = f"{label}: {workload}", harness.long_rounds
            return harness.measure(name, unit, sides, measure, rounds).named(names)

        for server in sides:  # Ollama loads its model for the first request.
            tokens_per_second(server, harness, bots=1, length=8)
        speed = partial(tokens_per_second, harness=harness, length=_REPLY)
        yield compare("one stream, no history", "tokens/s", partial(speed, bots=1))
        with_history = speed_with_history(harness, sides, 1, _HISTORY, _REPLY)
        yield compare("one stream, 1,200 tokens of history", "tokens/s", with_history)
        next_turn = next_turn_ms(harness, sides, _HISTORY)
        yield compare("next turn, 1,200 tokens of history", "ms", next_turn)
        yield compare("4 bots, short conversations", "tokens/s", partial(speed, bots=4))
        yield compare("a new query of 500 tokens", "ms", partial(prefill_ms, harness, 500))
        megabytes = [side.megabytes() for side in sides]
        yield Result(f"{label}: resident memory", "MB", megabytes).named(names)
