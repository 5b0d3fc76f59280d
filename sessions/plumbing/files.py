"""Writing a file so that a crash leaves either all of it or none."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

UNFINISHED = ".partial"
"""The suffix of a file that is being written. A kill can leave such a file behind."""


@contextmanager
def replacing(target: Path, *, folder: Path | None = None) -> Iterator[Path]:
    """Yield a path to write, in `folder` or beside `target`. On success it becomes `target`."""
    partial = (folder or target.parent) / f"{target.name}.{os.getpid()}{UNFINISHED}"
    try:
        yield partial
        sync(partial)
        partial.replace(target)
        with suppress(OSError):  # Not all file systems can sync a folder.
            sync(target.parent)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
