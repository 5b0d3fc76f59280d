"""The instruction sets that the kernels are compiled for, best first."""

from dataclasses import dataclass


@dataclass(frozen=True)
class InstructionSet:
    name: str
    vector_bits: int
    registers: int
    features: tuple[str, ...]
    """As /proc/cpuinfo names them."""
    llvm_cpu: str
    """It implies most of the features."""

    @property
    def lanes(self) -> int:
        """A lane has 32 bits."""
        return self.vector_bits // 32

    @property
    def has_vnni(self) -> bool:
        return "avx512_vnni" in self.features

    @property
    def llvm_features(self) -> str:
        # A CPU without PREFETCHW but with AVX2 ignores that instruction.
        return "+prfchw,+avx512vnni" if self.has_vnni else "+prfchw"


_AVX2 = ("avx2", "bmi1", "bmi2", "f16c", "fma", "movbe")
_AVX512 = ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512_vnni")

AVX512 = InstructionSet("AVX-512 with VNNI", 512, 32, (*_AVX2, *_AVX512), "x86-64-v4")
AVX2 = InstructionSet("AVX2", 256, 16, _AVX2, "x86-64-v3")
INSTRUCTION_SETS = (AVX512, AVX2)
