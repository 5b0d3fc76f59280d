"""The product of quantised weights and F32 inputs, for dense layers and for experts.

The weights are transposed as they are read, which leaves the model's file mapped as it is. The
threads share the work in panels of a few rows. A panel's first inputs are multiplied as its weights
stream from memory to registers. If there are more inputs, they use an unpacked copy of the panel.
An input's result is the same whatever the batch and the number of threads.
"""

from collections.abc import Iterator
from itertools import product, repeat

from sessions.backends.llama_cpp.kernels.language import (
    I32,
    Pointer,
    Value,
    Variable,
    as_constant,
    ceil_div,
    choose,
    loop,
    minimum,
    target,
    when,
)
from sessions.backends.llama_cpp.kernels.source.activations import InputBlock, block_bytes
from sessions.backends.llama_cpp.kernels.source.product_tile import (
    Stream,
    Totals,
    add_block,
    unpack,
    unpacked_length,
)
from sessions.backends.llama_cpp.kernels.source.routing import NO_EXPERT, Routing
from sessions.backends.llama_cpp.kernels.source.runtime import CACHE_LINE, Scratch, Tensor, Thread
from sessions.backends.llama_cpp.kernels.source.simd import zeros
from sessions.backends.llama_cpp.kernels.source.weight_types import WEIGHT_TYPES

_PANEL_VECTORS = 2
# Several tasks for each thread even out slow cores, but each task starts with cache misses.
_MOST_TASKS_PER_THREAD = 8
_TASK_MULTIPLIES = 2**26
_PREFETCH_LEAD = 4096
"""Bytes. Prefetches are this far ahead, in addition to one vector of rows."""


class Product:
    @staticmethod
    def requirements(type_name: str, op: Tensor) -> Iterator[Value]:
        weights, inputs = op.source(0), op.source(1)
        yield weights.has_rows_of(type_name) & ~weights.is_repacked
        yield inputs.has_rows_of("F32") & op.has_rows_of("F32") & op.is_contiguous
        yield (weights.shape[1] >= _PANEL_VECTORS * target().lanes) & (weights.shape[3] == 1)
        has_hint = op.parameter(1, I32) != 0
        yield op.is_op("MUL_MAT_ID") | (weights.shape[2] == 1) & ~has_hint

    def __init__(self, type_name: str, op: Tensor, scratch: Scratch) -> None:
        self._kind = kind = WEIGHT_TYPES[type_name]
        self._op, self._weights, self._inputs = op, op.source(0), op.source(1)
        self._rows, self._blocks = op.shape[0], self._weights.shape[0] // kind.block
        self._panel_rows = _PANEL_VECTORS * target().lanes
        self._panels_per_expert = ceil_div(self._rows, self._panel_rows)
        # As many inputs as leave registers for their sums.
        self._most_streamed = max(target().registers // 4, 6)
        self._most_tiled = target().registers * 3 // 16
        self._routing = Routing(op, scratch)
        rounded = scratch.shared(self._inputs.rows * self._blocks * block_bytes(kind))
        self._rounded = InputBlock(kind, rounded)
        self._copy = scratch.own(self._blocks * unpacked_length(kind) * self._panel_rows, I32)

    def run(self, thread: Thread) -> None:
        self._round_inputs(thread)
        panels = self._routing.sort() * self._panels_per_expert
        self._clear_skipped(thread)
        multiplies = self._rows * self._weights.shape[0] * self._op.rows
        each = ceil_div(multiplies, thread.count * _TASK_MULTIPLIES)
        tasks = minimum(panels, thread.count * minimum(each, _MOST_TASKS_PER_THREAD))
        for task in thread.tasks(tasks, after_barrier=True):
            for panel in loop((task + 1) * panels // tasks, start=task * panels // tasks):
                next_expert, next_row = self._locate(minimum(panel + 1, panels - 1))
                self._multiply(*self._locate(panel), self._weights.bytes(next_row, next_expert))

    def _round_inputs(self, thread: Thread) -> None:
        start, end = thread.share(self._inputs.rows)
        for index in loop(end, start=start):
            values, rounded = self._inputs.numbered_row(index), self._rounded + index * self._blocks
            for block in loop(self._blocks):
                (rounded + block).fill(values + block * self._kind.block)

    def _clear_skipped(self, thread: Thread) -> None:
        start, end = self._routing.entries(NO_EXPERT)
        for entry in loop(end, start=start + thread.index, step=thread.count):
            for row in loop(self._rows):
                self._output(entry)[row] = 0

    def _locate(self, panel: Value) -> tuple[Value, Value]:
        """The panel's expert and first row. An expert's last panel may go back over some rows."""
        row = panel % self._panels_per_expert * self._panel_rows
        expert = self._routing.chosen[panel // self._panels_per_expert]
        return expert, minimum(row, self._rows - self._panel_rows)

    def _multiply(self, expert: Value, row: Value, next_panel: Pointer) -> None:
        first, end = self._routing.entries(expert)
        lanes, most = target().lanes, self._most_streamed
        while_copying = target().registers // 8  # As many as are multiplied in the wait for memory.
        for offset in loop(self._panel_rows, step=lanes):
            rows, following = (self._weights.bytes(row + offset + i, expert) for i in (0, lanes))
            ahead = choose(offset + lanes < self._panel_rows, following, next_panel)
            for count in as_constant(end - first, most):
                self._store(self._stream(rows, ahead, first, count), first, row + offset)
            with when(end - first > most):
                totals = self._stream(rows, ahead, first, while_copying, copy=self._copy + offset)
                self._store(totals, first, row + offset)
        with when(end - first > most):
            self._multiply_copy(row, first + while_copying, end)

    def _stream(
        self, rows: Pointer, ahead: Pointer, first: Value, count: int, copy: Pointer | None = None
    ) -> Totals:
        """Multiply one vector of rows by `count` inputs, and prefetch the rows at `ahead`."""
        kind, lanes = self._kind, target().lanes
        size, length = kind.block_bytes, unpacked_length(kind)
        inputs = [self._input(first + i) for i in range(count)]
        totals = {(i, 0): Variable(zeros()) for i in range(count)}
        for block in loop(self._blocks):
            weights = unpack(kind, (rows + block * size).spaced(self._weights.strides[1], lanes))
            later = ahead + block * lanes * size + _PREFETCH_LEAD
            weights = _prefetching(weights, length, later, lanes * size)
            if copy:
                place = copy + block * length * self._panel_rows
                weights = _copying(weights, place, self._panel_rows)
            add_block(kind, [weights], [x + block for x in inputs], totals, range)
        return totals

    def _multiply_copy(self, row: Value, first: Value, end: Value) -> None:
        tiles = ceil_div(end - first, self._most_tiled)
        for tile in loop(tiles):
            start, stop = (first + (end - first) * i // tiles for i in (tile, tile + 1))
            for count in as_constant(stop - start, self._most_tiled):
                inputs = [self._input(start + i) for i in range(count)]
                places = product(range(count), range(_PANEL_VECTORS))
                totals = {at: Variable(zeros()) for at in places}
                for i, j in totals:
                    (self._output(start + i) + row + j * target().lanes).prefetch(for_writing=True)
                weights = [_vectors_at(self._copy)] * _PANEL_VECTORS
                for block in loop(self._blocks):
                    add_block(self._kind, weights, [x + block for x in inputs], totals, loop)
                self._store(totals, start, row)

    def _input(self, entry: Value) -> InputBlock:
        return self._rounded + self._routing.inputs[entry] * self._blocks

    def _output(self, entry: Value) -> Pointer:
        return self._op.row(self._routing.outputs[entry])

    def _store(self, totals: Totals, first: Value, row: Value) -> None:
        for (i, j), total in totals.items():
            self._output(first + i)[row + j * target().lanes] = total.value


def _vectors_at(start: Pointer) -> Stream:
    """Consecutive vectors. The position is a variable, so a `loop` may read them."""

    def read(position: Variable) -> Value:
        here = Pointer(position.value, start.type)
        position.value = (here + target().lanes).address
        return here.vector()

    return map(read, repeat(Variable(start.address)))


def _copying(vectors: Stream, start: Pointer, stride: int) -> Stream:
    for i, each in enumerate(vectors):
        start[i * stride] = each
        yield each


def _prefetching(vectors: Stream, length: int, start: Pointer, size: int) -> Stream:
    """Spreads the prefetches of `size` bytes over a stream of this length, as a burst stalls."""
    lines = range(0, size, CACHE_LINE)
    for i, each in enumerate(vectors):
        for offset in lines[i * len(lines) // length : (i + 1) * len(lines) // length]:
            (start + offset).prefetch()
        yield each
