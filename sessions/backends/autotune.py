"""Chooses settings by timing forward passes on this machine, and caches the choices on disk."""

import logging
import platform
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from sessions.backends.base import Backend, Chunk
from sessions.hashing import digest

log = logging.getLogger(__name__)

T = TypeVar("T", int, str)

# Time on top of a KV cache of this size: some attention slowdowns appear only with a long context.
_CONTEXT_TOKENS = 768
_PREFILL_SECONDS = 2
_CHUNK_SIZES = (16, 32, 64, 128, 256)
_LONGEST_PAUSE_SECONDS = 0.5
_PAUSE_IN_DECODE_STEPS = 24


def remembered(
    cache: Path,
    name: str,
    key: object,
    options: Collection[T],
    default: T,
    measure: Callable[[], T],
) -> T:
    """Return the cached choice for `key`, or call `measure` and cache its result.

    If the cache cannot be written, return `default`, so that every start makes the same choice.
    """
    path = cache / "measured" / f"{name.replace(' ', '-')}-{digest(key, platform.machine())}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        stored = path.read_text(errors="replace").strip()
        if known := [option for option in options if str(option) == stored]:
            return known[0]
        # If measuring crashes the process, the next start uses the default.
        path.write_text(str(default))
    except OSError:
        return default
    log.info("Measuring the best %s, once.", name)
    choice = measure()
    try:
        path.write_text(str(choice))
    except OSError:
        return default
    return choice


def timed(backend: Backend, sizes: dict[int, int]) -> float:
    """Time one forward pass, in seconds. `sizes` maps each slot to its number of new tokens."""
    began = time.perf_counter()
    backend.forward([Chunk(slot, [1] * size) for slot, size in sizes.items()])
    return time.perf_counter() - began


def fill(backend: Backend, most: int = _CONTEXT_TOKENS) -> int:
    """Prefill slot 0 with up to `most` tokens, fewer on a slow machine, and return the count."""
    size = min(64, backend.batch_size)
    filled = 0
    seconds = 0.0
    while filled + size <= min(most, backend.context // 2) and seconds < _PREFILL_SECONDS:
        seconds += timed(backend, {0: size})
        filled += size
    return filled


def best_chunk(backend: Backend, cache: Path, machine: object) -> int:
    """The prefill chunk size with the best throughput that stalls decoding only briefly."""

    def measure() -> int:
        room = backend.context - fill(backend) - 2
        decode_seconds = min(timed(backend, {0: 1}) for _ in range(2))
        allowed_pause = max(_PAUSE_IN_DECODE_STEPS * decode_seconds, _LONGEST_PAUSE_SECONDS / 5)
        allowed_pause = min(allowed_pause, _LONGEST_PAUSE_SECONDS)
        best = _CHUNK_SIZES[0]
        best_seconds_per_token = float("inf")
        for size in _CHUNK_SIZES:
            room -= 2 * size
            if size > backend.batch_size or room < 0:
                break
            seconds = min(timed(backend, {0: size}) for _ in range(2))
            if seconds > allowed_pause:
                break
            # A larger chunk stalls other streams longer, so it must be at least 5% faster.
            if seconds / size < 0.95 * best_seconds_per_token:
                best = size
                best_seconds_per_token = seconds / size
        backend.rewind(0, 0)
        return best

    key = (backend.fingerprint(), backend.batch_size, backend.context, machine)
    return remembered(cache, "chunk size", key, _CHUNK_SIZES, 64, measure)
