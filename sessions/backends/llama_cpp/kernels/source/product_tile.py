"""The arithmetic of a product: a few vectors of rows, times a few inputs.

Each vector lane holds one row of the weights, so there are no horizontal sums. `unpack` turns a
block of those rows into a stream of vectors, and `add_block` reads streams in the same order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from sessions.backends.llama_cpp.kernels.language import (
    F32,
    I8,
    I16,
    I32,
    Number,
    Pointer,
    Value,
    Variable,
    target,
    vector,
)
from sessions.backends.llama_cpp.kernels.source.activations import (
    LARGEST,
    InputBlock,
    words,
)
from sessions.backends.llama_cpp.kernels.source.simd import (
    add_byte_products,
    multiply_byte_pairs,
    multiply_pairs,
    times_sign,
    zeros,
)
from sessions.backends.llama_cpp.kernels.source.weight_types import Bytes, WeightType

Stream = Iterator[Value]
Grid = dict[tuple[int, int], Value]
"""A vector for each input and each stream of weights."""
Totals = dict[tuple[int, int], Variable]


def unpack(kind: WeightType, rows: Sequence[Pointer]) -> Stream:
    """First any minima, in pairs, and their scale. Then each group's quants and its scale."""
    block = kind.decode(Bytes(rows))
    if block.minimum_scale is not None:
        minima = iter(block.group_minima)
        yield from (first | next(minima) << 16 for first in minima)
        yield -block.minimum_scale
    quants, group_scales = iter(block.quants), iter(block.group_scales)
    if _is_signed(kind):
        quants = ((four.view(I8) ^ kind.zero).view(I32) for four in block.quants)
    for _ in range(kind.groups):
        yield from islice(quants, words(kind))
        yield block.scale * next(group_scales).astype(F32) if kind.groups > 1 else block.scale


def unpacked_length(kind: WeightType) -> int:
    """How many vectors `unpack` yields."""
    minima = kind.groups // 2 + 1 if kind.has_minima else 0
    return minima + kind.groups * (words(kind) + 1)


def add_block(
    kind: WeightType,
    weights: Sequence[Stream],
    inputs: Sequence[InputBlock],
    totals: Totals,
    repeat: Callable[[int], Iterable[Number]],
) -> None:
    """Add one block's products to the totals. `repeat` is `range`, which unrolls, or `loop`."""
    sums = {at: Variable(zeros()) for at in totals}
    if kind.has_minima:
        dots = dict.fromkeys(totals, vector(0, I32))
        pairs = [block.sums.to(I32) for block in inputs]
        for at, minima, x in _operands(weights, pairs, range(kind.groups // 2)):
            dots[at] += multiply_pairs(minima, x)
        _add_scaled(sums, dots, weights)
    for group in repeat(kind.groups) if kind.groups > 1 else [0]:
        has_zero = kind.zero and not _is_signed(kind)
        starts = [vector(x.corrections[group] if has_zero else 0, I32) for x in inputs]
        dots = {at: starts[at[0]] for at in totals}
        _add_dots(kind, dots, weights, [block.quants(group) for block in inputs])
        _add_scaled(sums, dots, weights)
    for at, total in totals.items():
        total.value += sums[at].value * inputs[at[0]].scale[0]


def _is_signed(kind: WeightType) -> bool:
    """Without VNNI, whole bytes would overflow. They lose their zero, and inputs take the sign."""
    return kind.zero == 128 and not target().has_vnni


def _add_scaled(sums: Totals, dots: Grid, weights: Sequence[Stream]) -> None:
    scales = [next(stream).view(F32) for stream in weights]
    for at, dot in dots.items():
        sums[at].value += dot.astype(F32) * scales[at[1]]


def _operands(
    weights: Sequence[Stream], inputs: Sequence[Pointer], steps: range
) -> Iterator[tuple[tuple[int, int], Value, Value]]:
    """At each step, pairs the next vector of each stream with the next word of each input."""
    for step in steps:
        vectors = [next(stream) for stream in weights]
        for i, input in enumerate(inputs):
            word = vector(input[step], I32)
            for j, each in enumerate(vectors):
                yield (i, j), each, word


def _add_dots(
    kind: WeightType, dots: Grid, weights: Sequence[Stream], inputs: Sequence[Pointer]
) -> None:
    """Add the dot products of one group's quants."""
    steps = range(words(kind))
    if target().has_vnni:
        for at, quants, x in _operands(weights, inputs, steps):
            dots[at] = add_byte_products(dots[at], quants, x)
    elif _is_signed(kind):
        for at, quants, x in _operands(weights, inputs, steps):
            products = multiply_byte_pairs(abs(quants.view(I8)), times_sign(x, quants))
            dots[at] += multiply_pairs(products, vector(1, I16))
    else:
        # Sums stay in the halves of their lanes for as many steps as cannot overflow.
        run = 32767 // (2 * kind.largest * LARGEST)
        for first in steps[::run]:
            halves = dict.fromkeys(dots, vector(0, I16))
            for at, quants, x in _operands(weights, inputs, steps[first : first + run]):
                halves[at] += multiply_byte_pairs(quants, x)
            for at in dots:
                dots[at] += multiply_pairs(halves[at], vector(1, I16))
