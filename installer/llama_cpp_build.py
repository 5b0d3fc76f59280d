"""Compiles llama.cpp through its Python package: for CUDA where that can work, else for the CPU."""

import os
import shlex
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from subprocess import CalledProcessError

from installer import cuda
from installer.environment import Environment, pinned_version

_PACKAGE = "llama-cpp-python"
_SHORTCUTS = Path(__file__).with_name("llama_cpp.cmake").absolute()


def is_installed(venv: Environment) -> bool:
    has_mtmd = any(venv.folder.glob("lib/python*/site-packages/llama_cpp/mtmd-source"))
    return has_mtmd and venv.version_of(_PACKAGE) == pinned_version(_PACKAGE)


def build(venv: Environment, *, has_card: bool, use_cache: bool) -> None:
    """pip's cache knows nothing of build options, so only the plain CPU build goes through it."""
    if options := os.environ.get("CMAKE_ARGS"):
        print(f"Building llama.cpp with CMAKE_ARGS={options}")
        _compile(venv, [], use_cache=False, cmake_args=options)
        return
    if has_card and _build_for_cuda(venv):
        return
    print("Building llama.cpp for the CPU. On two cores, this takes about two minutes.")
    _compile(venv, ["SESSIONS_QUICK_BUILD=ON"], use_cache=use_cache)


def _build_for_cuda(venv: Environment) -> bool:
    problem = "the CUDA build failed with the error above. Fix its cause"
    try:
        for options in cuda.toolkits(venv, cuda.find_driver()):
            print("Building llama.cpp for CUDA, for this card only: about 30 CPU-minutes.")
            with suppress(CalledProcessError):
                _compile(venv, [], use_cache=False, cmake_args=shlex.join(options))
                # Load the library alone, as the package's dependencies are not installed yet.
                [library] = venv.folder.glob("lib/python*/site-packages/llama_cpp/lib/libllama.so")
                venv.python("-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", str(library))
                return True
    except cuda.Unusable as reason:
        problem = str(reason)
    print(f"GGUF models will run on the CPU, as {problem}, and then run `make llama-cpp`.")
    return False


def _compile(
    venv: Environment, defines: list[str], *, use_cache: bool, cmake_args: str = ""
) -> None:
    defines = ["LLAVA_BUILD=OFF", f"CMAKE_PROJECT_llama.cpp_INCLUDE={_SHORTCUTS}", *defines]
    cache = f"--cache-dir={_own_pip_cache()}" if use_cache else "--no-cache-dir"
    variables = {"SKBUILD_CMAKE_DEFINE": ";".join(defines), "CMAKE_ARGS": cmake_args}
    venv.compile("--force-reinstall", "--no-deps", cache, _PACKAGE, variables=variables)


def _own_pip_cache() -> Path:
    """In pip's usual cache, other projects would find this wheel, which lacks parts."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "sessions/pip" / sha256(_SHORTCUTS.read_bytes()).hexdigest()[:8]
