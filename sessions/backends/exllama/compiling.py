"""Guards the import in which torch compiles ExLlamaV2's extension."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

log = logging.getLogger(__name__)

_EXTENSION = "exllamav2_ext"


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


def _build_folder() -> Path:
    from torch.utils.cpp_extension import _get_build_directory

    return Path(_get_build_directory(_EXTENSION, verbose=False))
