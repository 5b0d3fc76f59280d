"""A real llama-server, the oracle for the APIs that both serve."""

import shutil
from importlib.metadata import version

import httpx
import pytest

from tests.support.server import BIN, Server, eventually, free_port


class LlamaServer(Server):
    """Serves `gguf`, with `http`, `get` and `log` as ours has them. Skips if there is none."""

    def __init__(self, folder, gguf, *flags, context=512, slots=1, port=None):
        self.port = port or free_port()
        command = [program(), "--host", "127.0.0.1", "--port", self.port, "-m", gguf]
        command += ["-c", context * slots, "--parallel", slots, "--threads", 1]
        super().__init__(folder, *flags, command=command)

    def wait_until_ready(self):
        self.http.base_url = f"http://127.0.0.1:{self.port}"
        self.http.headers["Connection"] = "close"  # It hangs up after a stream, unannounced.
        try:
            eventually(self._is_ready, 300)
        except BaseException:
            self.process.kill()
            raise

    def _is_ready(self):
        assert self.process.poll() is None, self.log
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            return False


def program():
    built = BIN / f"llama-server-{version('llama-cpp-python')}"  # By benchmarks/peer.py.
    return (
        shutil.which("llama-server")
        or shutil.which(built)
        or pytest.skip(
            "This needs llama-server on PATH. Install llama.cpp (conda-forge and Homebrew have "
            "it), or run `make bench` once, which builds it."
        )
    )
