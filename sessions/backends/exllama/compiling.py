"""Prepares and guards the import in which torch compiles ExLlamaV2's extension."""

import logging
import os
import re
import shutil
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from sessions.backends import cuda_toolkit
from sessions.backends.torch_support import one_line
from sessions.errors import StartError

log = logging.getLogger(__name__)

_EXTENSION = "exllamav2_ext"
# As g++, nvcc and the linker report a failure. Flags such as -Werror do not match.
_COMPILER_ERROR = re.compile(r"^.*(?:\b(?:error|fatal)\s*:|\bcannot find\b|Killed).*", re.M)


def missing_tool() -> str | None:
    """What the compile lacks here, and how to get it."""
    if not _toolkit():
        return (
            f"compiling its extension needs nvcc of CUDA {torch.version.cuda}; "
            "run `make install`, or install that CUDA toolkit"
        )
    for program, package in {os.environ.get("CXX", "c++"): "g++", "ninja": "ninja"}.items():
        if not shutil.which(program, path=_search_path()):
            return f"compiling its extension needs {program}; install {package}"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "compiling its extension needs Python.h; install python3-dev"
    return None


@contextmanager
def exclusive_build() -> Iterator[None]:
    """Let one process compile at a time, and clear the lock file of a compile that was killed.

    torch waits for as long as its lock file exists. Ours is released when its process ends.
    """
    folder = _build_folder()
    lock = FileLock(folder / "sessions.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another process to compile ExLlamaV2's extension.")
        lock.acquire()
    try:
        (folder / "lock").unlink(missing_ok=True)
        _point_torch_at_tools(folder)
        yield
    finally:
        lock.release()


def failure(error: Exception) -> StartError:
    """Keep the compiler's output in a file, and return an error with its first complaint."""
    from torch.utils.cpp_extension import JIT_EXTENSION_VERSIONER

    # Otherwise torch skips the compile for the next model, and reports only a missing file.
    JIT_EXTENSION_VERSIONER.entries.pop(_EXTENSION, None)
    output = "".join(traceback.format_exception(error))
    log.debug("%s", output)
    complaint = _COMPILER_ERROR.search(str(error))
    reason = one_line(RuntimeError(complaint[0]) if complaint else error)
    advice = "--verbose shows the whole output"
    with suppress(OSError):
        file = _build_folder() / "compile.log"
        file.write_text(output, errors="replace")
        advice = f"The whole output is in {file}"
    return StartError(f"ExLlamaV2's extension did not compile or load: {reason}. {advice}.")


def _point_torch_at_tools(build_folder: Path) -> None:
    from torch.utils import cpp_extension

    os.environ["PATH"] = _search_path()
    if not (toolkit := _toolkit()):
        return
    log.info("CUDA toolkit: %s", toolkit)
    cpp_extension.CUDA_HOME = str(toolkit)  # torch read the variable when it was imported.
    # pip's toolkit has only libcudart.so.13, and the linker looks for libcudart.so.
    if runtime := min(toolkit.glob("lib/libcudart.so.*"), default=None):
        link = build_folder / "libcudart.so"
        link.unlink(missing_ok=True)
        link.symlink_to(runtime)
        folders = [str(build_folder), os.environ.get("LIBRARY_PATH")]
        os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))


def _toolkit() -> Path | None:
    return cuda_toolkit.matching(torch.version.cuda) if torch.version.cuda else None


def _search_path() -> str:
    """PATH plus the interpreter's folder, where pip puts ninja. The venv may not be activated."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])


def _build_folder() -> Path:
    from torch.utils.cpp_extension import _get_build_directory

    return Path(_get_build_directory(_EXTENSION, verbose=False))
