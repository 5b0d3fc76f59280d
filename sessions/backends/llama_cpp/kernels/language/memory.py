"""Typed pointers, through which all loads and stores go. None needs to be aligned."""

from dataclasses import dataclass

from sessions.backends.llama_cpp.kernels.language.program import (
    ADDRESS,
    I8,
    I32,
    I64,
    Type,
    builder,
    target,
)
from sessions.backends.llama_cpp.kernels.language.values import (
    Number,
    Value,
    as_value,
    call,
    constant,
    llvm_type,
    where,
)


@dataclass(frozen=True)
class Pointer:
    """Offsets count elements, as in C."""

    address: Value
    type: Type = I8

    def __add__(self, offset: Number) -> "Pointer":
        steps = [as_value(offset).llvm]
        moved = builder().gep(self.address.llvm, steps, source_etype=self.type.llvm)
        return Pointer(Value(moved, ADDRESS), self.type)

    def to(self, type: Type) -> "Pointer":
        return Pointer(self.address, type)

    def spaced(self, stride: Value, count: int) -> list["Pointer"]:
        """So many pointers from here on, in a form that takes few registers to address."""
        return [self + stride * (i // 4 * 4) + stride * (i % 4) for i in range(count)]

    def aligned(self, size: int) -> "Pointer":
        """The first address from here on that is a multiple of `size`, a power of 2."""
        number = Value(builder().ptrtoint(self.address.llvm, I64.llvm), I64)
        return (self.to(I8) + (-number & size - 1)).to(self.type)

    def __getitem__(self, offset: Number) -> Value:
        return (self + offset).load(None)

    def __setitem__(self, offset: Number, value: Number) -> None:
        """Store a scalar, or a vector from there on."""
        (self + offset).store(value if isinstance(value, Value) else constant(value, self.type))

    def vector(self, offset: Number = 0, length: int | None = None) -> Value:
        """By default, an element for each lane."""
        return (self + offset).load(length or target().lanes)

    def load(self, length: int | None) -> Value:
        loaded = builder().load(self.address.llvm, typ=llvm_type(self.type, length), align=1)
        return Value(loaded, self.type, length)

    def store(self, value: Value) -> None:
        builder().store(value.llvm, self.address.llvm, align=1)

    def prefetch(self, *, level: int = 1, for_writing: bool = False) -> None:
        """Start to fetch a line into this level of the CPU's cache. Any address will do."""
        options = (constant(option, I32) for option in (for_writing, 4 - level, 1))
        call("llvm.prefetch.p0", None, None, self.address, *options)


def choose(condition: Value, if_true: Pointer, if_false: Pointer) -> Pointer:
    return Pointer(where(condition, if_true.address, if_false.address), if_true.type)
