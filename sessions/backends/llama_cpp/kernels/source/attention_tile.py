"""The arithmetic of attention: a few query rows against one tile of the KV cache.

The softmax is online. Scores are in units of log2, as a power of 2 is the cheapest exponential.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

from sessions.backends.llama_cpp.kernels.language import (
    F16,
    F32,
    I16,
    Number,
    Pointer,
    Value,
    Variable,
    loop,
    maximum,
    round_up,
    target,
    vector,
    when,
    where,
)
from sessions.backends.llama_cpp.kernels.source.attention_cells import TILE, Cells, Prefetcher
from sessions.backends.llama_cpp.kernels.source.runtime import Scratch, Tensor
from sessions.backends.llama_cpp.kernels.source.simd import (
    LOG2_E,
    add_up,
    power_of_2,
    transpose,
    zeros,
)
from sessions.backends.llama_cpp.kernels.source.weight_types import WEIGHT_TYPES

_STRIP_VECTORS = 4
"""A strip is the part of a matrix product whose sums fit in registers."""
_STEP = 8
"""Turns of a loop between two steps of the prefetcher."""
_PIECE = 16
"""The dimensions that are copied at once."""
_NO_SCORE = -1e30  # Not -infinity, which cannot be subtracted from itself.


def strip_rows() -> int:
    return target().registers * 3 // 4 // _STRIP_VECTORS


def _strip_width() -> int:
    return _STRIP_VECTORS * target().lanes


@dataclass(frozen=True)
class Sums:
    """The softmax of one query head of one token, over the cells so far."""

    memory: Pointer
    width: Value

    @staticmethod
    def length(width: Value) -> Value:
        return width + 2 * target().lanes

    def __add__(self, rows: Number) -> "Sums":
        return Sums(self.memory + Sums.length(self.width) * rows, self.width)

    @property
    def top(self) -> Pointer:
        """The highest score."""
        return self.memory

    @property
    def total(self) -> Pointer:
        """A vector whose lanes add up to the sum of 2^(score - top)."""
        return self.memory + target().lanes

    @property
    def output(self) -> Pointer:
        """The sum of 2^(score - top) * value."""
        return self.total + target().lanes

    def clear(self) -> None:
        self.top[0] = _NO_SCORE
        for i in loop(self.width + target().lanes, step=target().lanes):
            self.total[i] = zeros()

    def raise_top(self, top: Value) -> None:
        shrink = power_of_2(vector(self.top[0] - top, F32))
        self.top[0] = top
        for i in loop(self.width + target().lanes, step=target().lanes):
            self.total[i] = self.total.vector(i) * shrink


class Tile:
    """One KV head's keys and values for `TILE` cells, copied so that they are close together."""

    def __init__(self, type_name: str, op: Tensor, scratch: Scratch) -> None:
        self._type_name = type_name
        self.key_size, self.value_size = op.source(1).shape[0], op.source(2).shape[0]
        self.value_width = round_up(self.value_size, _strip_width())
        """What the columns past `value_size` hold is never used."""
        self._softcap = op.parameter(2, F32)  # 0 for none.
        self._keys = scratch.own(TILE * self.key_size, F16)  # By dimension and cell.
        # By cell and dimension. It also has room for the keys.
        self._values = scratch.own(TILE * maximum(self.value_width, self.key_size), F16)
        self._scores = scratch.own(strip_rows() * TILE, F32)

    def prefetch_steps(self, strips: Value) -> Value:
        """How often `fill` and so many calls of `attend` step the prefetcher."""
        turns = TILE * (self.key_size + self.value_width) // _strip_width()
        return (2 * TILE + strips * turns) // _STEP

    def fill(self, cells: Cells, key_offset: Value, value_offset: Value, ahead: Prefetcher) -> None:
        """The offsets lead from a cell's address to this head."""

        # Cells are often a multiple of 4 KiB apart, and then evict each other from the CPU's
        # first-level cache. So each is read only once, to the place where the values will go.
        def waiting(cell: Number, d: Number) -> Pointer:
            return self._values + d * TILE + cell * _PIECE

        def value(cell: Number, d: Number) -> Pointer:
            return self._values + cell * self.value_width + d

        self._copy(cells.keys, key_offset, self.key_size, waiting, ahead)
        at_once = 2 * target().lanes
        for d in loop(self.key_size, step=_PIECE):
            for first, part in product(range(0, TILE, at_once), range(0, _PIECE, 8)):
                rows = [waiting(first + i, d).to(I16) + part for i in range(at_once)]
                for i, column in enumerate(transpose(rows)):
                    self._keys[(d + part + i) * TILE + first] = column
        self._copy(cells.values, value_offset, self.value_size, value, ahead)

    def attend(
        self, queries: Pointer, first: Sums, masks: Sequence[Pointer], ahead: Prefetcher
    ) -> None:
        """There is a mask for each row. The rows' queries and sums are consecutive."""
        rows = range(len(masks))
        sums, scores = [first + r for r in rows], [self._scores + r * TILE for r in rows]
        factors = [queries + r * self.key_size for r in rows]
        for i in loop(TILE, step=_strip_width()):
            results = [row + i for row in scores]
            _multiply_strip(factors, self.key_size, self._keys + i, TILE, results, False, ahead)
        with when(self._softcap != 0):
            self._cap(len(masks) * TILE)
        for row in zip(scores, masks, sums, strict=True):
            _to_weights(*row)
        for d in loop(self.value_width, step=_strip_width()):
            results = [row.output + d for row in sums]
            _multiply_strip(scores, TILE, self._values + d, self.value_width, results, True, ahead)

    def _copy(
        self,
        cells: Pointer,
        offset: Value,
        size: Value,
        place: Callable[[Value, Value], Pointer],
        ahead: Prefetcher,
    ) -> None:
        """Copy `size` elements of each cell. A piece goes to `place(cell, its first dimension)`."""
        for first in loop(TILE, step=_STEP):
            ahead.step()
            sources = [Pointer(cells[first + i]) + offset for i in range(_STEP)]
            for d in loop(size, step=_PIECE):
                for i, source in enumerate(sources):
                    place(first + i, d)[0] = self._piece(source, d)

    def _piece(self, head: Pointer, d: Value) -> Value:
        """The elements from dimension `d` on, as F16."""
        if self._type_name == "F16":
            return head.to(F16).vector(d, _PIECE)
        kind = WEIGHT_TYPES["Q8_0"]
        block = head + d // kind.block * kind.block_bytes
        quants = block.vector(F16.size + d % kind.block, _PIECE)
        return (quants.astype(F32) * block.to(F16)[0].astype(F32)).astype(F16)

    def _cap(self, count: int) -> None:
        """Replace each score with limit * tanh(score / limit)."""
        for i in loop(count, step=target().lanes):
            score = self._scores.vector(i)
            decay = power_of_2(abs(score) * (-2 / self._softcap))
            size = self._softcap * LOG2_E * (1 - decay) / (1 + decay)
            self._scores[i] = where(score < 0, -size, size)


def _to_weights(scores: Pointer, mask: Pointer, sums: Sums) -> None:
    """Replace one row's scores with 2^(score + mask - top), and add them to its total."""
    starts = range(0, TILE, target().lanes)
    masked = [scores.vector(i) + mask.to(F16).vector(i).astype(F32) * LOG2_E for i in starts]
    tops = reduce(maximum, masked)
    with when((tops > sums.top[0]).any()):
        sums.raise_top(tops.max())
    top = vector(sums.top[0], F32)
    weights = [power_of_2(score - top) for score in masked]
    for i, weight in zip(starts, weights, strict=True):
        scores[i] = weight
    sums.total[0] = add_up([sums.total.vector(), *weights])


def _multiply_strip(
    a: Sequence[Pointer],
    depth: Number,
    b: Pointer,
    width: Number,
    c: Sequence[Pointer],
    adds: bool,
    ahead: Prefetcher,
) -> None:
    """Add the product of the rows `a` and a strip of `b` to the rows `c`, or set `c` to it."""
    rows, columns = range(len(a)), range(0, _strip_width(), target().lanes)
    sums = {
        (r, j): Variable(c[r].vector(j) if adds else zeros()) for r, j in product(rows, columns)
    }
    for first in loop(depth, step=_STEP):
        for i in loop(first + _STEP, start=first):
            factors = [vector(row[i], F32) for row in a]
            for j in columns:
                column = (b + i * width).vector(j).astype(F32)
                for r in rows:
                    sums[r, j].value += factors[r] * column
        ahead.step()
    for (r, j), total in sums.items():
        c[r][j] = total.value
