"""Compares this engine on ExLlamaV2 with that library's own generator, without HTTP or network."""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.results import HEADER, paired
from sessions.config.settings import EngineSettings
from sessions.engine.base import Request
from sessions.errors import StartError
from sessions.sampling_params import DEFAULT_PARAMS, SamplingParams

_CONTEXT = 1024
_SLOTS = 8


def _prompts(streams: int, round: int) -> list[str]:
    return [f"Story {round}.{n}, about a lighthouse and its keeper:" for n in range(streams)]


class LibraryGenerator:
    """ExLlamaV2's dynamic generator, with its own copy of the model and our sampling defaults."""

    def __init__(self, folder: Path, paged: bool) -> None:
        import exllamav2 as exllama
        from exllamav2.generator import ExLlamaV2DynamicGenerator, ExLlamaV2Sampler

        config = exllama.ExLlamaV2Config(str(folder))
        config.arch_compat_overrides(quiet=True)
        config.max_seq_len = config.max_input_len = _CONTEXT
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
            token_repetition_penalty=DEFAULT_PARAMS.repetition_penalty,
        )

    def rate(self, streams: int, length: int, round: int) -> float:
        began = time.perf_counter()
        self._generator.generate(_prompts(streams, round), length, gen_settings=self._sampling)
        return streams * length / (time.perf_counter() - began)


def _engine_rate(engine, streams: int, length: int, round: int) -> float:
    params = SamplingParams(max_length=length, ignore_eos=True)
    encode = engine.model.tokenizer.encode
    began = time.perf_counter()
    running = [engine.submit(Request(encode(p), params)) for p in _prompts(streams, round)]
    return sum(list(stream)[-1].tokens for stream in running) / (time.perf_counter() - began)


def measure(model: Path | None, scratch: Path, rounds: int, length: int) -> None:
    from sessions.backends.exllama import library
    from sessions.backends.loader import load_backend
    from sessions.engine.engine import LocalEngine

    if problem := library.problem():
        sys.exit(f"This benchmark runs ExLlamaV2, but {problem}.")
    if model is None:
        from tests.support.tiny import build_model

        sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 16}
        heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
        model = build_model(
            scratch, dtype="float16", padding=31_000, initializer_range=0.02, **sizes, **heads
        )
    settings = EngineSettings(
        model=str(model),
        cache_dir=scratch,
        draft=False,
        backend="exllamav2",
        length=_CONTEXT,
        slots=_SLOTS,
    )
    engine = LocalEngine(partial(load_backend, settings), settings)
    paged = library.load(settings).attn.has_flash_attn_with_paged
    peer = LibraryGenerator(model, paged)
    print(HEADER)
    stream_counts = [1, _SLOTS] if paged else [1]  # The library batches only with paged attention.
    for streams in stream_counts:
        sides = partial(_engine_rate, engine, streams, length), partial(peer.rate, streams, length)
        for side in sides:
            side(-1)  # Warm up.
        print(paired(f"ExLlamaV2: {streams} at once", "tokens/s", rounds, *sides).row(), flush=True)
    engine.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="a folder; default: a random model")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--length", type=int, default=256, help="tokens in each reply")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            measure(arguments.model, Path(folder), arguments.rounds, arguments.length)
        except (StartError, ModuleNotFoundError) as error:
            sys.exit(f"This benchmark cannot run: {error}")
