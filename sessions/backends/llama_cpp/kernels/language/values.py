"""Scalars and vectors, with NumPy's operators. A scalar beside a vector is broadcast."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

from sessions.backends.llama_cpp.kernels.language.program import (
    BOOL,
    F32,
    I32,
    I64,
    Type,
    builder,
    target,
)

Number: TypeAlias = "Value | float"
_Operator: TypeAlias = "Callable[[Value, Number], Value]"


def _arithmetic(on_integers: str, on_floats: str = "", *, swapped: bool = False) -> _Operator:
    def apply(left: "Value", right: Number) -> "Value":
        a, b = _alike(right, left) if swapped else _alike(left, right)
        if a.type.is_float:  # `contract` allows a fused multiply-add.
            return a.like(getattr(builder(), on_floats)(a.llvm, b.llvm, flags=["contract"]))
        return a.like(getattr(builder(), on_integers)(a.llvm, b.llvm))

    return apply


def _comparison(symbol: str) -> _Operator:
    def apply(left: "Value", right: Number) -> "Value":
        a, b = _alike(left, right)
        compare = builder().fcmp_ordered if a.type.is_float else builder().icmp_signed
        return Value(compare(symbol, a.llvm, b.llvm), BOOL, a.length)

    return apply


class Value:
    """A scalar, whose `length` is None, or a vector. `//` and `%` take no negative numbers."""

    def __init__(self, llvm: Any, type: Type, length: int | None = None) -> None:
        self.llvm, self.type, self.length = llvm, type, length

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__ = _arithmetic("sub", "fsub")
    __rsub__ = _arithmetic("sub", "fsub", swapped=True)
    __truediv__ = _arithmetic("", "fdiv")
    __rtruediv__ = _arithmetic("", "fdiv", swapped=True)
    __floordiv__ = _arithmetic("udiv")
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return self.like(builder().fneg(self.llvm)) if self.type.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self.like(builder().not_(self.llvm))

    def __abs__(self) -> "Value":
        return self.apply("fabs") if self.type.is_float else where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("A value is not known at build time. Use `when` or `where`.")

    def __len__(self) -> int:
        assert self.length, "a scalar has no length"
        return self.length

    def __getitem__(self, index: int | Iterable[int]) -> "Value":
        """One element, or a vector of the elements at several indices."""
        if isinstance(index, int):
            return Value(builder().extract_element(self.llvm, I32.llvm(index)), self.type)
        return self.shuffle(self, index)

    def shuffle(self, other: "Value", indices: Iterable[int]) -> "Value":
        """The elements at `indices`, where those of `other` are numbered after this vector's."""
        order = constant(list(indices), I32)
        shuffled = builder().shuffle_vector(self.llvm, other.llvm, order.llvm)
        return Value(shuffled, self.type, order.length)

    def broadcast(self, length: int) -> "Value":
        return vector([self], self.type)[[0] * length]

    def astype(self, type: Type) -> "Value":
        """Convert each element. A float loses its fraction, and an integer its high bits."""
        if type == self.type:
            return self
        is_wider = type.bits > self.type.bits
        conversion = {
            (False, False): "sext" if is_wider else "trunc",
            (False, True): "sitofp",
            (True, False): "fptosi",
            (True, True): "fpext" if is_wider else "fptrunc",
        }[self.type.is_float, type.is_float]
        converted = getattr(builder(), conversion)(self.llvm, llvm_type(type, self.length))
        return Value(converted, type, self.length)

    def view(self, type: Type) -> "Value":
        """The same bits, as elements of another type."""
        length = self.length and self.length * self.type.bits // type.bits
        return Value(builder().bitcast(self.llvm, llvm_type(type, length)), type, length)

    def apply(self, function: str) -> "Value":
        """One of LLVM's elementwise functions, such as `sqrt`."""
        length = f"v{self.length}" if self.length else ""
        return call(f"llvm.{function}.{length}{self.type.name}", self.type, self.length, self)

    def fold(self, combine: "Callable[[Value, Value], Value]", length: int = 1) -> "Value":
        """Combine the vector's two halves, again and again, until `length` elements are left."""
        if len(self) == length:
            return self
        half = len(self) // 2
        return combine(self[range(half)], self[range(half, len(self))]).fold(combine, length)

    def sum(self) -> "Value":
        return self.fold(Value.__add__)[0]

    def max(self) -> "Value":
        return self.fold(maximum)[0]

    def any(self) -> "Value":
        return call(f"llvm.vector.reduce.or.v{self.length}i1", BOOL, None, self)

    def like(self, llvm: Any) -> "Value":
        return Value(llvm, self.type, self.length)


def llvm_type(type: Type, length: int | None) -> Any:
    return ir.VectorType(type.llvm, length) if length else type.llvm


def constant(numbers: float | Sequence[float], type: Type) -> Value:
    python_type = float if type.is_float else int
    if not isinstance(numbers, Sequence):
        return Value(type.llvm(python_type(numbers)), type)
    elements = [type.llvm(python_type(number)) for number in numbers]
    return Value(llvm_type(type, len(numbers))(elements), type, len(numbers))


def vector(elements: "Number | Sequence[Value]", type: Type) -> Value:
    """A vector of the given scalars, or a whole register of copies of one number."""
    if not isinstance(elements, Sequence):
        return _as(elements, type, target().vector_bits // type.bits)
    result = llvm_type(type, len(elements))(ir.Undefined)
    for index, element in enumerate(elements):
        result = builder().insert_element(result, element.llvm, I32.llvm(index))
    return Value(result, type, len(elements))


def as_value(number: Number) -> Value:
    """On its own, a Python number is an `I64` or an `F32`."""
    if isinstance(number, Value):
        return number
    return constant(number, I64 if isinstance(number, int) else F32)


def where(condition: Value, if_true: Number, if_false: Number) -> Value:
    a, b = _alike(if_true, if_false)
    return a.like(builder().select(condition.llvm, a.llvm, b.llvm))


def maximum(a: Number, b: Number) -> Value:
    return where(as_value(a > b), a, b)


def minimum(a: Number, b: Number) -> Value:
    return where(as_value(a < b), a, b)


def ceil_div(a: Number, b: Number) -> Value:
    return (as_value(a) + b - 1) // b


def round_up(a: Number, b: Number) -> Value:
    return ceil_div(a, b) * b


def call(name: str, type: Type | None, length: int | None, *arguments: Value) -> Value:
    """Call a C function or an LLVM intrinsic, whose result has this type and length."""
    module = builder().module
    if name not in module.globals:
        result = llvm_type(type, length) if type else ir.VoidType()
        ir.Function(module, ir.FunctionType(result, [each.llvm.type for each in arguments]), name)
    called = builder().call(module.globals[name], [each.llvm for each in arguments])
    return Value(called, type or BOOL, length)


def _alike(a: Number, b: Number) -> tuple[Value, Value]:
    values = [each for each in (a, b) if isinstance(each, Value)] or [as_value(a)]
    widest = max(values, key=lambda value: value.length or 0)
    return _as(a, widest.type, widest.length), _as(b, widest.type, widest.length)


def _as(number: Number, type: Type, length: int | None) -> Value:
    if not isinstance(number, Value):
        return constant([number] * length if length else number, type)
    if number.type != type:
        raise TypeError(f"{number.type.name} and {type.name} do not mix. Use `astype` or `view`.")
    return number.broadcast(length) if length and not number.length else number
