"""Sharing a disk: KV cache files leave a reserve free, and give way to the database."""

import logging
import shutil
import threading
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

_MAX_RESERVE = 10**9

writing = threading.Lock()
"""Held while a KV cache file is written. Deleting that file would free nothing until it closes."""


def shortfall(folder: Path, size: int = 0) -> int:
    """How many bytes must be freed to write `size` bytes in `folder` and still have the reserve."""
    usage = shutil.disk_usage(folder)
    if not usage.total:  # Some network file systems report no sizes.
        return 0
    return max(size + _reserve(folder) - usage.free, 0)


def restore_reserve(root: Path) -> None:
    """Delete the oldest files in the subfolders of `root` until the reserve is free."""
    with suppress(OSError), writing:
        _delete_oldest(root, shortfall(root))


def give_way(root: Path, full_folder: Path) -> bool:
    """Make room after a write in `full_folder` found none. Returns whether any file was deleted."""
    with suppress(OSError), writing:
        # A quota does not show in the free space. Subvolumes share space, but not a device number.
        is_same_device = root.stat().st_dev == full_folder.stat().st_dev
        return _delete_oldest(root, _reserve(root) if is_same_device else shortfall(root))
    return False


def _reserve(folder: Path) -> int:
    return min(shutil.disk_usage(folder).total // 10, _MAX_RESERVE)


def _delete_oldest(root: Path, size: int) -> bool:
    """Free `size` bytes if possible. A disk tier notices by itself that a file is gone."""
    if not size:
        return False
    files = []
    for path in root.glob("*/*"):
        with suppress(OSError):
            stat = path.stat()
            files.append((stat.st_mtime, stat.st_size, path))
    freed = 0
    for _, file_size, path in sorted(files):
        if freed >= size:
            break
        with suppress(OSError):
            path.unlink()
            freed += file_size
    if freed:
        log.warning("The disk is nearly full. Deleted %.0f MB of KV caches.", freed / 1e6)
    return freed > 0
