"""Flash attention over an F16 or a Q8_0 KV cache.

A task takes a block of one sequence's tokens, with all their heads, through the cache tile by tile.
So a cell is read once for the whole block, and memory is read in order. If there are too few blocks
for the threads, several tasks split a block's tiles, and their sums are merged.
"""

from collections.abc import Iterator

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from sessions.backends.llama_cpp.kernels.language import (
    F32,
    Number,
    Value,
    Variable,
    as_constant,
    ceil_div,
    loop,
    loop_while,
    maximum,
    minimum,
    target,
    vector,
    when,
    where,
)
from sessions.backends.llama_cpp.kernels.source.attention_cells import (
    BLOCK_TOKENS,
    TILE,
    Block,
    Cache,
    Cells,
    Prefetcher,
)
from sessions.backends.llama_cpp.kernels.source.attention_tile import Sums, Tile, strip_rows
from sessions.backends.llama_cpp.kernels.source.runtime import Scratch, Tensor, Thread
from sessions.backends.llama_cpp.kernels.source.simd import LOG2_E, power_of_2, zeros

_LARGEST_HEAD = 512
_TASKS_PER_THREAD = 4  # Then it matters little if some take longer than others.


class Attention:
    @staticmethod
    def requirements(type_name: str, op: Tensor) -> Iterator[Value]:
        queries, keys, values, mask = (op.source(i) for i in range(4))
        for cache in (keys, values):
            size = cache.shape[0]
            yield cache.has_rows_of(type_name) & (size % 16 == 0) & (size <= _LARGEST_HEAD)
        yield queries.has_rows_of("F32") & op.has_rows_of("F32")
        has_alibi = op.parameter(1, F32) != 0
        yield (keys.shape[2] == values.shape[2]) & ~has_alibi & mask.exists
        yield mask.has_rows_of("F16") & (mask.shape[2] == 1)

    def __init__(self, type_name: str, op: Tensor, scratch: Scratch) -> None:
        self._op, self._cache, self._tile = op, Cache(op), Tile(type_name, op, scratch)
        _, self._tokens, self._heads, sequences = op.source(0).shape
        self._kv_heads = self._cache.keys.shape[2]
        self._group = self._heads // self._kv_heads  # So many query heads share a KV head.
        block, size = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
        head_size = maximum(self._tile.key_size, self._tile.value_size)
        self._cell_bytes = self._kv_heads * head_size // block * size

        threads, tiles = scratch.threads, ceil_div(self._cache.columns, TILE)
        # A short context has too few tiles to split among many threads, so it gets smaller blocks.
        fewest = maximum(
            ceil_div(2 * threads, sequences * tiles), ceil_div(self._tokens, BLOCK_TOKENS)
        )
        self._block_tokens = ceil_div(self._tokens, fewest)
        self._blocks_per_sequence = ceil_div(self._tokens, self._block_tokens)
        self._blocks = self._blocks_per_sequence * sequences
        wanted = ceil_div(_TASKS_PER_THREAD * threads, self._blocks)
        self._splits = minimum(minimum(threads, tiles), wanted)

        rows = self._block_tokens * self._heads
        self._queries = scratch.own(rows * self._tile.key_size, F32)
        self._cells = scratch.own(2 * Cells.BYTES)  # This tile's and the next one's.
        # Sums are kept for each task if they will be merged, and otherwise for each thread.
        kept = where(self._splits > 1, self._blocks * self._splits, threads)
        self._sums = scratch.arrays(kept, rows * Sums.length(self._tile.value_width), F32)

    def run(self, thread: Thread) -> None:
        splits = self._splits
        for task in thread.tasks(self._blocks * splits):
            block, kept = self._block(task // splits), where(splits > 1, task, thread.index)
            self._start(block, kept)
            self._attend(block, task % splits, kept)
            with when(splits == 1):
                for row in loop(block.tokens * self._heads):
                    self._finish(block, row, kept)
        with when(splits > 1):
            thread.barrier()
            for index in loop(self._blocks):
                block = self._block(index)
                start, end = thread.share(block.tokens * self._heads)
                for row in loop(end, start=start):
                    self._finish(block, row, index * splits)

    def _block(self, index: Value) -> Block:
        """Later tokens see more cells, so their blocks go first."""
        count = self._blocks_per_sequence
        first = (count - 1 - index % count) * self._block_tokens
        return Block(index // count, first, minimum(self._block_tokens, self._tokens - first))

    def _token_and_head(self, block: Block, row: Value) -> tuple[Value, Value]:
        """A row is one query head of one token. The rows that share a KV head are consecutive."""
        group = row // self._group
        head = group // block.tokens * self._group + row % self._group
        return block.first_token + group % block.tokens, head

    def _sums_of(self, kept: Number, row: Number) -> Sums:
        return Sums(self._sums[kept], self._tile.value_width) + row

    def _start(self, block: Block, kept: Value) -> None:
        scale, size = self._op.parameter(0, F32) * LOG2_E, self._tile.key_size
        for row in loop(block.tokens * self._heads):
            query = self._op.source(0).row(*self._token_and_head(block, row), block.sequence)
            for d in loop(size, step=target().lanes):
                self._queries[row * size + d] = query.vector(d) * scale
            self._sums_of(kept, row).clear()

    def _attend(self, block: Block, split: Value, kept: Value) -> None:
        cache, tile, step = self._cache, self._tile, self._splits * TILE
        rows = block.tokens * self._group  # For each KV head.
        prefetch_steps = self._kv_heads * tile.prefetch_steps(ceil_div(rows, strip_rows()))
        turn = Variable(0)
        column = Variable(cache.find_cells(block, split * TILE, step, Cells(self._cells)))
        for _ in loop_while(lambda: column.value < cache.columns):
            cells, later = (Cells(self._cells + (turn.value ^ i) * Cells.BYTES) for i in (0, 1))
            turn.value ^= 1
            column.value = cache.find_cells(block, column.value + step, step, later)
            has_later = column.value < cache.columns
            ahead = Prefetcher(later, has_later, self._cell_bytes, prefetch_steps)
            for head in loop(self._kv_heads):
                offsets = head * cache.keys.strides[2], head * cache.values.strides[2]
                tile.fill(cells, *offsets, ahead)
                for row in loop(rows, step=strip_rows()):
                    first = head * rows + row
                    queries = self._queries + first * tile.key_size
                    for count in as_constant(minimum(rows - row, strip_rows()), strip_rows()):
                        masks = [cells.mask((row + r) // self._group) for r in range(count)]
                        tile.attend(queries, self._sums_of(kept, first), masks, ahead)

    def _finish(self, block: Block, row: Value, first_kept: Value) -> None:
        """Merge one row's sums from all splits. A sink is one more score, which has no value."""
        token, head = self._token_and_head(block, row)
        sinks, sink = self._op.source(4), Variable(float("-inf"))
        with when(sinks.exists):
            sink.value = sinks.row()[head] * LOG2_E

        def each_split() -> Iterator[Sums]:
            return (self._sums_of(first_kept + split, row) for split in loop(self._splits))

        top = Variable(sink.value)
        for sums in each_split():
            top.value = maximum(top.value, sums.top[0])
        total = Variable(power_of_2(sink.value - top.value))
        for sums in each_split():
            sums.top[0] = power_of_2(sums.top[0] - top.value)  # From here on, the split's weight.
            total.value += sums.top[0] * sums.total.vector().sum()
        inverse = vector(where(total.value == 0, 0.0, 1 / total.value), F32)  # All may be masked.
        result = self._op.row(head, token, block.sequence)
        for d in loop(self._tile.value_size, step=target().lanes):
            merged = Variable(zeros())
            for sums in each_split():
                merged.value += sums.top[0] * sums.output.vector(d)
            result[d] = merged.value * inverse
