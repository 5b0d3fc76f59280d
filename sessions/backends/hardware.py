"""Detects the CPU cores, memory and GPUs that this process may use."""

import ctypes
import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_M_ARENA_MAX = -8


def usable_cores(root: Path = Path("/")) -> int:
    """The number of physical cores within the CPU affinity and the cgroup's quota.

    Compute threads spin while they wait for each other, so a surplus thread slows them all. So
    does one on Intel's efficiency cores, which count only if there are no others.
    """
    allowed = os.sched_getaffinity(0)
    allowed = allowed - _listed_cpus(root / "sys/devices/cpu_atom/cpus") or allowed
    topology = root / "sys/devices/system/cpu"
    cores = {_read(topology / f"cpu{n}/topology/thread_siblings_list") or n for n in allowed}
    return max(1, min([len(cores), *_quotas(root)]))


def has_nvidia_gpu(root: Path = Path("/")) -> bool:
    """Whether the NVIDIA driver exposes a GPU. A runtime may still be unable to use it."""
    is_in_wsl = (root / "dev/dxg").exists() and (root / "usr/lib/wsl/lib/libcuda.so.1").exists()
    return is_in_wsl or any(root.glob("dev/nvidia[0-9]*"))


def usable_memory(root: Path = Path("/")) -> int:
    """Bytes of RAM, within the cgroup's limit."""
    names = ("memory.max", "memory.limit_in_bytes")
    limits = [_read(folder / name) for folder in _cgroup_folders(root, "memory") for name in names]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def free_memory(root: Path = Path("/")) -> int:
    """Bytes of RAM for a further model. The kernel calls mapped weights available; they are not."""
    lines = _read(root / "proc/meminfo") + "\n" + _read(root / "proc/self/status")
    sizes = {name: int(n) * 1024 for name, n in re.findall(r"^(\w+):\s+(\d+) kB", lines, re.M)}
    available = sizes["MemAvailable"] - sizes.get("RssFile", 0)
    return max(min(available, usable_memory(root) - sizes["VmRSS"]), 0)


def _listed_cpus(file: Path) -> set[int]:
    """From a list such as 0-3,8."""
    spans = [span.split("-") for span in _read(file).split(",") if span]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _quotas(root: Path) -> list[int]:
    """The CPU quota of each enclosing cgroup, in whole CPUs."""
    quotas = []
    for folder in _cgroup_folders(root, "cpu"):
        cgroup_v1 = [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        with suppress(ValueError):  # No such file, or "max".
            quota, period = map(int, _read(folder / "cpu.max").split() or cgroup_v1)
            if quota > 0:
                quotas.append(quota // period)
    return quotas


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def use_one_malloc_arena() -> None:
    """Call before the process has threads. glibc cannot trim the arenas of threads that ended.

    With them, each load of a model left up to 60 MB behind.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and "MALLOC_ARENA_MAX" not in os.environ:
        mallopt(_M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """Give the memory of an unloaded model back to the system, and not only to the allocators."""
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(0)
