"""Loads libmtmd, llama.cpp's library for pictures.

A plain install of llama-cpp-python has it. `make install` leaves only its source, so that a first
run is quick, and the first model with a projector has it compiled.
"""

import ctypes
import logging
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

import llama_cpp as llama
from filelock import FileLock

from sessions.backends import hardware
from sessions.backends.base import file_stamps
from sessions.backends.llama_cpp import library
from sessions.backends.llama_cpp.kernels.build import Unavailable, find_compiler, run_step
from sessions.errors import StartError
from sessions.hashing import digest
from sessions.plumbing.files import replacing

log = logging.getLogger(__name__)

_PACKAGE = Path(llama.__file__).parent
_SOURCE = _PACKAGE / "mtmd-source"
_NOT_NEEDED = ("mtmd-cli.cpp", "mtmd-helper-video-ffmpeg.cpp")
# ggml does the arithmetic. Only these files loop over pixels or embeddings.
_OPTIMISED = {"mtmd-image.cpp": "-O3", "mtmd-subcontext.cpp": "-O1"}
_MODELS_IN_A_UNIT = 16  # As in its own build: some files use the same static names.
_COMPILE_SECONDS = 900


def load(cache_folder: Path) -> Any:
    """Returns the binding's module."""
    if not any((_PACKAGE / "lib").glob("libmtmd*")) and "MTMD_CPP_LIB" not in os.environ:
        os.environ["MTMD_CPP_LIB"] = str(_built(cache_folder))
    library.initialise()
    mtmd = import_module("llama_cpp.mtmd_cpp")
    mtmd.mtmd_helper_log_set(library.log_callback, ctypes.c_void_p(0))
    return mtmd


def _built(cache_folder: Path) -> Path:
    if not _SOURCE.is_dir():
        raise StartError("This build of llama.cpp cannot see pictures. Run `make llama-cpp`.")
    libraries = [_PACKAGE / "lib" / f"lib{name}.so" for name in ("llama", "ggml", "ggml-base")]
    folder = cache_folder / "mtmd" / digest(str(_PACKAGE), file_stamps(libraries))[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "libmtmd.so").exists():
            log.info("Compiling llama.cpp's library for pictures, once. This can take a minute.")
            try:
                with replacing(folder / "libmtmd.so") as output:
                    _compile(output, libraries)
            except Unavailable as reason:
                raise StartError(f"llama.cpp cannot see pictures, as {reason}.") from None
    return folder


def _compile(output: Path, libraries: list[Path]) -> None:
    own, hashes = _SOURCE / "tools/mtmd", _SOURCE / "vendor/hash"
    folders = (own, _SOURCE / "vendor", hashes, _SOURCE / "src", _PACKAGE.parent / "include")
    flags = ["-fPIC", "-w", "-DNDEBUG", "-DLLAMA_BUILD", "-DLLAMA_SHARED"]
    compiler = [*find_compiler(), *flags, *(f"-I{folder}" for folder in folders)]
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(hardware.usable_cores()) as pool:
        files = [file for file in sorted(own.glob("mtmd*.cpp")) if file.name not in _NOT_NEEDED]
        files += [hashes / "hash.cpp", *hashes.glob("*/*.c")]
        models = [f'#include "{file}"\n' for file in sorted(own.glob("models/*.cpp"))]
        for first in range(0, len(models), _MODELS_IN_A_UNIT):
            files.append(Path(name, f"models-{first}.cpp"))
            files[-1].write_text("".join(models[first : first + _MODELS_IN_A_UNIT]))

        def compiled(file: Path) -> str:
            result = f"{name}/{file.stem}.o"
            is_c = file.name in ("xxhash.c", "sha256.c")
            language = ["-x", "c"] if is_c else ["-x", "c++", "-std=c++17"]
            options = [*language, _OPTIMISED.get(file.name, "-O0"), "-c", str(file), "-o", result]
            run_step(f"compiling {file.name}", [*compiler, *options], _COMPILE_SECONDS)
            return result

        inputs = [*pool.map(compiled, files), *map(str, libraries)]
        command = [*compiler, "-shared", *inputs, f"-Wl,-rpath,{_PACKAGE}/lib", "-o", str(output)]
        run_step("linking libmtmd", command, _COMPILE_SECONDS)
