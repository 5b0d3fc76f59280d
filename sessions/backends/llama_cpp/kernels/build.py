"""Compiles the kernels for this CPU and for the llama.cpp library that this process has loaded."""

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import llama_cpp as llama

from sessions.backends.base import file_stamps
from sessions.hashing import digest

# The build whose internal interface ggml_internal.h declares. Compare them before changing these.
RELEASE = "0.3.38"
COMMIT = "f5e6915"

SOURCES = Path(__file__).parent
_SUFFIXES = (".cpp", ".h", ".py")
_HEADERS = Path(llama.__file__).parents[1] / "include"
_FLAGS = "-std=c++17 -O2 -ffp-contract=fast -fno-strict-aliasing -fvisibility=hidden -fPIC -shared"
_COMPILE_SECONDS = 300


class Unavailable(Exception):
    """The kernels cannot be used. The message says why, as a clause."""


@dataclass(frozen=True)
class InstructionSet:
    name: str
    vector_bits: int
    features: tuple[str, ...]
    """As /proc/cpuinfo names them."""

    @property
    def flags(self) -> list[str]:
        enabled = [f"-m{feature.replace('_', '')}" for feature in self.features]
        # A CPU without PREFETCHW but with AVX2 ignores that instruction.
        return [f"-DVECTOR_BITS={self.vector_bits}", *enabled, "-mprfchw"]


AVX2 = InstructionSet("AVX2", 256, ("avx2", "fma", "f16c"))
AVX512 = InstructionSet(
    "AVX-512 with VNNI", 512, (*AVX2.features, "avx512f", "avx512bw", "avx512vl", "avx512_vnni")
)


def instruction_set() -> InstructionSet:
    if (platform.system(), platform.machine()) == ("Linux", "x86_64"):
        features = _cpu_info("flags").split()
        for candidate in (AVX512, AVX2):
            if all(feature in features for feature in candidate.features):
                return candidate
    raise Unavailable("ours need Linux on an x86-64 CPU with AVX2")


def check_llama_cpp() -> None:
    """Raise `Unavailable` unless llama.cpp is the build that the kernels were written for."""
    get_commit = ctypes.CDLL(str(ggml_library("base"))).ggml_commit
    get_commit.restype = ctypes.c_char_p
    commit = get_commit().decode()
    # A build on a machine without git does not know its commit.
    is_pinned = llama.__version__ == RELEASE and commit.startswith((COMMIT, "unknown"))
    if not is_pinned or "LLAMA_CPP_LIB_PATH" in os.environ:
        raise Unavailable(f"ours need the llama.cpp that comes with llama-cpp-python {RELEASE}")


def ggml_library(part: str) -> Path:
    """The file that is loaded. The wheel has other copies, and binding to those does nothing."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    if not (found := re.search(rf" (/.*/libggml-{part}\.so[.\d]*)$", maps, re.M)):
        raise Unavailable(f"this build of llama.cpp has no libggml-{part}.so")
    return Path(found[1])


def build_key(target: InstructionSet) -> str:
    """A digest of all that the compiled library and the result of its self-check depend on."""
    sources = [file.read_bytes() for file in sorted(SOURCES.iterdir()) if file.suffix in _SUFFIXES]
    ggml = file_stamps([ggml_library("base"), ggml_library("cpu")])
    return digest(sources, ggml, target.flags, _cpu_info("model name"))


def find_compiler() -> list[str]:
    commands = [shlex.split(os.environ.get("CXX", "")), ["c++"], ["g++"], ["clang++"]]
    for command in commands:
        if command and shutil.which(command[0]):
            return command
    raise Unavailable("there is no C++ compiler to build ours with; install g++")


def compile_library(output: Path, flags: Sequence[str]) -> None:
    files = map(
        str, [SOURCES / "plugin.cpp", ggml_library("cpu"), ggml_library("base"), "-o", output]
    )
    command = [*find_compiler(), *_FLAGS.split(), *flags, f"-I{_HEADERS}", *files]
    run_step("compiling ours", command, _COMPILE_SECONDS)


def run_step(name: str, command: Sequence[str], seconds: float) -> None:
    """Run a program. If it fails, raise `Unavailable` with the line that best says why."""
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{name} took more than {seconds} s") from None
    if done.returncode < 0:
        raise Unavailable(f"{name} crashed with signal {-done.returncode}")
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error: " in line), lines[-1])
        raise Unavailable(f"{name} failed ({cause})")


def _cpu_info(field: str) -> str:
    found = re.search(rf"^{field}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return found[1] if found else ""
