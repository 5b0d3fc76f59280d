"""Simple ops on rows, in the shapes for which ggml uses no vectors or only one thread."""

from collections.abc import Iterator

from sessions.backends.llama_cpp.kernels.language import (
    F32,
    I32,
    I64,
    Value,
    loop,
    maximum,
    minimum,
    target,
    vector,
)
from sessions.backends.llama_cpp.kernels.source.runtime import Scratch, Tensor, Thread

_LONG_ROW = 8192
_PREFETCH_AHEAD = 1024


class Weighting:
    """Multiplies each row by a number of its own, as a mixture does with its experts' outputs."""

    @staticmethod
    def requirements(type_name: str, op: Tensor) -> Iterator[Value]:
        rows, weights = op.source(0), op.source(1)
        yield (weights.shape[0] == 1) & (weights.rows == op.rows)
        yield op.shape[0] % target().lanes == 0
        yield from (tensor.has_rows_of(type_name) for tensor in (op, rows, weights))

    def __init__(self, type_name: str, op: Tensor, scratch: Scratch) -> None:
        self._op = op

    def run(self, thread: Thread) -> None:
        op = self._op
        start, end = thread.share(op.rows)
        for number in loop(end, start=start):
            result, row = op.numbered_row(number), op.source(0).numbered_row(number)
            weight = vector(op.source(1).numbered_row(number)[0], F32)
            for i in loop(op.shape[0], step=target().lanes):
                result[i] = row.vector(i) * weight


class Gather:
    """Copies a few long rows, such as recurrent states. A thread may get a part of a row."""

    @staticmethod
    def requirements(type_name: str, op: Tensor) -> Iterator[Value]:
        yield op.source(0).has_rows_of(type_name) & op.has_rows_of(type_name)
        yield (op.shape[0] >= _LONG_ROW) & (op.shape[0] % target().lanes == 0)
        yield op.rows == op.shape[1]

    def __init__(self, type_name: str, op: Tensor, scratch: Scratch) -> None:
        self._op = op

    def run(self, thread: Thread) -> None:
        op, lanes = self._op, target().lanes
        length, indices = op.shape[0], op.source(1)
        start, end = (lanes * i for i in thread.share(op.rows * length // lanes))
        for number in loop(op.rows):
            index = (indices.bytes() + number * indices.strides[0]).to(I32)[0]
            row, result = op.source(0).row(index.astype(I64)), op.row(number)
            first, last = (
                maximum(start - number * length, 0),
                minimum(end - number * length, length),
            )
            for i in loop(last, start=first, step=lanes):
                (row + i + _PREFETCH_AHEAD).prefetch()
                result[i] = row.vector(i)
