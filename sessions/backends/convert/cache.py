"""The on-disk cache of GGUF conversions.

Each source gets a folder with a lock file, the current result and at most one partial file. A
result is renamed into place only after it is complete and synced, so a lookup needs no lock.
"""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from sessions.backends.base import folder_stamps, gguf_stamps
from sessions.errors import StartError
from sessions.hashing import digest
from sessions.plumbing.files import UNFINISHED, replacing

log = logging.getLogger(__name__)

CONVERTER_VERSION = 3
"""Increment this whenever the converters' output changes."""


def converted(
    source: Path,
    cache_folder: Path,
    write: Callable[[Path], None],
    *,
    variant: str,
    base: Path | None = None,
) -> Path:
    """Return the cached conversion of `source`, calling `write` if it is missing or outdated."""
    root = cache_folder.absolute() / "converted"
    version = _version(source, base)
    base_location = None
    if base:
        # A converted base gets a new file name with each version, so identify it by its folder.
        base_location = (base.parent if base.is_relative_to(root) else base).resolve()
    result = root / f"{_label(source)}-{variant}-{_id(source, base_location)}" / f"{version}.gguf"
    try:
        if result.is_file():
            return result
        result.parent.mkdir(parents=True, exist_ok=True)
        with _locked(result.parent):
            if not result.is_file():
                with _replacing(result) as partial:
                    write(partial)
                    if _version(source, base) != version:
                        raise StartError(f"{source} changed during its conversion. Start again.")
    except OSError as error:
        raise StartError(
            f"Cannot write the conversion of {source} to {root}: {error.strerror or error}. "
            "Make room there, give --cache-dir a writable folder, or use --backend transformers."
        ) from error
    return result


def delete_conversions(checkpoint: Path, cache_folder: Path) -> int:
    """Returns the bytes freed."""
    freed = 0
    for folder in cache_folder.glob(f"converted/*-{_id(checkpoint, None)}"):
        freed += sum(file.stat().st_size for file in folder.iterdir())
        shutil.rmtree(folder)
    return freed


def _id(source: Path, base_location: Path | None) -> str:
    return digest(str(source.resolve()), str(base_location))[:12]


def _version(source: Path, base: Path | None) -> str:
    try:
        return digest(CONVERTER_VERSION, folder_stamps(source), base and gguf_stamps(base))
    except OSError as error:
        raise StartError(
            f"Cannot read {error.filename}: {error.strerror}. Check the path and its permissions."
        ) from error


def _label(source: Path) -> str:
    """A readable name for the source's cache folder."""
    source = source.resolve()
    in_hub_cache = source.parent.name == "snapshots"
    return (source.parents[1].name.split("--")[-1] if in_hub_cache else source.name)[:48]


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock = FileLock(folder / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another process to finish the conversion in %s", folder)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _replacing(result: Path) -> AbstractContextManager[Path]:
    """Yields the file to write, which becomes `result` unless the block fails."""
    # Delete old results first, as the disk may not hold two. A process can go on using an open
    # file.
    for outdated in [*result.parent.glob("*.gguf"), *result.parent.glob(f"*{UNFINISHED}")]:
        outdated.unlink()
    return replacing(result)
