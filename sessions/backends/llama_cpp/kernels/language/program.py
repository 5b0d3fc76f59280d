"""The types of numbers, the program that is being written, and its compilation by LLVM."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from llvmlite import binding, ir

from sessions.backends.llama_cpp.kernels.instruction_sets import InstructionSet


@dataclass(frozen=True)
class Type:
    """The type of a scalar, or of a vector's elements. Integers are signed, and wrap around."""

    name: str
    bits: int
    llvm: Any

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.name.startswith("f")


BOOL, I8, I16, I32, I64 = (Type(f"i{bits}", bits, ir.IntType(bits)) for bits in (1, 8, 16, 32, 64))
F16 = Type("f16", 16, ir.HalfType())
F32 = Type("f32", 32, ir.FloatType())
ADDRESS = Type("p0", 64, ir.PointerType())

_TRIPLE = "x86_64-unknown-linux-gnu"
# Keep instructions in the order of the source. LLVM's own order needs more registers than exist.
_OPTIONS = ("-pre-RA-sched=source", "-enable-misched=false", "-x86-machine-combiner=false")


class Program:
    """The functions of one object file."""

    def __init__(self, target: InstructionSet) -> None:
        self.target = target
        self.module = ir.Module()
        self.module.triple = _TRIPLE
        self.builder: Any = None

    @contextmanager
    def function(self, name: str, result: Type, parameters: Sequence[Type]) -> Iterator[Any]:
        """The block writes the function's body. Yields the LLVM values of its arguments."""
        signature = ir.FunctionType(result.llvm, [each.llvm for each in parameters])
        function = ir.Function(self.module, signature, name)
        variables, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(variables).branch(body)
        self.builder = ir.IRBuilder(body)
        token = _current.set(self)
        try:
            yield function.args
        finally:
            _current.reset(token)
        if not self.builder.block.is_terminated:
            self.builder.ret(result.llvm(0))

    def object_code(self) -> bytes:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        for option in _OPTIONS:
            binding.set_option("kernels", option)
        machine = binding.Target.from_triple(_TRIPLE).create_target_machine(
            self.target.llvm_cpu, self.target.llvm_features, reloc="pic", codemodel="small"
        )
        module = binding.parse_assembly(str(self.module))
        module.verify()
        # Only clean-ups: the source has already unrolled and vectorised its loops.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_aggressive_dce_pass()
        options = binding.create_pipeline_tuning_options()
        passes.run(module, binding.create_pass_builder(machine, options))
        return bytes(machine.emit_object(module))


_current: ContextVar[Program] = ContextVar("program")


def builder() -> Any:
    """LLVM's `IRBuilder`, at the end of the function that is being written."""
    return _current.get().builder


def target() -> InstructionSet:
    return _current.get().target
