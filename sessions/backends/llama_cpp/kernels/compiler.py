"""The program that compiles the kernels into object files. The service never imports LLVM."""

import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Protocol

from sessions.backends.hardware import usable_cores
from sessions.backends.llama_cpp.kernels.catalogue import KERNELS, Kernel
from sessions.backends.llama_cpp.kernels.instruction_sets import INSTRUCTION_SETS, InstructionSet
from sessions.backends.llama_cpp.kernels.language import (
    ADDRESS,
    I64,
    Program,
    Value,
    function,
    leave,
    when,
)
from sessions.backends.llama_cpp.kernels.source.attention import Attention
from sessions.backends.llama_cpp.kernels.source.product import Product
from sessions.backends.llama_cpp.kernels.source.recurrent import Convolution, DeltaRule
from sessions.backends.llama_cpp.kernels.source.rows import Gather, Weighting
from sessions.backends.llama_cpp.kernels.source.runtime import Scratch, Tensor, Thread

_DECLINED = -1


class Source(Protocol):
    """The source of a family of kernels. A result tensor stands for its op."""

    @staticmethod
    def requirements(type_name: str, op: Tensor) -> Iterator[Value]:
        """The op is left to ggml at the first of these that is false."""

    def __init__(self, type_name: str, op: Tensor, scratch: Scratch) -> None:
        """Take all scratch memory. This also runs before the inputs exist, to learn its size."""

    def run(self, thread: Thread) -> None: ...


_SOURCES: dict[str, type[Source]] = {
    "product": Product,
    "attention": Attention,
    "delta rule": DeltaRule,
    "convolution": Convolution,
    "gather": Gather,
    "weighting": Weighting,
}


def main() -> None:
    """The arguments are the folder for the object files, and an instruction set's name."""
    [target] = [each for each in INSTRUCTION_SETS if each.name == sys.argv[2]]
    write_objects(Path(sys.argv[1]), target)


def write_objects(folder: Path, target: InstructionSet) -> None:
    with ProcessPoolExecutor(min(usable_cores(), len(KERNELS)), get_context("fork")) as pool:
        codes = pool.map(partial(object_code, target=target), KERNELS)
        for kernel, code in zip(KERNELS, codes, strict=True):
            (folder / f"{kernel.name}.o").write_bytes(code)


def object_code(kernel: Kernel, target: InstructionSet) -> bytes:
    """The two functions that plugin.cpp declares as `Plan` and `Run`."""
    source, program = _SOURCES[kernel.family], Program(target)
    with function(program, kernel.symbol("plan"), ADDRESS, I64) as (op, threads):
        for is_met in source.requirements(kernel.type_name, Tensor(op)):
            with when(~is_met):
                leave(_DECLINED)
        scratch = Scratch(op, 0, threads)  # Any address will do, as only the size counts.
        source(kernel.type_name, Tensor(op), scratch)
        leave(scratch.size)
    with function(program, kernel.symbol("run"), ADDRESS, I64, ADDRESS) as (op, threads, params):
        thread = Thread(params)
        scratch = Scratch(thread.work_buffer, thread.index, threads)
        source(kernel.type_name, Tensor(op), scratch).run(thread)
    return program.object_code()
