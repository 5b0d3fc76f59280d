"""The control flow of the compiled code. Leave a loop only by its end: `break` has no meaning."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from sessions.backends.llama_cpp.kernels.language.program import I64, Program, Type, builder
from sessions.backends.llama_cpp.kernels.language.values import Number, Value, as_value


@contextmanager
def function(program: Program, name: str, *parameters: Type) -> Iterator[list[Value]]:
    """The block writes the body of a function that returns an `I64`. Yields its arguments."""
    with program.function(name, I64, parameters) as arguments:
        yield [Value(*each) for each in zip(arguments, parameters, strict=True)]


class Variable:
    """Carries a value from one turn of a `loop` to the next, or out of a `when`."""

    def __init__(self, initial: Number) -> None:
        self._initial = as_value(initial)
        at_entry = ir.IRBuilder()
        at_entry.position_at_start(builder().function.entry_basic_block)
        self._place = at_entry.alloca(self._initial.llvm.type)
        self.value = self._initial

    @property
    def value(self) -> Value:
        return self._initial.like(builder().load(self._place))

    @value.setter
    def value(self, value: Number) -> None:
        builder().store(as_value(value).llvm, self._place)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.llvm):
        yield


def loop_while(condition: Callable[[], Value]) -> Iterator[None]:
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().llvm, body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(after)


def loop(stop: Number, *, start: Number = 0, step: Number = 1) -> Iterator[Value]:
    index = Variable(start)
    for _ in loop_while(lambda: index.value < stop):
        yield index.value
        index.value += step


def as_constant(count: Value, most: int) -> Iterator[int]:
    """Compiles the body for each number from 1 to `most`, and runs the copy for `count`."""
    for number in range(1, most + 1):
        with when(count == number):
            yield number


def leave(result: Number) -> None:
    """Return from the compiled function. Use it last in a `when`, or last in the function."""
    builder().ret(as_value(result).llvm)
