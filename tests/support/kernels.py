"""One build of the CPU kernels for all tests and test runs, as compiling takes several seconds."""

from contextlib import suppress
from pathlib import Path

SHARED_BUILD = Path(__file__).parents[2] / ".pytest_cache/kernels"


def share_kernels(cache_dir):
    """Make the cache folder of another process use the shared build, unless it has its own."""
    SHARED_BUILD.mkdir(mode=0o755, parents=True, exist_ok=True)
    cache_dir.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (cache_dir / "kernels").symlink_to(SHARED_BUILD)
    return cache_dir
