"""Compares this engine on ExLlamaV2 with that library's own generator, without HTTP or network."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.results import header, paired
from benchmarks.texts import PASSAGE
from sessions.config.settings import EngineSettings
from sessions.engine.base import Request
from sessions.errors import StartError
from sessions.params.sampling import DEFAULT_PARAMS, SamplingParams

_CONTEXT = 4096
_PENALTY = 1.15  # Without one, a reply that may not end loops, which flatters prompt lookup.
_SLOTS = 8
_LONG_PROMPT = 2000

Generate = Callable[[list[str], int], object]
"""Completes the prompts at the same time, each with this many tokens."""


class LibraryGenerator:
    """ExLlamaV2's dynamic generator, with its own copy of the model and our sampling defaults."""

    def __init__(self, folder: Path, paged: bool) -> None:
        import exllamav2 as exllama
        import torch
        from exllamav2.generator import ExLlamaV2DynamicGenerator, ExLlamaV2Sampler

        torch.set_num_threads(1)  # As the library's import had set it.
        config = exllama.ExLlamaV2Config(str(folder))
        config.arch_compat_overrides(quiet=True)
        config.max_seq_len = _CONTEXT
        config.no_sdpa = True
        model = exllama.ExLlamaV2(config)
        model.load()
        cache = exllama.ExLlamaV2Cache(model, max_seq_len=_CONTEXT * (_SLOTS if paged else 1))
        tokenizer = exllama.ExLlamaV2Tokenizer(config)
        self._generator = ExLlamaV2DynamicGenerator(
            model, cache, tokenizer, paged=paged, max_batch_size=_SLOTS if paged else 1
        )
        self._sampling = ExLlamaV2Sampler.Settings(
            temperature=DEFAULT_PARAMS.temperature,
            top_k=DEFAULT_PARAMS.top_k,
            top_p=DEFAULT_PARAMS.top_p,
            token_repetition_penalty=_PENALTY,
        )

    def generate(self, prompts: list[str], length: int) -> None:
        self._generator.generate(prompts, length, gen_settings=self._sampling)


def _generate(engine, prompts: list[str], length: int) -> None:
    params = SamplingParams(max_length=length, ignore_eos=True, repetition_penalty=_PENALTY)
    encode = engine.model.tokenizer.encode
    running = [engine.submit(Request(encode(prompt), params)) for prompt in prompts]
    assert all(list(stream)[-1].tokens == length for stream in running)


def _decoding(generate: Generate, streams: int, length: int, round: int) -> float:
    prompts = [f"Story {round}.{n}, about a lighthouse and its keeper:" for n in range(streams)]
    began = time.perf_counter()
    generate(prompts, length)
    return streams * length / (time.perf_counter() - began)


def _prefill(generate: Generate, text: str, round: int) -> float:
    began = time.perf_counter()
    generate([f"{round}: {text}"], 1)  # Each round begins differently, so nothing is cached.
    return 1000 * (time.perf_counter() - began)


def measure(model: str, scratch: Path, rounds: int, length: int) -> None:
    from benchmarks import random_models
    from sessions.backends.exllama import library
    from sessions.backends.loader import load_backend
    from sessions.engine.engine import LocalEngine

    if problem := library.problem():
        sys.exit(f"This benchmark runs ExLlamaV2, but {problem}.")
    build = {"small": random_models.small, "large": random_models.large}.get(model)
    folder = build(scratch / "model") if build else Path(model)
    settings = EngineSettings(
        model=str(folder),
        cache_dir=scratch,
        speculative_decoding=False,
        backend="exllamav2",
        length=_CONTEXT,
        slots=_SLOTS,
    )
    engine = LocalEngine(partial(load_backend, settings), settings)
    paged = library.load(settings).attn.has_flash_attn_with_paged
    sides = partial(_generate, engine), LibraryGenerator(folder, paged).generate
    tokenizer = engine.model.tokenizer
    text = tokenizer.decode(tokenizer.encode(PASSAGE * 40)[:_LONG_PROMPT])
    workloads = [
        ("One stream", "tokens/s", _decoding, (1, length)),
        # Without flash-attn, the library takes these one after another.
        (f"{_SLOTS} streams", "tokens/s", _decoding, (_SLOTS, length // 4)),
        (f"Prefill of {_LONG_PROMPT:,} tokens", "ms", _prefill, (text,)),
    ]
    print(header())
    for name, unit, workload, arguments in workloads:
        runs = [partial(workload, side, *arguments) for side in sides]
        for run in runs:
            run(-1)  # Warm up.
        print(paired(name, unit, rounds, *runs).row(), flush=True)
    engine.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="small", help="a folder, or a random model: small or large"
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--length", type=int, default=256, help="tokens in one stream's reply")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            measure(arguments.model, Path(folder), arguments.rounds, arguments.length)
        except (StartError, ModuleNotFoundError) as error:
            sys.exit(f"This benchmark cannot run: {error}")
