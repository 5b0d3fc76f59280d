"""Writes GGUF files in blocks of rows, to keep memory use low."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as GgmlType

from sessions.backends.convert.weights import Block
from sessions.model_files.checkpoint.files import UnsupportedFeature

log = logging.getLogger(__name__)
logging.getLogger("gguf").setLevel(logging.WARNING)  # It logs every file that it opens.

Metadata = dict[str, Any]

_LARGEST_F16 = float(np.finfo(np.float16).max)
_LARGEST = {GgmlType.F16: _LARGEST_F16, GgmlType.Q8_0: 127 * _LARGEST_F16}  # Q8_0's scales are F16.


@dataclass(frozen=True)
class Tensor:
    """A tensor to write, with the type to store it as."""

    name: str
    shape: tuple[int, ...]
    kind: GgmlType
    blocks: Iterable[Block]
    """Consumed once, while the tensor is written."""

    @property
    def size(self) -> int:
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        return prod(self.shape) // values * size


def write_gguf(
    path: Path, architecture: str, metadata: Metadata, tensors: Sequence[Tensor], title: str
) -> None:
    """Write a GGUF file. `title` labels the progress bar."""
    _write_header(path, architecture, metadata, tensors)
    # Append the data ourselves, because the library only writes whole tensors.
    with path.open("ab") as file, _progress(title, sum(t.size for t in tensors)) as advance:
        file.write(bytes(_padding(file.tell())))
        for tensor in tensors:
            for block in tensor.blocks:
                advance(file.write(_encode(block, tensor)))
            file.write(bytes(_padding(tensor.size)))


def write_sparse_gguf(
    path: Path, architecture: str, metadata: Metadata, tensors: Sequence[Tensor] = ()
) -> None:
    """Write a GGUF file of the full size in which the tensors' data is a hole."""
    _write_header(path, architecture, metadata, tensors)
    sizes = [path.stat().st_size, *(tensor.size for tensor in tensors)]
    os.truncate(path, sum(size + _padding(size) for size in sizes))


def _padding(size: int) -> int:
    return -size % gguf.GGUF_DEFAULT_ALIGNMENT


def _write_header(
    path: Path, architecture: str, metadata: Metadata, tensors: Sequence[Tensor]
) -> None:
    with closing(gguf.GGUFWriter(path, architecture)) as header:
        for key, value in metadata.items():
            kind = gguf.GGUFValueType.get_type(value)
            if type(value) is int:  # The library picks a signed type; llama.cpp needs unsigned.
                kind = gguf.GGUFValueType.UINT32
            header.add_key_value(key, value, kind)
        for tensor in tensors:
            # Tells the library that the shape counts values, not bytes.
            float32 = np.dtype(np.float32)
            header.add_tensor_info(tensor.name, tensor.shape, float32, tensor.size, tensor.kind)
        header.write_header_to_file()
        header.write_kv_data_to_file()
        header.write_ti_data_to_file()


def _encode(block: Block, tensor: Tensor) -> bytes:
    if np.abs(block).max() > _LARGEST.get(tensor.kind, np.inf):
        raise UnsupportedFeature(f"{tensor.name} holds values that overflow {tensor.kind.name}")
    with np.errstate(over="ignore", invalid="ignore"):  # The scale of a row near 0 rounds to 0.
        return gguf.quantize(block, tensor.kind).tobytes()


@contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    if not sys.stderr.isatty():
        log.info("%s (%.0f MB); later starts reuse the result", title, total / 1e6)
        yield lambda _: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True)) as bar:
        task = bar.add_task(escape(title), total=total)
        yield lambda size: bar.advance(task, size)
