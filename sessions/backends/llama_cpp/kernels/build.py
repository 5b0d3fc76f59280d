"""Compiles the kernels for this CPU and for the llama.cpp library that this process has loaded."""

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import llama_cpp as llama

from sessions.backends.base import file_stamps
from sessions.backends.llama_cpp.kernels.instruction_sets import INSTRUCTION_SETS, InstructionSet
from sessions.hashing import digest

# The build whose internal interface ggml_internal.h and ggml.py declare.
# Compare them with its source before changing these.
RELEASE = "0.3.38"
COMMIT = "f5e6915"

SOURCES = Path(__file__).parent
_SUFFIXES = (".cpp", ".h", ".py")
_HEADERS = Path(llama.__file__).parents[1] / "include"
_FLAGS = "-std=c++17 -O2 -fvisibility=hidden -fPIC -shared"
_COMPILE_SECONDS = 300


class Unavailable(Exception):
    """The kernels cannot be used. The message says why, as a clause."""


def instruction_set() -> InstructionSet:
    if (platform.system(), platform.machine()) == ("Linux", "x86_64"):
        features = _cpu_info("flags").split()
        for candidate in INSTRUCTION_SETS:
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
    sources = [file.read_bytes() for file in sorted(SOURCES.rglob("*")) if file.suffix in _SUFFIXES]
    ggml = file_stamps([ggml_library("base"), ggml_library("cpu")])
    return digest(sources, ggml, target.name, _cpu_info("model name"))


def find_compiler() -> list[str]:
    commands = [shlex.split(os.environ.get("CXX", "")), ["c++"], ["g++"], ["clang++"]]
    for command in commands:
        if command and shutil.which(command[0]):
            return command
    raise Unavailable("there is no C++ compiler to build ours with; install g++")


def compile_library(output: Path, target: InstructionSet) -> None:
    with tempfile.TemporaryDirectory() as objects:
        run_step("compiling ours", program("compiler", objects, target.name), _COMPILE_SECONDS)
        link(output, Path(objects))


def link(output: Path, objects: Path, flags: Sequence[str] = ()) -> None:
    """Compile the hook, and join it with the object files in a folder."""
    libraries = ggml_library("cpu"), ggml_library("base")
    files = map(str, [SOURCES / "plugin.cpp", *sorted(objects.iterdir()), *libraries, "-o", output])
    command = [*find_compiler(), *_FLAGS.split(), *flags, f"-I{_HEADERS}", *files]
    run_step("linking ours", command, _COMPILE_SECONDS)


def program(module: str, *arguments: str) -> list[str]:
    """The command that runs `main` of a module of this package, however this process found it."""
    set_path = f"import sys; sys.path[:] = {sys.path!a}"
    run_main = f"from {__package__}.{module} import main; main()"
    return [sys.executable, "-c", f"{set_path}; {run_main}", *arguments]


def run_step(name: str, command: Sequence[str], seconds: float) -> str:
    """Return a program's output, or raise `Unavailable` with the line that best says why not."""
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
    return done.stdout


def _cpu_info(field: str) -> str:
    found = re.search(rf"^{field}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return found[1] if found else ""
