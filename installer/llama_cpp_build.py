"""Compiles llama.cpp through its Python package: for CUDA where that can work, else for the CPU."""

import os
from pathlib import Path
from subprocess import CalledProcessError

from installer.environment import Environment, pinned_version
from sessions.backends import cuda_toolkit

_PACKAGE = "llama-cpp-python"
_SHORTCUTS = Path(__file__).with_name("llama_cpp.cmake").absolute()
_RETRY = "`make llama-cpp` builds it again."


def is_installed(venv: Environment) -> bool:
    return venv.version_of(_PACKAGE) == pinned_version(_PACKAGE)


def build(venv: Environment, *, has_card: bool, use_cache: bool) -> None:
    """pip's cache knows nothing of build options, so only the plain CPU build goes through it."""
    if options := os.environ.get("CMAKE_ARGS"):
        print(f"Building llama.cpp with CMAKE_ARGS={options}")
        _compile(venv, [], use_cache=False)
        return
    if has_card and _build_for_cuda(venv):
        return
    print("Building llama.cpp for the CPU. On two cores, this takes about two minutes.")
    _compile(venv, ["SESSIONS_QUICK_BUILD=ON"], use_cache=use_cache)


def _build_for_cuda(venv: Environment) -> bool:
    toolkit = next(cuda_toolkit.system_toolkits(), None)
    if toolkit is None:
        print(
            "There is an NVIDIA card but no CUDA toolkit (nvcc), so GGUF models will run on the "
            f"CPU. Once the toolkit is installed, {_RETRY}"
        )
        return False
    print(f"Building llama.cpp for CUDA with {toolkit}. This takes much longer than for a CPU.")
    try:
        _compile(venv, ["GGML_CUDA=ON", f"CMAKE_CUDA_COMPILER={toolkit}/bin/nvcc"], use_cache=False)
        # Load the library alone, as the package's dependencies are not installed yet.
        [library] = venv.folder.glob("lib/python*/site-packages/llama_cpp/lib/libllama.so")
        venv.python("-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", str(library))
    except CalledProcessError:
        print(
            "llama.cpp's CUDA build failed with the error above, so GGUF models will run on the "
            f"CPU. Once the cause is fixed, {_RETRY}"
        )
        return False
    return True


def _compile(venv: Environment, defines: list[str], *, use_cache: bool) -> None:
    defines = ["LLAVA_BUILD=OFF", f"CMAKE_PROJECT_llama.cpp_INCLUDE={_SHORTCUTS}", *defines]
    cache = f"--cache-dir={_own_pip_cache()}" if use_cache else "--no-cache-dir"
    options = ["--force-reinstall", "--no-deps", cache]
    venv.install(*options, _PACKAGE, variables={"SKBUILD_CMAKE_DEFINE": ";".join(defines)})


def _own_pip_cache() -> Path:
    """In pip's usual cache, other projects would find this wheel, which lacks parts."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sessions/pip"
