"""The real server on a small tmpfs, which it has in a mount namespace of its own."""

import errno
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.server import SCRIPTED, Server, eventually

MEGABYTES = 24
MOUNT = f'mount -t tmpfs -o size={MEGABYTES}m tmpfs "$0" && exec "$@"'


def fill(path):
    with path.open("ab", buffering=0) as file, pytest.raises(OSError) as raised:
        while True:
            file.write(bytes(4096))
    assert raised.value.errno == errno.ENOSPC


def test_kv_caches_leave_a_reserve_and_give_way_to_every_write(tmp_path):
    mount = tmp_path / "disk"
    mount.mkdir()
    on_tmpfs = ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT, mount]
    if not shutil.which("unshare") or subprocess.run([*on_tmpfs, "true"], check=False).returncode:
        pytest.skip("This needs unshare, from util-linux, and root or user namespaces.")
    flags = ["--data-dir", mount, "--cache-dir", mount / "cache", "--slots", 1, "--no-prefetch"]
    command = [*on_tmpfs, "sh", "-c", 'ln -s /dev/null "$0/steps" && exec "$@"', mount, *SCRIPTED]
    with Server(tmp_path, *flags, command=command) as server:
        disk = Path(f"/proc/{server.process.pid}/root{mount}")

        def cached():
            return {path.name for path in disk.glob("cache/state/*/*.state")}

        for number in range(40):  # A megabyte each.
            before = cached()
            server.put(uuid=number, messages=[{"role": "system", "content": f"{number:03} " * 250}])
            server.chat(number, "Hi")
            server.complete("?")  # Evicts the slot, which writes its KV cache.
            eventually(lambda: cached() - before)  # noqa: B023
            assert shutil.disk_usage(disk).free >= MEGABYTES * 2**20 // 10 - 200_000
        assert 10 < len(cached()) < MEGABYTES

        long_text = {"messages": [{"role": "user", "content": "-" * 3 * 10**6}]}
        writes = [
            ("POST", "/sessions/2/messages", long_text),  # Larger than the reserve.
            ("POST", "/chat", {"uuid": 0, "query": "Still there?"}),
            ("PUT", "/prompt", {"uuid": "new"}),
            ("POST", "/sessions/1/undo", {}),
            ("DELETE", "/sessions/3", {}),
            ("POST", "/v1/responses", {"input": "Hi"}),
        ]
        for method, path, body in reversed(writes):
            fill(disk / "filler")
            assert server.http.request(method, path, json=body).status_code == 200
        assert server.said(0) == ["Hi", "ok", "Still there?", "ok"] and server.said(1) == []

        for _ in range(10**4):
            fill(disk / "filler")
            response = server.http.put("/prompt", json={"uuid": "last"} | long_text)
            if not response.is_success:
                break
        assert response.status_code == 507 and not cached()
        (disk / "filler").unlink()
        assert server.chat(0, "Room again.")["text"] == "ok"
        assert server.stop(signal.SIGTERM) == 0
