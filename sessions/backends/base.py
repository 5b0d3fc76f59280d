"""The back-end protocol, and helpers that its implementations share.

A back end has numbered slots, each with its own KV cache, and makes no scheduling or caching
decisions. One thread at a time uses it: the engine thread, except to load and to close it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from sessions.backends.capacity import Capacity
from sessions.backends.footprint import Usage
from sessions.config.settings import ModelSettings
from sessions.errors import StartError
from sessions.hashing import digest
from sessions.model_files import gguf_names
from sessions.pictures.tiles import Tile
from sessions.tokenizer import Tokenizer

T = TypeVar("T")
Logits = NDArray[np.float32]

BASE_MODEL = ""
"""The adapter name that means no adapter."""


class Encoding(NamedTuple):
    """What the vision encoder makes of a tile."""

    rows: NDArray[np.float32]
    """An embedding for each cell."""
    placement: object = None
    """Whatever else its back end needs to compute them."""


PictureLayout = Sequence[Sequence[int] | int]
"""The parts of a picture in a prompt: runs of tokens, and the length of each tile."""


class Vision(Protocol):
    """The part of a back end that sees pictures."""

    def layout(self, width: int, height: int) -> PictureLayout:
        """This runs no encoder. Any thread may call it, also after the back end is closed."""

    def encode(self, tile: Tile, read: Callable[[], bytes]) -> Encoding:
        """`read` returns the picture's file."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """Tokens to append to a slot. Logits are returned for the last `outputs` of them."""

    slot: int
    tokens: Sequence[int]
    outputs: int = 1
    tile: Tile | None = None
    """The tokens are this tile's cells. Such a chunk has no outputs, and a batch of its own."""
    encoding: Encoding | None = None
    """Of the tile. A back end needs only this."""


class Backend(Protocol):
    """A loaded model that runs forward passes over a fixed number of KV cache slots."""

    kind: str
    """The value of the `type` field in replies."""
    tokenizer: Tokenizer
    vision: Vision | None
    adapters: frozenset[str]
    slots: int
    capacity: Capacity
    """The caller keeps each slot within `context`, and all of them within `total`."""
    usage: Usage
    batch_size: int
    """The most tokens in one forward pass, over all chunks, but for a tile. At least `slots`."""
    sliding_window: int
    """If some layers drop the keys of older tokens, how many they keep. Otherwise 0."""
    rollback: int
    """With recurrent state, how many tokens `rewind` can take back right after a forward pass.

    That holds once for each slot, if all chunks had one length of at most `rollback` + 1.
    """

    def forward(self, chunks: Sequence[Chunk], adapter: str = BASE_MODEL) -> list[Logits]:
        """Run one batch, and return an (outputs, vocabulary) array of logits for each chunk.

        The chunks must be for distinct slots. The arrays are valid until the next call, and the
        caller may overwrite them. After an exception, the chunks' slots must be rewound to 0.
        """

    def rewind(self, slot: int, keep: int) -> int:
        """Truncate a slot to at most `keep` tokens. Return how many remain, which may be 0."""

    def rewind_limit(self, slot: int) -> int:
        """`rewind` empties the slot if asked to keep fewer tokens than this.

        It is 0 with full attention. With recurrent state, it is the slot's length less a rollback.
        """

    def checkpoint(self, slot: int) -> memoryview:
        """Return a copy of what `rewind` cannot bring back: recurrent state and sliding windows."""

    def restore(self, slot: int, length: int, checkpoint: memoryview) -> None:
        """Truncate a slot to `length` tokens, with a checkpoint taken after those same tokens.

        The checkpoint may be from another slot or run. After an exception, the slot must be
        rewound to 0.
        """

    def save(self, slot: int, suffix: bytes = b"") -> memoryview:
        """Return a serialised copy of the slot's KV cache, followed by `suffix`."""

    def load(self, slot: int, state: memoryview) -> None:
        """Restore a KV cache saved under the same fingerprint, or raise ValueError."""

    def fingerprint(self, adapter: str = BASE_MODEL) -> str:
        """A digest of everything that a saved KV cache depends on."""

    def close(self) -> None:
        """Free the model."""


class KeepsAllKeys:
    """`Backend`'s rewinding, for a KV cache that drops no keys, even outside a sliding window."""

    sliding_window = rollback = 0
    vision: Vision | None = None
    _lengths: list[int]
    """The number of tokens in each slot, which the subclass keeps up to date."""

    def rewind(self, slot: int, keep: int) -> int:
        self._lengths[slot] = min(self._lengths[slot], keep)
        return self._lengths[slot]

    def rewind_limit(self, slot: int) -> int:
        return 0

    def checkpoint(self, slot: int) -> memoryview:
        return memoryview(b"")

    def restore(self, slot: int, length: int, checkpoint: memoryview) -> None:
        self.rewind(slot, length)


def choose_cache(settings: ModelSettings, kinds: Mapping[str, T], runtime: str) -> T:
    """Look up `--cache-type` among the KV cache types that a runtime supports."""
    name = {"fp16": "f16", "q8_0": "q8", "q4_0": "q4"}.get(settings.cache_type, settings.cache_type)
    if name not in kinds:
        raise StartError(f"{runtime} has no --cache-type {name}. Choose from: {', '.join(kinds)}.")
    return kinds[name]


def file_stamps(paths: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """Identify files by name, size and times, since hashing weights at every start is too slow.

    The ctime changes on every write, even if the mtime is restored afterwards.
    """
    stats = ((path.name, path.stat()) for path in sorted(paths))
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def gguf_stamps(file: Path) -> list[tuple[str, int, int, int]]:
    """The `file_stamps` of a GGUF model, with all its parts if it is split."""
    parts = (file.with_name(name) for name in gguf_names.split_parts(file.name))
    return file_stamps(part for part in parts if part.exists())


def folder_stamps(folder: Path) -> list[tuple[str, int, int, int]]:
    """The `file_stamps` of the files in a checkpoint or adapter folder that affect the model."""
    suffixes = (".json", ".jinja", ".safetensors", ".bin", ".py")
    return file_stamps(f for f in folder.iterdir() if f.suffix in suffixes and f.is_file())


def fingerprints(facts: object, adapters: Mapping[str, Path]) -> dict[str, str]:
    """The KV cache fingerprint for each adapter name. `facts` covers everything but the adapter."""
    stamps = {n: folder_stamps(p) if p.is_dir() else file_stamps([p]) for n, p in adapters.items()}
    return {name: digest(facts, stamps.get(name)) for name in (BASE_MODEL, *adapters)}


def ntk_base(base: float, alpha: float, head_size: int) -> float:
    """The RoPE base frequency under NTK scaling by `alpha`."""
    return float(base * alpha ** (head_size / (head_size - 2)))
