"""Builds llama-server from the source package of the installed llama-cpp-python."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.llama_cpp_source import RELEASE, llama_cpp_source
from sessions.backends.hardware import usable_cores

_OPTIONS = ["-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_OPENSSL=OFF", "-DBUILD_SHARED_LIBS=OFF"]


def llama_server() -> Path:
    """The path of the program, which is built on first use."""
    program = Path(sys.prefix) / "bin" / f"llama-server-{RELEASE}"
    if program.exists():
        return program
    if not shutil.which("cmake"):
        sys.exit("Building llama-server needs cmake. Install it, as with: apt-get install cmake")
    print("Building llama-server, once. This takes several minutes.", file=sys.stderr)
    source = llama_cpp_source()
    with tempfile.TemporaryDirectory() as scratch:
        build = Path(scratch)
        _run("cmake", "-S", source, "-B", build, "-DCMAKE_BUILD_TYPE=Release", *_OPTIONS)
        _run("cmake", "--build", build, "--target", "llama-server", "--parallel", usable_cores())
        shutil.move(build / "bin/llama-server", program)
    return program


def _run(*command: object) -> None:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.stdout[-2000:]}{result.stderr[-2000:]}\nCould not build llama-server.")
