"""One build of the CPU kernels for all tests, as compiling takes several seconds."""

import sys
from contextlib import suppress
from pathlib import Path

SHARED_CACHE = Path(sys.prefix) / "test-cache"


def share_kernels(cache_dir):
    """Make a cache folder use the shared build, unless it has its own."""
    (SHARED_CACHE / "kernels").mkdir(mode=0o755, parents=True, exist_ok=True)
    cache_dir.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (cache_dir / "kernels").symlink_to(SHARED_CACHE / "kernels")
    return cache_dir
