"""Chooses the prefill chunk size by timing forward passes, and caches the choice on disk."""

import logging
import platform
import time
from collections.abc import Callable
from pathlib import Path

from sessions.backends.base import Backend, Chunk
from sessions.hashing import digest

log = logging.getLogger(__name__)


# Time on top of a KV cache of this size: some attention slowdowns appear only with a long context.
_CONTEXT_TOKENS = 768
_PREFILL_SECONDS = 2
_CHUNK_SIZES = (16, 32, 64, 128, 256)
_DEFAULT_CHUNK = 64
_LONGEST_PAUSE_SECONDS = 0.5
_PAUSE_IN_DECODE_STEPS = 24


def remembered(path: Path, measure: Callable[[], int]) -> int:
    """Return the chunk size in the file `path`, or call `measure` and store its result there.

    If the file cannot be written, return the default, so that every start makes the same choice.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        stored = path.read_text(errors="replace").strip()
        if known := [size for size in _CHUNK_SIZES if str(size) == stored]:
            return known[0]
        # If measuring crashes the process, the next start uses the default.
        path.write_text(str(_DEFAULT_CHUNK))
    except OSError:
        return _DEFAULT_CHUNK
    log.info("Measuring the best chunk size, once.")
    choice = measure()
    try:
        path.write_text(str(choice))
    except OSError:
        return _DEFAULT_CHUNK
    return choice


def timed(backend: Backend, tokens: int) -> float:
    """The seconds that one forward pass takes to append this many tokens to slot 0."""
    began = time.perf_counter()
    backend.forward([Chunk(0, [1] * tokens)])
    return time.perf_counter() - began


def _fill(backend: Backend) -> int:
    """Prefill slot 0 with some history, less on a slow machine, and return its length."""
    size = min(64, backend.batch_size)
    wanted = min(_CONTEXT_TOKENS, backend.capacity.window // 2)
    filled = 0
    seconds = 0.0
    while filled + size <= wanted and seconds < _PREFILL_SECONDS:
        seconds += timed(backend, size)
        filled += size
    return filled


def best_chunk(backend: Backend, cache: Path, threads: int) -> int:
    """The prefill chunk size with the best throughput that stalls decoding only briefly."""

    def measure() -> int:
        room = backend.capacity.window - _fill(backend) - 2
        decode_seconds = min(timed(backend, 1) for _ in range(2))
        allowed_pause = max(_PAUSE_IN_DECODE_STEPS * decode_seconds, _LONGEST_PAUSE_SECONDS / 5)
        allowed_pause = min(allowed_pause, _LONGEST_PAUSE_SECONDS)
        best = _CHUNK_SIZES[0]
        best_seconds_per_token = float("inf")
        for size in _CHUNK_SIZES:
            room -= 2 * size
            if size > backend.batch_size or room < 0:
                break
            seconds = min(timed(backend, size) for _ in range(2))
            if seconds > allowed_pause:
                break
            # A larger chunk stalls other streams longer, so it must be at least 5% faster.
            if seconds / size < 0.95 * best_seconds_per_token:
                best = size
                best_seconds_per_token = seconds / size
        backend.rewind(0, 0)
        return best

    key = (
        backend.fingerprint(),
        backend.batch_size,
        backend.usage.uses_cpu,
        backend.usage.video > 0,
        threads,
    )
    return remembered(cache / "measured" / f"chunk-size-{digest(key, platform.machine())}", measure)
