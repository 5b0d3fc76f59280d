"""Guards the import in which torch compiles ExLlamaV2's extension."""

import logging
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from sessions.backends.torch_support import one_line
from sessions.errors import StartError

log = logging.getLogger(__name__)

_EXTENSION = "exllamav2_ext"
# As g++, nvcc and the linker report a failure. Flags such as -Werror do not match.
_COMPILER_ERROR = re.compile(r"^.*(?:\b(?:error|fatal)\s*:|\bcannot find\b|Killed).*", re.M)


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


def _build_folder() -> Path:
    from torch.utils.cpp_extension import _get_build_directory

    return Path(_get_build_directory(_EXTENSION, verbose=False))
