import os

import pytest

from sessions.backends.hardware import has_nvidia_gpu, usable_cores, usable_memory

V2 = {"proc/self/cgroup": "0::/system.slice/a.service"}
SLICE = "sys/fs/cgroup/system.slice"
SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.mark.parametrize(
    "files, expected",
    [
        pytest.param({}, 8, id="affinity"),
        pytest.param({SIBLINGS.format(n): f"{n % 4},{n % 4 + 4}" for n in range(8)}, 4, id="smt"),
        pytest.param({"sys/devices/cpu_atom/cpus": "2,4-7"}, 3, id="efficiency-cores"),
        pytest.param({"sys/devices/cpu_atom/cpus": "0-7"}, 8, id="only-efficiency-cores"),
        pytest.param(V2 | {f"{SLICE}/a.service/cpu.max": "max 100000"}, 8, id="no-quota"),
        pytest.param(V2 | {f"{SLICE}/a.service/cpu.max": "250000 100000"}, 2, id="quota"),
        pytest.param(V2 | {f"{SLICE}/cpu.max": "300000 100000"}, 3, id="parent-quota"),
        pytest.param(V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1, id="container"),
        pytest.param(
            {
                "proc/self/cgroup": "3:memory:/x\n2:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "500000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            5,
            id="version-1",
        ),
    ],
)
def test_usable_cores(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == expected


def test_memory_is_within_the_control_groups_limit(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(V2["proc/self/cgroup"])
    (tmp_path / SLICE / "a.service").mkdir(parents=True)
    (tmp_path / SLICE / "a.service/memory.max").write_text("max")
    assert usable_memory(tmp_path) > 10**8
    (tmp_path / SLICE / "memory.max").write_text("1000000")
    assert usable_memory(tmp_path) == 10**6


@pytest.mark.parametrize(
    "files, expected",
    [
        (["dev/nvidia0"], True),
        (["dev/nvidiactl"], False),
        (["dev/dxg", "usr/lib/wsl/lib/libcuda.so.1"], True),
        (["dev/dxg"], False),  # WSL 2 with another maker's card.
    ],
)
def test_an_nvidia_card_is_seen(tmp_path, files, expected):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert has_nvidia_gpu(tmp_path) == expected
