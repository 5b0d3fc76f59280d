"""Choosing flash attention on a CPU, where it is the faster mode on some machines only."""

import statistics
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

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
    """Saved state depends on the mode, so the first choice is kept."""
    on_gpu = settings.device != "cpu" and library.gpu_support()
    needs_flash = settings.cache_type.startswith("q")
    if settings.flash_attention != "auto" or on_gpu or needs_flash or settings.device == "cuda":
        return settings
    threads = settings.threads or hardware.usable_cores()
    facts = (llama.__version__, file_stamps([path]), threads, settings.cache_type)
    mode = autotune.remembered(
        settings.cache_folder,
        "attention mode",
        facts,
        ("auto", "off"),
        "auto",
        lambda: _faster(path, settings),
    )
    return replace(settings, flash_attention="off") if mode == "off" else settings


def _faster(path: Path, settings: ModelSettings) -> str:
    """Times one stream, a batch and some reading. The modes alternate, as speed drifts."""
    length = min(LlamaTokenizer(path).trained_context, 1536)
    if length < 256:  # Too short for the steps below, and for the mode to matter.
        return "auto"
    small = replace(settings, length=length, slots=4, batch_size=64, mmap=True, mlock=False)
    with ExitStack() as loaded:
        flash, plain = (
            loaded.enter_context(
                closing(LlamaBackend(path, {}, replace(small, flash_attention=mode)))
            )
            for mode in ("auto", "off")
        )
        depth = autotune.fill(flash)
        for _ in range(depth // 64):
            autotune.timed(plain, {0: 64})
        ratios = [
            statistics.median(
                autotune.timed(plain, step) / autotune.timed(flash, step) for _ in range(rounds)
            )
            for step, rounds in (({0: 1}, 3 * _ROUNDS), ({0: 1, 1: 1, 3: 1}, _ROUNDS), ({0: 64}, 1))
        ]
    return "off" if statistics.geometric_mean(ratios) < _CLEAR_GAIN else "auto"
