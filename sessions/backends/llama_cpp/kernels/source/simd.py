"""Vector functions that several kernels use, and the x86 instructions that have no operator."""

from collections.abc import Sequence
from functools import reduce

from sessions.backends.llama_cpp.kernels.language import (
    F32,
    I8,
    I16,
    I32,
    Pointer,
    Value,
    call,
    constant,
    target,
    vector,
    where,
)

SEGMENT = 16
"""The bytes of a register within which x86 shuffles cheaply."""
LOG2_E = 1.44269504
# Adding this to a small float rounds it to an integer, which is then in the sum's low bits.
_ROUNDER = 1.5 * 2**23


def zeros() -> Value:
    return vector(0, F32)


def rounded(x: Value) -> Value:
    """The nearest integers, in the low 16 bits of each lane."""
    return (x + _ROUNDER).view(I32)


def power_of_2(x: Value) -> Value:
    """For x < 128, with a relative error of 3e-6. Below 2^-64 it is 0, as subnormals are slow."""
    shifted = x + _ROUNDER
    f = x - (shifted - _ROUNDER)
    power = (((0.00957010 * f + 0.05591786) * f + 0.24024745) * f + 0.69312181) * f + 0.99999926
    return where(x < -64, 0, (power.view(I32) + (shifted.view(I32) << 23)).view(F32))


def concatenate(vectors: Sequence[Value]) -> Value:
    """Join 1, 2, 4, … vectors of one length."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    low, high = concatenate(vectors[:half]), concatenate(vectors[half:])
    return low.shuffle(high, range(2 * len(low)))


def add_up(terms: Sequence[Value]) -> Value:
    return reduce(Value.__add__, terms)


def transpose(rows: Sequence[Pointer]) -> list[Value]:
    """Read a segment from each row, and return its columns. A column fills a register."""
    count = SEGMENT // rows[0].type.size
    columns = [concatenate([row.vector(0, count) for row in rows[i::count]]) for i in range(count)]
    for _ in range(count.bit_length() - 1):
        pairs = zip(columns[: count // 2], columns[count // 2 :], strict=True)
        columns = [_interleave(a, b, half) for a, b in pairs for half in (0, 1)]
    return columns


def _interleave(a: Value, b: Value, half: int) -> Value:
    """Alternate between the elements of `a` and `b`, from one half of each segment."""
    count = SEGMENT // a.type.size
    taken = [i for i in range(len(a)) if i % count // (count // 2) == half]
    return a.shuffle(b, [index for i in taken for index in (i, len(a) + i)])


def look_up(table: Sequence[int], indices: Value) -> Value:
    """Replace each byte, from 0 to 15, with that entry of the table."""
    entries = constant([*table] * (target().lanes // 4), I8)
    name = {256: "llvm.x86.avx2.pshuf.b", 512: "llvm.x86.avx512.pshuf.b.512"}[target().vector_bits]
    return call(name, I8, len(entries), entries, indices.view(I8)).view(I32)


def times_sign(x: Value, signs: Value) -> Value:
    """Each byte of `x`, times the sign of that of `signs`. It is AVX2 only."""
    return call("llvm.x86.avx2.psign.b", I8, 32, x.view(I8), signs.view(I8))


def multiply_pairs(a: Value, b: Value) -> Value:
    """In each lane, the dot product of two pairs of 16-bit integers."""
    name = {256: "llvm.x86.avx2.pmadd.wd", 512: "llvm.x86.avx512.pmaddw.d.512"}
    return call(name[target().vector_bits], I32, target().lanes, a.view(I16), b.view(I16))


def multiply_byte_pairs(unsigned: Value, signed: Value) -> Value:
    """In each half of a lane, the dot product of two pairs of bytes. It is AVX2 only."""
    return call("llvm.x86.avx2.pmadd.ub.sw", I16, 16, unsigned.view(I8), signed.view(I8))


def add_byte_products(total: Value, unsigned: Value, signed: Value) -> Value:
    """Add to each lane the dot product of two sets of four bytes. It is VNNI only."""
    return call("llvm.x86.avx512.vpdpbusd.512", I32, 16, total, unsigned.view(I8), signed.view(I8))
