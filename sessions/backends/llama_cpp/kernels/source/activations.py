"""A product's inputs, rounded to 8 bits in blocks that match those of the weights."""

from dataclasses import dataclass
from functools import reduce

from sessions.backends.llama_cpp.kernels.language import (
    F32,
    I8,
    I16,
    I32,
    Number,
    Pointer,
    Value,
    maximum,
    target,
)
from sessions.backends.llama_cpp.kernels.source.simd import add_up, rounded
from sessions.backends.llama_cpp.kernels.source.weight_types import WeightType

LARGEST = 127


def words(kind: WeightType) -> int:
    """How many words of 32 bits the quants of a group fill."""
    return kind.group // I32.size


def block_bytes(kind: WeightType) -> int:
    return kind.groups * words(kind) * I32.size + F32.size + kind.groups * I32.size


@dataclass(frozen=True)
class InputBlock:
    """Signed quants, their scale, and what each group's sum contributes to a dot product."""

    kind: WeightType
    start: Pointer

    def __add__(self, blocks: Number) -> "InputBlock":
        return InputBlock(self.kind, self.start + blocks * block_bytes(self.kind))

    def quants(self, group: Number) -> Pointer:
        """A word at a time."""
        return self.start.to(I32) + group * words(self.kind)

    @property
    def scale(self) -> Pointer:
        return self.quants(self.kind.groups).to(F32)

    @property
    def sums(self) -> Pointer:
        """For weights with minima: the sum of each group's quants."""
        return (self.scale + 1).to(I16)

    @property
    def corrections(self) -> Pointer:
        """For weights with a zero: each group's sum, times minus that zero."""
        return (self.scale + 1).to(I32)

    def fill(self, inputs: Pointer) -> None:
        kind, lanes = self.kind, target().lanes
        starts = range(0, kind.block, lanes)
        magnitudes = reduce(maximum, (abs(inputs.vector(i)) for i in starts))
        largest = maximum(magnitudes.max(), 1e-30)
        self.scale[0] = largest * (1 / LARGEST)
        inverse = LARGEST / largest
        for group in range(kind.groups):
            quants: list[Value] = []
            for i in range(group * kind.group, (group + 1) * kind.group, lanes):
                quants.append(rounded(inputs.vector(i) * inverse))
                self.start.to(I8)[i] = quants[-1].astype(I8)
            total = add_up(quants).sum().astype(I16)
            if kind.has_minima:
                self.sums[group] = total
            else:
                self.corrections[group] = total.astype(I32) * -kind.zero
