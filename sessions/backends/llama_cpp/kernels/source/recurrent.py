"""The ops of a hybrid model's recurrent layers."""

from collections.abc import Iterator

from sessions.backends.llama_cpp.kernels.language import (
    F32,
    I32,
    I64,
    Pointer,
    Value,
    Variable,
    call,
    choose,
    loop,
    target,
)
from sessions.backends.llama_cpp.kernels.source.runtime import CACHE_LINE, Scratch, Tensor, Thread
from sessions.backends.llama_cpp.kernels.source.simd import add_up, transpose, zeros

_TAPS = 4
_ROWS_AT_ONCE = 4
_ROWS_IN_CACHE = 32
"""So many rows of a state go through all tokens together, in the CPU's first-level cache."""


class Convolution:
    """Each channel's last four inputs, times that channel's weights. A lane holds a channel."""

    @staticmethod
    def requirements(type_name: str, op: Tensor) -> Iterator[Value]:
        inputs, weights = op.source(0), op.source(1)
        yield inputs.has_rows_of(type_name) & weights.has_rows_of(type_name)
        yield (weights.shape[0] == _TAPS) & (op.shape[0] % target().lanes == 0)

    def __init__(self, type_name: str, op: Tensor, scratch: Scratch) -> None:
        self._op = op

    def run(self, thread: Thread) -> None:
        op, lanes = self._op, target().lanes
        channels, tokens, sequences, _ = op.shape

        def taps(tensor: Tensor, first: Pointer) -> list[Value]:
            return transpose([row.to(F32) for row in first.spaced(tensor.strides[1], lanes)])

        start, end = thread.share(channels // lanes)
        for sequence in loop(sequences):
            for channel in loop(end * lanes, start=start * lanes, step=lanes):
                weights = taps(op.source(1), op.source(1).bytes(channel))
                history = op.source(0).bytes(channel, sequence)
                for token in loop(tokens):
                    inputs = taps(op.source(0), history + token * F32.size)
                    products = [x * weight for x, weight in zip(inputs, weights, strict=True)]
                    op.row(token, sequence)[channel] = add_up(products)


class DeltaRule:
    """The gated delta rule. For each token, each row of a head's square state becomes

        row = decay * row + change * key, where change = beta * (value - decay * row · key),

    and gives the output row · query. The result holds the outputs, and then the states after the
    last few tokens, newest first.
    """

    @staticmethod
    def requirements(type_name: str, op: Tensor) -> Iterator[Value]:
        """ggml has checked the types and the strides."""
        has_one_decay_per_head = op.source(3).shape[0] == 1
        yield has_one_decay_per_head & (op.source(2).shape[0] % _ROWS_IN_CACHE == 0)

    def __init__(self, type_name: str, op: Tensor, scratch: Scratch) -> None:
        self._op = op
        self._size, self._heads, self._tokens, self._sequences = op.source(2).shape
        self._working_state = scratch.own(_ROWS_IN_CACHE * self._size, F32)

    def run(self, thread: Thread) -> None:
        op, size, heads, tokens = self._op, self._size, self._heads, self._tokens
        outputs = op.row()
        states = outputs + size * heads * tokens * self._sequences
        oldest_kept = op.parameter(0, I32).astype(I64) - 1
        rows, scale = size * heads * self._sequences, 1 / size.astype(F32).apply("sqrt")
        start, end = thread.share(rows // _ROWS_IN_CACHE)
        for first in loop(end * _ROWS_IN_CACHE, start=start * _ROWS_IN_CACHE, step=_ROWS_IN_CACHE):
            sequence, head, row = first // size // heads, first // size % heads, first % size
            before = Variable((op.source(5).row() + first * size).address)
            for token in loop(tokens):
                age = tokens - 1 - token
                kept = states + (age * rows + first) * size
                after = choose(age <= oldest_kept, kept, self._working_state)
                for i in range(5):
                    ahead = self._input(i, head, token + 1, sequence)
                    for offset in loop(size if i < 3 else 1, step=CACHE_LINE // F32.size):
                        (ahead + offset).prefetch()
                output = outputs + ((sequence * tokens + token) * heads + head) * size + row
                inputs = [self._input(i, head, token, sequence) for i in range(5)]
                self._step(inputs, row, Pointer(before.value, F32), after, output, scale)
                before.value = after.address

    def _input(self, index: int, head: Value, token: Value, sequence: Value) -> Pointer:
        """Several heads and sequences may share a query or a key."""
        tensor = self._op.source(index)
        sharing = self._sequences // tensor.shape[3]
        return tensor.row(head % tensor.shape[1], token, sequence // sharing)

    def _step(
        self,
        inputs: list[Pointer],
        first_row: Value,
        before: Pointer,
        after: Pointer,
        output: Pointer,
        scale: Value,
    ) -> None:
        query, key, value, log_decay, beta = inputs
        size, lanes = self._size, target().lanes
        decay = call("expf", F32, None, log_decay[0])
        [[overlap]] = self._dot_products([key], [query])
        for first in loop(_ROWS_IN_CACHE, step=_ROWS_AT_ONCE):
            rows = [first + i for i in range(_ROWS_AT_ONCE)]
            old, new = ([state + row * size for row in rows] for state in (before, after))
            dots = self._dot_products(old, [key, query])
            changes = []
            for row, (with_key, with_query) in zip(rows, dots, strict=True):
                changes.append(beta[0] * (value[first_row + row] - decay * with_key))
                output[row] = (decay * with_query + changes[-1] * overlap) * scale
            for i in loop(size, step=lanes):
                keys = key.vector(i)
                decayed = [decay * row.vector(i) for row in old]
                for place, rest, change in zip(new, decayed, changes, strict=True):
                    place[i] = rest + change * keys

    def _dot_products(self, rows: list[Pointer], others: list[Pointer]) -> list[list[Value]]:
        sums = [[Variable(zeros()) for _ in others] for _ in rows]
        for i in loop(self._size, step=target().lanes):
            factors = [other.vector(i) for other in others]
            for row, totals in zip(rows, sums, strict=True):
                elements = row.vector(i)
                for factor, total in zip(factors, totals, strict=True):
                    total.value += elements * factor
        return [[total.value.sum() for total in totals] for totals in sums]
