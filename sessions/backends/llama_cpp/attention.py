"""Decides by measurement whether to use flash attention on a CPU, where it can be slower."""

import statistics
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Literal

import llama_cpp as llama

from sessions.backends import autotune, hardware
from sessions.backends.base import file_stamps
from sessions.backends.llama_cpp import library
from sessions.backends.llama_cpp.backend import LlamaBackend
from sessions.backends.llama_cpp.tokenizer import LlamaTokenizer
from sessions.config.settings import ModelSettings

_ROUNDS = 3
_CLEAR_GAIN = 0.9


def with_attention_mode(path: Path, settings: ModelSettings) -> ModelSettings:
    """Resolve `--flash-attention auto`. The choice is stored, as saved KV caches depend on it."""
    on_gpu = settings.device != "cpu" and library.gpu_support()
    needs_flash = settings.cache_type.startswith("q")
    if settings.flash_attention != "auto" or on_gpu or needs_flash or settings.device == "cuda":
        return settings
    threads = settings.threads or hardware.usable_cores()
    key = (llama.__version__, file_stamps([path]), threads, settings.cache_type)
    mode = autotune.remembered(
        settings.cache_folder,
        "attention mode",
        key,
        ("auto", "off"),
        "auto",
        lambda: _faster_mode(path, settings),
    )
    return replace(settings, flash_attention="off") if mode == "off" else settings


def _time_ratio(
    plain: LlamaBackend, flash: LlamaBackend, sizes: dict[int, int], rounds: int
) -> float:
    return statistics.median(
        autotune.timed(plain, sizes) / autotune.timed(flash, sizes) for _ in range(rounds)
    )


def _faster_mode(path: Path, settings: ModelSettings) -> str:
    """Time single decoding, batched decoding and prefill. Modes alternate, as CPU speed drifts."""
    length = min(LlamaTokenizer(path).trained_context, 1536)
    if length < 256:  # Too short for the batches below, and for the mode to matter.
        return "auto"
    small = replace(settings, length=length, slots=4, batch_size=64, mmap=True, mlock=False)
    with ExitStack() as loaded:

        def load(mode: Literal["auto", "off"]) -> LlamaBackend:
            backend = LlamaBackend(path, {}, replace(small, flash_attention=mode))
            return loaded.enter_context(closing(backend))

        flash = load("auto")
        plain = load("off")
        depth = autotune.fill(flash)
        for _ in range(depth // 64):
            autotune.timed(plain, {0: 64})
        ratios = [
            _time_ratio(plain, flash, {0: 1}, rounds=3 * _ROUNDS),
            _time_ratio(plain, flash, {0: 1, 1: 1, 3: 1}, rounds=_ROUNDS),
            _time_ratio(plain, flash, {0: 64}, rounds=1),
        ]
    return "off" if statistics.geometric_mean(ratios) < _CLEAR_GAIN else "auto"
