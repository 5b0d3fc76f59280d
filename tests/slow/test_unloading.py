"""Unloading real models: the memory comes back, nothing leaks, and the KV cache is kept."""

import psutil

from tests.support import MODEL
from tests.support.server import Server, computed, eventually

HISTORY = [{"role": "system", "content": "You keep the lighthouse, and answer briefly. " * 30}]


def unload(server):
    name = server.get("/health")["model"]
    assert server.http.post("/models/unload", json={"model": name}).is_success


def usage(server):
    worker = psutil.Process(server.worker_pid)
    return worker.memory_info().rss / 1e6, worker.num_threads(), worker.num_fds()


def test_an_idle_model_returns_its_memory_and_50_cycles_leak_nothing(tmp_path, cache_dir):
    flags = ["-m", MODEL, "--cache-dir", cache_dir, "--unload-after", "2s"]
    with Server(tmp_path, *flags) as server:
        server.put(uuid="a", messages=HISTORY, settings={"max_length": 2})
        server.chat("a", "Hello", json_schema={})
        loaded, _, _ = usage(server)
        eventually(lambda: "Unloaded" in server.log)
        returned = 1 - usage(server)[0] / loaded
        after_each = []
        for _ in range(50):
            assert computed(server.chat("a", "Hello")) < 16
            unload(server)
            after_each.append(usage(server))
    early, late = min(after_each[5:10]), min(after_each[-5:])
    print(f"{returned:.0%} of {loaded:.0f} MB returned. MB, threads, files: {early}, then {late}")
    assert returned >= 0.8
    assert late[0] < early[0] + 10 and late[1] <= early[1] + 1 and late[2] <= early[2] + 4


def test_a_model_on_torch_returns_its_weights_too(tmp_path):
    flags = [
        "-m",
        MODEL,
        "--backend",
        "transformers",
        "-c",
        512,
        "--prefill-chunk",
        64,
        "--slots",
        1,
    ]
    with Server(tmp_path, *flags) as server:
        server.put(uuid="a", messages=HISTORY, settings={"max_length": 2})
        server.chat("a", "Hello")
        loaded, _, _ = usage(server)
        after_each = []
        for _ in range(3):
            unload(server)
            after_each.append(usage(server)[0])
            assert computed(server.chat("a", "Hello")) < 16
    print(f"{loaded:.0f} MB loaded, and {after_each} unloaded")
    weights = 135 * 4
    assert max(after_each) < loaded - 0.9 * weights and after_each[-1] < after_each[0] + 50
