"""Writing a GGUF file a block of rows at a time."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from sessions.backends.checkpoint.files import UnsupportedFeature
from sessions.backends.convert.weights import Block

log = logging.getLogger(__name__)
logging.getLogger("gguf").setLevel(logging.WARNING)  # It narrates each file that it opens.

Metadata = dict[str, Any]

_LARGEST_F16 = float(np.finfo(np.float16).max)
_LARGEST = {Kind.F16: _LARGEST_F16, Kind.Q8_0: 127 * _LARGEST_F16}  # Q8_0's scales are F16.


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    kind: Kind
    blocks: Iterable[Block]
    """Read once, when the tensor's turn comes."""

    @property
    def size(self) -> int:
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        return prod(self.shape) // values * size


def write_gguf(
    path: Path, metadata: Mapping[str, Any], tensors: Sequence[Tensor] = (), title: str = ""
) -> None:
    """A file of the llama architecture. `title` is what to show while the tensors are written."""
    with closing(gguf.GGUFWriter(path, "llama")) as header:
        for key, value in metadata.items():
            whole = type(value) is int  # llama.cpp wants these unsigned; the library's are signed.
            kind = gguf.GGUFValueType.UINT32 if whole else gguf.GGUFValueType.get_type(value)
            header.add_key_value(key, value, kind)
        for tensor in tensors:
            float32 = np.dtype(np.float32)  # Says that the shape counts values, not bytes.
            header.add_tensor_info(tensor.name, tensor.shape, float32, tensor.size, tensor.kind)
        header.write_header_to_file()
        header.write_kv_data_to_file()
        header.write_ti_data_to_file()
    if not tensors:
        return
    # The library would take each tensor only as a whole.
    with path.open("ab") as file, _progress(title, sum(t.size for t in tensors)) as advance:
        header.write_padding(file, file.tell())
        for tensor in tensors:
            for block in tensor.blocks:
                advance(file.write(_encode(block, tensor)))
            header.write_padding(file, tensor.size)


def _encode(block: Block, tensor: Tensor) -> bytes:
    if np.abs(block).max() > _LARGEST.get(tensor.kind, np.inf):
        raise UnsupportedFeature(f"{tensor.name} holds values that overflow {tensor.kind.name}")
    with np.errstate(over="ignore", invalid="ignore"):  # Rows near 0, whose scale becomes 0.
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
