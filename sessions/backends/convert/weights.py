"""Reads tensors from safetensors files in blocks of rows, to keep memory use low."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # Adds bfloat16 to numpy.
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from sessions.model_files.checkpoint.files import InvalidFile, UnsupportedFeature, read_json

Block = NDArray[np.float32]

BLOCK_VALUES = 2**21
_FLOATS = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file, whose values are read on demand."""

    file: Path
    name: str
    shape: tuple[int, ...]

    def blocks(self, head_size: int = 0) -> Iterator[Block]:
        """Yield float32 blocks of rows. With `head_size`, reorder the rows for ggml's RoPE."""
        rows = self.shape[0]
        group = head_size or 1  # A block holds whole heads.
        step = max(1, BLOCK_VALUES // (prod(self.shape[1:]) * group)) * group
        for start in range(0, rows, step):
            # Reopen for each block: pages of the mapped file stay in memory until it is closed.
            with _opened(self.file) as file:
                block = file.get_slice(self.name)[start : min(start + step, rows)]
            block = block.astype(np.float32)
            if not np.isfinite(block).all():
                raise InvalidFile(f"{self.name} holds values that are not finite")
            yield _pair_up(block, head_size) if head_size else block


def checkpoint_tensors(folder: Path) -> dict[str, StoredTensor]:
    """The tensors, by name, of the weight files that transformers would load."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return tensors_in(single)
    if not index.exists():
        if any(folder.glob("model-*-of-*.safetensors")):
            raise InvalidFile(f"{index.name} is missing")
        if any(folder.glob("*.bin")) or any(folder.glob("*.safetensors")):
            raise UnsupportedFeature(f"its weights are not in {single.name} or its shards")
        raise InvalidFile("it holds no weights")
    tensors: dict[str, StoredTensor] = {}
    for shard in sorted(set(read_json(index)["weight_map"].values())):
        if Path(shard).name != shard:
            raise UnsupportedFeature(f"its shard {shard} is in another folder")
        found = tensors_in(folder / shard)
        if repeated := found.keys() & tensors.keys():
            raise InvalidFile(f"{min(repeated)} is in two shards")
        tensors |= found
    return tensors


def tensors_in(path: Path) -> dict[str, StoredTensor]:
    tensors = {}
    with _opened(path) as file:
        for name in file.keys():  # noqa: SIM118  # Not a dict.
            view = file.get_slice(name)
            if view.get_dtype() not in _FLOATS:
                raise UnsupportedFeature(
                    f"{name} is stored as {view.get_dtype()}, not BF16, F16 or F32"
                )
            tensors[name] = StoredTensor(path, name, tuple(view.get_shape()))
    return tensors


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise InvalidFile(f"{path.name} is missing, cut short or damaged ({error})") from error


def _pair_up(block: Block, head_size: int) -> Block:
    """Reorder rows for RoPE: transformers pairs row i with i + half a head, ggml with i + 1."""
    halves = block.reshape(-1, 2, head_size // 2, prod(block.shape[1:]))
    return halves.transpose(0, 2, 1, 3).reshape(block.shape)
