"""A server that is killed and started again, many times, on the same folders."""

import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass

import psutil

from sessions.plumbing.files import replacing
from tests.support.kernels import share_kernels
from tests.support.server import ROOT, environment, eventually

API_KEYS = {name: f"{name}-0123456789" for name in ("ann", "bob", "bystander")}
# By default glibc keeps large freed blocks for reuse, which would hide a leak.
LEAN_MALLOC = {"MALLOC_MMAP_THRESHOLD_": 65536}


@dataclass(eq=False)
class Life:
    """The time from a server's being ready to its end."""

    port: int
    is_over: bool = False


class RestartedServer:
    def __init__(self, folder, model):
        self.data, self.cache = folder / "data", share_kernels(folder / "cache")
        self.cpu_seconds = 0.0
        """What the ended servers and their child processes have used."""
        self._log = folder / "log"
        self._arbiter = self._life = None
        self._is_closed = False
        self._changed = threading.Condition()
        self._config, self._model, self.reloads = folder / "config.toml", model, 0
        if model == "scripted":
            self._model = folder / "scripted.gguf"
            self._model.write_text("GGUF")
        self._configure()
        flags = ["--config", self._config, "-c", 1024, "--port", 0, "--prefill-chunk", 64]
        flags += ["--data-dir", self.data, "--cache-dir", self.cache]
        flags += ["--kv-cache-ram", 4, "--kv-cache-disk", 64]  # Small, so that both tiers evict.
        flags += [f"--api-key={name}={key}" for name, key in API_KEYS.items()]
        with self._log.open("a") as log:
            self._launcher = subprocess.Popen(
                [sys.executable, "-m", "tests.support.soak.launcher", *map(str, flags)],
                env=environment(**LEAN_MALLOC),
                cwd=ROOT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        if self._arbiter:
            with suppress(ProcessLookupError):
                os.killpg(self._arbiter.pid, signal.SIGKILL)
        self._launcher.communicate()

    @property
    def worker(self):
        [worker] = self._arbiter.children()
        return worker

    def life(self):
        """Wait until a server is ready."""
        with self._changed:
            self._changed.wait_for(lambda: self._life or self._is_closed)
            assert not self._is_closed, "the soak test has ended"
            return self._life

    def start(self):
        os.truncate(self._log, 0)
        self._launcher.stdin.write(b"\n")
        self._arbiter = psutil.Process(self._next_number())

    def wait_until_ready(self):
        def address():
            assert self._arbiter.is_running(), self._log.read_text()
            return re.search(r"Ready: .* at http://\S+:(\d+)\n", self._log.read_text())

        port = int(eventually(address, 300)[1])
        with self._changed:
            self._life = Life(port)
            self._changed.notify_all()

    def reload(self):
        """Change the second model's settings, so that it is loaded again."""
        self.reloads += 1
        self._configure()
        self._arbiter.send_signal(signal.SIGHUP)

    def kill(self, victim):
        """Send SIGKILL to the "arbiter", the "worker" or "all" of the server's processes."""
        self._count_cpu()
        pid = self.worker.pid if victim == "worker" else self._arbiter.pid
        self._end(-pid if victim == "all" else pid, signal.SIGKILL)

    def stop(self):
        self._count_cpu()
        assert self._end(self._arbiter.pid, signal.SIGTERM) == 0, self._log.read_text()

    def _configure(self):
        model = f'model = "{self._model}"'
        second = f"[models.second]\n{model}\nslots = {2 + self.reloads % 2}"
        with replacing(self._config) as new:
            new.write_text(f'{model}\nmodel_name = "first"\nmax_loaded = 2\n{second}\n')

    def _end(self, pid, number):
        with self._changed:
            if self._life:
                self._life.is_over = True
            self._life = None
        os.kill(pid, number)
        status = self._next_number()
        self._arbiter = None
        log = self._log.read_text()
        assert "Traceback" not in log, log[log.index("Traceback") :][:4000]
        return status

    def _count_cpu(self):
        for process in (self._arbiter, *self._arbiter.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                self.cpu_seconds += sum(process.cpu_times()[:4])

    def _next_number(self):
        line = self._launcher.stdout.readline()
        assert line, self._log.read_text()
        return int(line)
