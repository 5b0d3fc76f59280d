"""What this machine lets the process use."""

import os
from contextlib import suppress
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores within the CPU affinity and the control group's quota.

    Compute threads spin while they wait for each other, so one too many costs more than it adds.
    """
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
    else:
        allowed = set(range(os.cpu_count() or 1))
    topology = root / "sys/devices/system/cpu"
    cores = {_read(topology / f"cpu{n}/topology/thread_siblings_list") or n for n in allowed}
    return max(1, min([len(cores), *_quotas(root)]))


def has_nvidia_gpu() -> bool:
    """Whether the driver shows a card, which says nothing of a runtime's support for it."""
    return any(Path("/dev").glob("nvidia[0-9]*"))


def _quotas(root: Path) -> list[int]:
    """The whole CPUs allowed by this process's control group and each one above it."""
    mount = root / "sys/fs/cgroup"
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = mount / controllers / level
            version_1 = [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
            with suppress(ValueError):  # No such file, or "max".
                quota, period = map(int, _read(folder / "cpu.max").split() or version_1)
                if quota > 0:
                    quotas.append(quota // period)
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
