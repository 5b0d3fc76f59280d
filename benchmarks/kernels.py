"""Times forward passes with the stock CPU kernels and with ours, paired in one process.

Run it as `python -m benchmarks.kernels [MODEL]`.
"""

import statistics
import time
from dataclasses import replace

import click

from sessions.backends.base import Backend, Chunk
from sessions.backends.loader import load_backend
from sessions.config.settings import ModelSettings

# Streams, new tokens in each, and tokens of history in each.
SHAPES = (
    (1, 1, 50),
    (1, 4, 50),
    (1, 24, 50),
    (8, 1, 50),
    (1, 1, 2000),
    (1, 4, 2000),
    (1, 24, 2000),
    (8, 1, 1000),
    (1, 512, 750),  # The average batch in a prefill of 2,000 tokens.
)


@click.command()
@click.argument("model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--seconds", default=2.0, help="Time to spend on each shape.")
@click.option("--shape", "shapes", type=(int, int, int), multiple=True, default=SHAPES)
def main(model: str, seconds: float, shapes: list[tuple[int, int, int]]) -> None:
    slots = max(streams for streams, _, _ in shapes)
    length = max(tokens + history for _, tokens, history in shapes)
    settings = ModelSettings(model=model, slots=slots, length=length, device="cpu")
    ours, stock = load_backend(settings), load_backend(replace(settings, cpu_kernels=False))
    if not ours.kernels.plugin:
        raise click.ClickException(f"The kernels are {ours.kernels.description}.")

    def prefilled(history: int) -> memoryview:
        for start in range(ours.rewind(0, 0), history, 256):
            ours.forward([Chunk(0, range(start, min(start + 256, history)))])
        return ours.save(0)

    def milliseconds(backend: Backend, streams: int, tokens: int, kv_cache: memoryview) -> float:
        for slot in range(streams):
            backend.load(slot, kv_cache)
        # Each stream has its own tokens, or a mixture would choose the same experts for all.
        chunks = [Chunk(slot, range(100 + slot, 100 + slot + tokens)) for slot in range(streams)]
        began = time.perf_counter()
        backend.forward(chunks)
        elapsed = time.perf_counter() - began
        for slot in range(streams):
            backend.rewind(slot, 0)
        return 1000 * elapsed

    print("| Streams | New tokens | History | Stock, ms | Ours, ms | Speed-up |")
    print("| --- | --- | --- | --- | --- | --- |")
    for streams, tokens, history in shapes:
        batch = streams, tokens, prefilled(history)
        pairs = []
        deadline = time.monotonic() + seconds
        while len(pairs) < 3 or time.monotonic() < deadline:
            pairs.append((milliseconds(stock, *batch), milliseconds(ours, *batch)))
        times = " | ".join(f"{statistics.median(side):.1f}" for side in zip(*pairs, strict=True))
        ratio = statistics.median(before / after for before, after in pairs)
        print(f"| {streams} | {tokens} | {history:,} | {times} | {ratio:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
