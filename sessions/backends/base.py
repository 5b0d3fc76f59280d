"""The back-end protocol: numbered slots of attention state, with no policy.

One thread makes every call on a back end, its loading included.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from sessions.hashing import digest
from sessions.tokenizer import Tokenizer

T = TypeVar("T")
Logits = NDArray[np.float32]

BASE_MODEL = ""
"""The adapter name that means no adapter."""

_LONGEST_DEFAULT_CONTEXT = 8192


@dataclass(frozen=True, slots=True)
class Chunk:
    """Tokens to append to a slot, and for how many of the last ones logits are wanted."""

    slot: int
    tokens: Sequence[int]
    outputs: int = 1


class Backend(Protocol):
    kind: str
    """The `type` of replies."""
    tokenizer: Tokenizer
    adapters: frozenset[str]
    slots: int
    context: int
    """Tokens that each slot can hold."""
    batch_size: int
    """The most tokens in one step, over all chunks. At least `slots`."""

    def forward(self, chunks: Sequence[Chunk], adapter: str = BASE_MODEL) -> list[Logits]:
        """Run one step over distinct slots, and return an (outputs, vocabulary) array for each.

        The caller may overwrite the arrays, which last until the next step.
        After an exception the chunks' slots must be rewound to 0.
        """

    def rewind(self, slot: int, keep: int) -> int:
        """Keep at most `keep` tokens, and return how many remain, which may be 0."""

    def save(self, slot: int) -> memoryview:
        """A copy of the slot's whole state."""

    def load(self, slot: int, state: memoryview) -> None:
        """Replace a slot's state by one saved under the same fingerprint, or raise ValueError."""

    def fingerprint(self, adapter: str = BASE_MODEL) -> str:
        """A digest of everything that makes saved state valid."""

    def close(self) -> None:
        """Free the model."""


def context_length(settings: ModelSettings, trained: int, *, learned: bool = False) -> int:
    """`trained` is 0 for a model that states none. `learned` positions end there, unlike RoPE's."""
    if learned and 0 < trained < settings.length:
        raise StartError(f"This model has only {trained} positions. Lower --length to that.")
    return settings.length or min(trained or _LONGEST_DEFAULT_CONTEXT, _LONGEST_DEFAULT_CONTEXT)


def choose_cache(settings: ModelSettings, kinds: Mapping[str, T], runtime: str) -> T:
    name = {"fp16": "f16", "q8_0": "q8", "q4_0": "q4"}.get(settings.cache_type, settings.cache_type)
    if name not in kinds:
        raise StartError(f"{runtime} has no --cache-type {name}. Choose from: {', '.join(kinds)}.")
    return kinds[name]


def file_stamps(paths: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """Stands for the files' content, which takes too long to hash at every start.

    No write leaves the change time as it was, even one that restores the modification time.
    """
    stats = ((path.name, path.stat()) for path in sorted(paths))
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def folder_stamps(folder: Path) -> list[tuple[str, int, int, int]]:
    suffixes = (".json", ".jinja", ".safetensors", ".bin", ".py")
    return file_stamps(f for f in folder.iterdir() if f.suffix in suffixes and f.is_file())


def fingerprints(facts: object, adapters: Mapping[str, Path]) -> dict[str, str]:
    """By adapter name, from all else that saved state depends on."""
    stamps = {n: folder_stamps(p) if p.is_dir() else file_stamps([p]) for n, p in adapters.items()}
    return {name: digest(facts, stamps.get(name)) for name in (BASE_MODEL, *adapters)}


def ntk_base(base: float, alpha: float, head_size: int) -> float:
    """The RoPE base frequency under NTK scaling by `alpha`."""
    return float(base * alpha ** (head_size / (head_size - 2)))
