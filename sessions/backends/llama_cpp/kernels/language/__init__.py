"""A small language for kernels, embedded in Python and compiled by LLVM.

A kernel is a Python function that runs once, at build time. Its values stand for numbers that
exist only later, and each operator on them emits an instruction. So Python's own `for` unrolls and
its `if` specialises, while `loop` and `when` become the compiled code's control flow.
"""

from sessions.backends.llama_cpp.kernels.language.control import (
    Variable,
    as_constant,
    function,
    leave,
    loop,
    loop_while,
    when,
)
from sessions.backends.llama_cpp.kernels.language.memory import Pointer, choose
from sessions.backends.llama_cpp.kernels.language.program import (
    ADDRESS,
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    Program,
    Type,
    target,
)
from sessions.backends.llama_cpp.kernels.language.values import (
    Number,
    Value,
    call,
    ceil_div,
    constant,
    maximum,
    minimum,
    round_up,
    vector,
    where,
)

__all__ = [
    "ADDRESS",
    "F16",
    "F32",
    "I8",
    "I16",
    "I32",
    "I64",
    "Number",
    "Pointer",
    "Program",
    "Type",
    "Value",
    "Variable",
    "as_constant",
    "call",
    "ceil_div",
    "choose",
    "constant",
    "function",
    "leave",
    "loop",
    "loop_while",
    "maximum",
    "minimum",
    "round_up",
    "target",
    "vector",
    "when",
    "where",
]
