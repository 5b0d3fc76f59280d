"""Timing steps on this machine, and keeping what was chosen by it from one start to the next."""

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

_DEPTH = 768  # Tokens held while steps are timed: attention's cliffs show only on top of some.
_FILLING_SECONDS = 2
_CHUNKS = (16, 32, 64, 128, 256)
_LONGEST_PAUSE_SECONDS = 0.5
_PAUSE_IN_STEPS = 24


def remembered(
    cache: Path,
    name: str,
    facts: object,
    options: Collection[T],
    default: T,
    measure: Callable[[], T],
) -> T:
    """What `measure` chose for `facts`. Where that could not be kept, `default` is chosen."""
    path = cache / "measured" / f"{name.replace(' ', '-')}-{digest(facts, platform.machine())}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        kept = path.read_text(errors="replace").strip()
        if known := [option for option in options if str(option) == kept]:
            return known[0]
        path.write_text(str(default))  # Which also holds if measuring is what kills the process.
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
    """The seconds of one step that adds so many tokens to each of these slots."""
    began = time.perf_counter()
    backend.forward([Chunk(slot, [1] * size) for slot, size in sizes.items()])
    return time.perf_counter() - began


def fill(backend: Backend, most: int = _DEPTH) -> int:
    """Put tokens into slot 0, fewer on a slow machine, and return how many."""
    size, held, seconds = min(64, backend.batch_size), 0, 0.0
    while held + size <= min(most, backend.context // 2) and seconds < _FILLING_SECONDS:
        seconds += timed(backend, {0: size})
        held += size
    return held


def best_chunk(backend: Backend, cache: Path, machine: object) -> int:
    """How many prompt tokens to read in a step that someone may be waiting on."""

    def measure() -> int:
        room = backend.context - fill(backend) - 2
        step = min(timed(backend, {0: 1}) for _ in range(2))
        longest = min(
            max(_PAUSE_IN_STEPS * step, _LONGEST_PAUSE_SECONDS / 5), _LONGEST_PAUSE_SECONDS
        )
        best, least = _CHUNKS[0], float("inf")
        for size in _CHUNKS:
            if size > backend.batch_size or (room := room - 2 * size) < 0:
                break
            seconds = min(timed(backend, {0: size}) for _ in range(2))
            if seconds > longest:
                break
            if seconds / size < 0.95 * least:  # A longer pause must buy something.
                best, least = size, seconds / size
        backend.rewind(0, 0)
        return best

    facts = (backend.fingerprint(), backend.batch_size, backend.context, machine)
    return remembered(cache, "chunk size", facts, _CHUNKS, 64, measure)
