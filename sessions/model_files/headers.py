"""Reads the headers of GGUF and safetensors files, for their metadata and to find truncation."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import IO

from sessions.errors import StartError
from sessions.model_files import gguf_names
from sessions.model_files.checkpoint.files import explain_errors, weight_files

_LFS_POINTER = b"version https://git-lfs"
# Larger values come from a damaged file. The first limit is the safetensors format's own.
_LONGEST_FIELD = 100_000_000
_MOST_DIMENSIONS = 4

# GGUF's value types: the sizes of the fixed ones, and the numbers of the others.
_VALUE_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_UNSIGNED = (0, 2, 4, 7, 10)
_STRING = 8
_ARRAY = 9


class DamagedHeader(Exception):
    """A header that is not of its format."""


def check_not_truncated(path: Path) -> None:
    """Raise `StartError` if a GGUF model, or the weights in a checkpoint or adapter, end early.

    Any other damage is left for the runtime to report.
    """
    if path.is_dir():
        with explain_errors(path), suppress(PermissionError):
            for file in weight_files(path):
                _check_file(file, _safetensors_size)
    else:
        for name in gguf_names.split_parts(path.name):
            _check_file(path.with_name(name), gguf_size)


def _check_file(path: Path, stated_size: Callable[[IO[bytes]], int]) -> None:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise StartError(f"{path} is only a Git LFS pointer. Run `git lfs pull` there.")
            file.seek(0)
            expected = stated_size(file)
    except EOFError:
        problem = f"it ends inside its header, after {size:,} bytes"
    except (OSError, DamagedHeader):
        return
    else:
        if size >= expected:
            return
        problem = f"it has {size:,} of {expected:,} bytes"
    # In the hub's cache the path is a link, and a download would reuse the file behind it.
    real = path.resolve() if path.is_symlink() else "it"
    raise StartError(
        f"{path} is truncated: {problem}. Delete {real}, and download or copy it again."
    )


def _safetensors_size(file: IO[bytes]) -> int:
    reader = _Reader(file)
    try:
        header = json.loads(reader.string())
        header.pop("__metadata__", None)
        ends = [int(tensor["data_offsets"][1]) for tensor in header.values()]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedHeader from error
    return reader.position + max(ends, default=0)


def gguf_size(file: IO[bytes]) -> int:
    """The size that a GGUF file must have. Reads its header and no more."""
    from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT

    reader = _gguf_reader(file)
    tensors = reader.uint64()
    alignment = GGUF_DEFAULT_ALIGNMENT
    for _ in range(reader.uint64()):
        key = reader.string()
        kind = reader.uint32()
        if key == b"general.alignment":
            alignment = max(reader.uint32(), 1)
        else:
            _skip_values(reader, kind, 1)
    block_sizes = {int(kind): sizes for kind, sizes in GGML_QUANT_SIZES.items()}
    data_size = 0
    for _ in range(tensors):
        reader.string()
        dimensions = reader.uint32()
        if dimensions > _MOST_DIMENSIONS:
            raise DamagedHeader
        values = prod(reader.uint64() for _ in range(dimensions))
        # A type that is newer than the gguf package counts as empty.
        block_values, block_size = block_sizes.get(reader.uint32(), (1, 0))
        offset = reader.uint64()
        data_size = max(data_size, offset + values // block_values * block_size)
    padding = -reader.position % alignment if tensors else 0
    return reader.position + padding + data_size


def gguf_parameters(file: IO[bytes]) -> dict[str, str | int | None]:
    """A GGUF file's metadata, with None for values other than texts, flags and unsigned integers.

    It stops at a vocabulary that follows the hyperparameters, as that is slow to read through.
    """
    reader = _gguf_reader(file)
    reader.uint64()  # The number of tensors.
    found: dict[str, str | int | None] = {}
    for _ in range(reader.uint64()):
        key = reader.string().decode(errors="replace")
        kind = reader.uint32()
        if key == "tokenizer.ggml.tokens" and any(k.endswith(".block_count") for k in found):
            break
        if kind == _STRING:
            found[key] = reader.string().decode(errors="replace")
        elif kind in _UNSIGNED:
            found[key] = int.from_bytes(reader.read(_VALUE_SIZES[kind]), "little")
        else:
            found[key] = None
            _skip_values(reader, kind, 1)
    return found


def _gguf_reader(file: IO[bytes]) -> "_Reader":
    """A reader that has checked and passed the file's magic and version."""
    reader = _Reader(file)
    if reader.read(4) != b"GGUF" or reader.uint32() not in (2, 3):
        raise DamagedHeader
    return reader


def _skip_values(reader: "_Reader", kind: int, count: int) -> None:
    if kind == _ARRAY:
        member_kind = reader.uint32()
        if member_kind == _ARRAY:  # llama.cpp has no nested arrays.
            raise DamagedHeader
        _skip_values(reader, member_kind, reader.uint64())
    elif kind == _STRING:
        for _ in range(count):
            reader.string()
    elif kind in _VALUE_SIZES:
        reader.read(count * _VALUE_SIZES[kind])
    else:
        raise DamagedHeader


@dataclass
class _Reader:
    """Reads little-endian fields from a stream, and raises EOFError where it ends early."""

    file: IO[bytes]
    position: int = 0

    def read(self, size: int) -> bytes:
        if size > _LONGEST_FIELD:
            raise DamagedHeader
        data = self.file.read(size)
        if len(data) < size:
            raise EOFError
        self.position += size
        return data

    def uint32(self) -> int:
        return int.from_bytes(self.read(4), "little")

    def uint64(self) -> int:
        return int.from_bytes(self.read(8), "little")

    def string(self) -> bytes:
        return self.read(self.uint64())
