"""Finds the cells of the KV cache that a block of tokens attends to, a tile at a time."""

from dataclasses import dataclass

from sessions.backends.llama_cpp.kernels.language import (
    ADDRESS,
    I16,
    I32,
    I64,
    Number,
    Pointer,
    Value,
    Variable,
    loop,
    loop_while,
    minimum,
    vector,
    when,
    where,
)
from sessions.backends.llama_cpp.kernels.source.runtime import CACHE_LINE, Tensor

TILE = 64
"""Cells."""
BLOCK_TOKENS = 32
_MASKED = -0x0400  # The bits of -infinity as an F16.


@dataclass(frozen=True)
class Block:
    """Consecutive tokens of one sequence."""

    sequence: Value
    first_token: Value
    tokens: Value


class Cells:
    """The addresses of one tile's cells, each with all its heads, and each token's mask.

    A cell that no token of the block sees is replaced with one that some token does, since an
    unused cell may hold anything, NaN included.
    """

    BYTES = TILE * (2 * ADDRESS.size + (1 + BLOCK_TOKENS) * I16.size)

    def __init__(self, memory: Pointer) -> None:
        self.keys = memory.to(ADDRESS)
        self.values = self.keys + TILE
        self.is_seen = (self.values + TILE).to(I16)

    def mask(self, token: Number) -> Pointer:
        return self.is_seen + (1 + token) * TILE


class Cache:
    def __init__(self, op: Tensor) -> None:
        self.keys, self.values, self._mask = (op.source(i) for i in (1, 2, 3))
        # If sequences share the cache, this has the cell of each of the mask's columns.
        self._cell_lists = op.source(5)
        columns = Variable(self.keys.shape[1])
        with when(self._cell_lists.exists):
            columns.value = self._cell_lists.shape[0]
        self.columns = columns.value

    def find_cells(self, block: Block, start: Value, step: Value, cells: Cells) -> Value:
        """Fill `cells` with the first tile of which the block sees anything, and return its column.

        The search goes from `start` in steps. It ends past the last column if there is no tile.
        """
        column, is_found = Variable(start), Variable(start != start)
        for _ in loop_while(lambda: (column.value < self.columns) & ~is_found.value):
            is_found.value = self._copy_masks(block, column.value, cells)
            column.value += where(is_found.value, 0, step)
        with when(is_found.value):
            self._copy_addresses(block, column.value, cells)
        return column.value

    def _copy_masks(self, block: Block, column: Value, cells: Cells) -> Value:
        """Returns whether any token sees any cell."""
        count = minimum(self.columns - column, TILE)
        seen = Variable(vector(0, I16)[[0] * TILE])
        for token in loop(block.tokens):
            matrix = block.sequence % self._mask.shape[3]
            mask = self._mask.row(block.first_token + token, 0, matrix, type=I16) + column
            copy = cells.mask(token)
            with when(count == TILE):
                copy[0] = mask.vector(0, TILE)
            with when(count < TILE):
                copy[0] = vector(_MASKED, I16)[[0] * TILE]
                for i in loop(count):
                    copy[i] = mask[i]
            seen.value |= copy.vector(0, TILE) ^ _MASKED
        cells.is_seen[0] = seen.value
        return (seen.value != 0).any()

    def _copy_addresses(self, block: Block, column: Value, cells: Cells) -> None:
        first_seen = Variable(0)
        for _ in loop_while(lambda: cells.is_seen[first_seen.value] == 0):
            first_seen.value += 1
        stream = where(self._cell_lists.exists, 0, block.sequence)
        for i in loop(TILE):
            cell = Variable(column + where(cells.is_seen[i] != 0, i, first_seen.value))
            with when(self._cell_lists.exists):
                cell.value = self._cell_lists.row(block.sequence, type=I32)[cell.value].astype(I64)
            cells.keys[i] = self.keys.bytes(cell.value, 0, stream).address
            cells.values[i] = self.values.bytes(cell.value, 0, stream).address


class Prefetcher:
    """Prefetches the next tile in small, even steps, as memory cannot keep up with a burst."""

    def __init__(self, cells: Cells, exists: Value, cell_bytes: Value, steps: Value) -> None:
        """`steps` is how often `step` will run."""
        self._cells, self._cell_bytes, self._steps = cells, cell_bytes, steps
        self._cell, self._offset = Variable(where(exists, 0, TILE)), Variable(0)
        self._credit = Variable(0)  # Bytes that are due, times `steps`.

    def step(self) -> None:
        cell, offset, credit = self._cell, self._offset, self._credit
        credit.value += TILE * self._cell_bytes
        for _ in loop_while(lambda: (credit.value > 0) & (cell.value < TILE)):
            for addresses in (self._cells.keys, self._cells.values):
                (Pointer(addresses[cell.value]) + offset.value).prefetch(level=2)
            credit.value -= self._steps * CACHE_LINE
            offset.value += CACHE_LINE
            with when(offset.value >= self._cell_bytes):
                offset.value = 0
                cell.value += 1
