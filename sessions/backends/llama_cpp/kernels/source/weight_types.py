"""ggml's quantised types, each as a function that decodes a block.

A function decodes the blocks of several rows at once, with one row in each vector lane. A vector of
quants has four consecutive quants of a row in each lane, as unsigned bytes. Decoding is lazy, so
that a vector is computed just before its use, and stays in a register.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from sessions.backends.llama_cpp.kernels.language import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Pointer,
    Value,
    constant,
    vector,
    where,
)
from sessions.backends.llama_cpp.kernels.source.simd import SEGMENT, look_up, transpose

_EACH_BYTE = 0x01010101
_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class Bytes:
    """The bytes of one block in each of several rows. Offsets are from the block's start."""

    def __init__(self, rows: Sequence[Pointer]) -> None:
        self._rows = rows
        self._segments: dict[int, list[Value]] = {}

    def words(self, offset: int, size: int = SEGMENT) -> Iterator[Value]:
        """Four bytes of each row at a time."""
        for start in range(offset, offset + size, SEGMENT):
            if start not in self._segments:
                self._segments[start] = transpose([(row + start).to(I32) for row in self._rows])
            yield from self._segments[start]

    def fields(self, offset: int, size: int, *, bits: int, run: int) -> Iterator[Value]:
        """Numbers that share bytes: a run of bytes gives all its lowest fields, then the next."""
        for start in range(offset, offset + size, run):
            for shift in range(0, 8, bits):
                for word in self.words(start, run):
                    yield word >> shift & (2**bits - 1) * _EACH_BYTE

    def half(self, offset: int) -> Value:
        halves = vector([(row + offset).to(I16)[0] for row in self._rows], I16)
        return halves.view(F16).astype(F32)


@dataclass(frozen=True)
class Block:
    """weight = scale * group's scale * (quant - zero) - minimum_scale * group's minimum."""

    scale: Value
    quants: Iterable[Value]
    group_scales: Iterable[Value] = ()
    minimum_scale: Value | None = None
    group_minima: Iterable[Value] = ()


@dataclass(frozen=True)
class WeightType:
    name: str
    decode: Callable[[Bytes], Block]
    largest: int
    """The largest quant."""
    zero: int = 0
    group: int = 32
    """How many consecutive weights share all their scales."""
    has_minima: bool = False

    @property
    def block(self) -> int:
        """The weights in a block."""
        return GGML_QUANT_SIZES[GGMLQuantizationType[self.name]][0]

    @property
    def block_bytes(self) -> int:
        return GGML_QUANT_SIZES[GGMLQuantizationType[self.name]][1]

    @property
    def groups(self) -> int:
        return self.block // self.group


def _q4_0(block: Bytes) -> Block:
    return Block(block.half(0), block.fields(2, 16, bits=4, run=16))


def _q5_0(block: Bytes) -> Block:
    fifth_bits = next(block.words(2)).view(I8)

    def with_fifth_bit(index: int, quants: Value) -> Value:
        """Weight number n has its fifth bit in bit n of the word."""
        own_byte = fifth_bits[[i // 4 * 4 + index // 2 for i in range(len(fifth_bits))]]
        own_bit = constant([1 << (4 * index + i % 4) % 8 for i in range(len(fifth_bits))], I8)
        low = quants.view(I8)
        return (low | where((own_byte & own_bit) == own_bit, vector(16, I8), 0)).view(I32)

    low_bits = block.fields(6, 16, bits=4, run=16)
    return Block(block.half(0), (with_fifth_bit(*each) for each in enumerate(low_bits)))


def _q8_0(block: Bytes) -> Block:
    return Block(block.half(0), (word ^ 0x80 * _EACH_BYTE for word in block.words(2, 32)))


def _mxfp4(block: Bytes) -> Block:
    exponent = _byte(next(block.words(0)), 0)
    table = [value + 12 for value in _TWICE_FP4_VALUES]
    quants = (look_up(table, index) for index in block.fields(1, 16, bits=4, run=16))
    return Block((exponent << 23).view(F32) * 0.5, quants)


def _iq4_nl(block: Bytes) -> Block:
    return Block(block.half(0), _iq4_quants(block, 2, 16))


def _iq4_xs(block: Bytes) -> Block:
    first, low, *_ = block.words(0)
    scales = ((low >> 4 * i & 15 | (first >> 16 + 2 * i & 3) << 4) - 32 for i in range(8))
    return Block(_half(first, 0), _iq4_quants(block, 8, 128), scales)


def _iq4_quants(block: Bytes, offset: int, size: int) -> Iterator[Value]:
    for index in block.fields(offset, size, bits=4, run=16):
        yield look_up(_IQ4_VALUES, index) ^ 0x80 * _EACH_BYTE


def _q4_k(block: Bytes) -> Block:
    return _with_minima(block, block.fields(16, 128, bits=4, run=32))


def _q5_k(block: Bytes) -> Block:
    low, high = block.fields(48, 128, bits=4, run=32), block.fields(16, 32, bits=1, run=32)
    return _with_minima(block, _join(low, high))


def _q6_k(block: Bytes) -> Block:
    low, high = block.fields(0, 128, bits=4, run=64), block.fields(128, 64, bits=2, run=32)
    scales = (word << 24 - 8 * i >> 24 for word in block.words(192) for i in range(4))
    return Block(block.half(208), _join(low, high), scales)


def _with_minima(block: Bytes, quants: Iterable[Value]) -> Block:
    """The block starts with two halves, and then 8 scales and 8 minima of 6 bits in three words.

    The first four of each have a word to themselves. The other four have their low bits in the
    last word, and their high bits in what the first four leave.
    """
    halves, scales, minima, last = block.words(0)

    def unpack(word: Value, low_bits: Value) -> Iterator[Value]:
        first = word & 63 * _EACH_BYTE
        second = low_bits & 15 * _EACH_BYTE | word >> 2 & 48 * _EACH_BYTE
        return (_byte(four, i) for four in (first, second) for i in range(4))

    scale, minimum_scale = _half(halves, 0), _half(halves, 1)
    return Block(scale, quants, unpack(scales, last), minimum_scale, unpack(minima, last >> 4))


def _join(low_bits: Iterable[Value], high_bits: Iterable[Value]) -> Iterator[Value]:
    return (low | high << 4 for low, high in zip(low_bits, high_bits, strict=True))


def _byte(word: Value, index: int) -> Value:
    return word >> 8 * index & 255


def _half(word: Value, index: int) -> Value:
    return word.view(I16)[range(index, 2 * len(word), 2)].view(F16).astype(F32)


WEIGHT_TYPES = {
    kind.name: kind
    for kind in (
        WeightType("Q4_K", _q4_k, largest=15, has_minima=True),
        WeightType("Q5_K", _q5_k, largest=31, has_minima=True),
        WeightType("Q6_K", _q6_k, largest=63, zero=32, group=16),
        WeightType("IQ4_XS", _iq4_xs, largest=255, zero=128),
        WeightType("Q4_0", _q4_0, largest=15, zero=8),
        WeightType("Q5_0", _q5_0, largest=31, zero=16),
        WeightType("Q8_0", _q8_0, largest=255, zero=128),
        WeightType("IQ4_NL", _iq4_nl, largest=255, zero=128),
        WeightType("MXFP4", _mxfp4, largest=24, zero=12),
    )
}
