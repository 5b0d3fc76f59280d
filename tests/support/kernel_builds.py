"""Builds of the CPU kernels for tests: `python -m tests.support.kernel_builds VARIANT LIBRARY`.

Each variant patches the kernels' language or source, so it needs a process of its own.
"""

import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from sessions.backends.llama_cpp.kernels import build, compiler
from sessions.backends.llama_cpp.kernels.instruction_sets import AVX2, AVX512, InstructionSet
from sessions.backends.llama_cpp.kernels.language import I32, Pointer, Value, call, loop
from sessions.backends.llama_cpp.kernels.language.values import as_value
from sessions.backends.llama_cpp.kernels.source import simd
from sessions.backends.llama_cpp.kernels.source.recurrent import Convolution, DeltaRule
from sessions.backends.llama_cpp.kernels.source.rows import Weighting
from sessions.backends.llama_cpp.kernels.source.runtime import Scratch
from sessions.backends.llama_cpp.kernels.source.weight_types import WEIGHT_TYPES


def report_to_address_sanitizer():
    """Have every load and store checked, and forbid the gaps between arrays of scratch memory."""
    load, store, arrays = Pointer.load, Pointer.store, Scratch.arrays

    def report(function, pointer, size):
        call(f"__asan_{function}", None, None, pointer.address, as_value(size))

    def checked_load(pointer, length):
        report("loadN", pointer, (length or 1) * pointer.type.size)
        return load(pointer, length)

    def checked_store(pointer, value):
        report("storeN", pointer, (value.length or 1) * value.type.size)
        store(pointer, value)

    def guarded_arrays(scratch, count, length, type):
        taken = arrays(scratch, count, length, type)
        is_running = isinstance(scratch._thread, Value)
        for index in loop(count) if is_running else ():
            report("poison_memory_region", taken[index] + length, Scratch._GAP)
        return taken

    Pointer.load, Pointer.store, Scratch.arrays = checked_load, checked_store, guarded_arrays


class OnAnAvx2Cpu(InstructionSet):
    llvm_features = ""


def emulated_avx512():
    """LLVM splits wide vectors by itself. Only the three x86 intrinsics need stand-ins."""
    in_halves = {
        "llvm.x86.avx512.pshuf.b.512": "llvm.x86.avx2.pshuf.b",
        "llvm.x86.avx512.pmaddw.d.512": "llvm.x86.avx2.pmadd.wd",
    }

    def half(vector, which):
        return vector[range(which * len(vector) // 2, (which + 1) * len(vector) // 2)]

    def emulate(name, type, length, *arguments):
        if name in in_halves:
            halves = ([half(each, which) for each in arguments] for which in (0, 1))
            return simd.concatenate([call(in_halves[name], type, length // 2, *h) for h in halves])
        total, unsigned, signed = (each.view(I32) for each in arguments)
        for shift in (0, 8, 16, 24):
            total += (unsigned >> shift & 255) * (signed << 24 - shift >> 24)
        return total

    simd.call = emulate
    return OnAnAvx2Cpu(**asdict(AVX512) | {"llvm_cpu": AVX2.llvm_cpu})


def add_faults():
    convolve = Convolution.run

    def convolve_slowly(kernel, thread):
        for _ in loop(100):
            convolve(kernel, thread)

    Convolution.run = convolve_slowly
    Weighting.run = lambda kernel, thread: call("abort", None, None)
    DeltaRule.requirements = lambda type_name, op: [op.shape[0] < 0]
    WEIGHT_TYPES["Q5_0"] = replace(WEIGHT_TYPES["Q5_0"], zero=15)


def main(variant, library):
    target, flags = build.instruction_set(), ["-Wall", "-Wextra", "-Werror"]
    if variant == "faulty":
        add_faults()
    else:
        report_to_address_sanitizer()
        flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        target = AVX2 if variant == "AVX2" else emulated_avx512()
    with tempfile.TemporaryDirectory() as objects:
        compiler.write_objects(Path(objects), target)
        build.link(Path(library), Path(objects), flags)


if __name__ == "__main__":
    main(*sys.argv[1:])
