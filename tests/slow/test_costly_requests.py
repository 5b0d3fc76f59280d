"""What the costliest requests take in CPU time and memory. `-s` prints the figures."""

import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.support.openai_client import RECITING
from tests.support.server import Server

MIB = 2**20
HI = {"query": "Hi", "max_length": 1}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("costly"), "--no-prefetch", command=RECITING) as server:
        server.complete(regex="warm", **HI)
        yield server


@contextmanager
def measured(server, name):
    """CPU time, the compile workers' included, added peak memory, and /health's worst wait."""
    worker = psutil.Process(server.worker_pid)
    cost = SimpleNamespace(seconds=0.0, megabytes=0.0, health=0.0)
    done = threading.Event()

    def cpu_seconds():
        return sum(sum(each.cpu_times()[:4]) for each in [worker, *worker.children(True)])

    def peak_megabytes():
        return (
            int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker.pid}/status").read_text())[1])
            / 1000
        )

    def poll_health():
        while not done.wait(0.1):
            started = time.monotonic()
            server.get("/health")
            cost.health = max(cost.health, time.monotonic() - started)

    Path(f"/proc/{worker.pid}/clear_refs").write_text("5")  # Resets the peak.
    seconds, megabytes = cpu_seconds(), peak_megabytes()
    with ThreadPoolExecutor() as pool:
        polling = pool.submit(poll_health)
        try:
            yield cost
        finally:
            done.set()
        polling.result()
    cost.seconds, cost.megabytes = cpu_seconds() - seconds, peak_megabytes() - megabytes
    print(
        f"\n{name}: CPU {cost.seconds:.2f} s, +{cost.megabytes:.0f} MB, /health {cost.health:.2f} s"
    )


def tool(number):
    properties = {
        f"city{number}": {"type": "string", "description": "A city."},
        "days": {"type": "integer", "minimum": 1, "maximum": 14},
        "units": {"enum": ["metric", "imperial"]},
    }
    return {"name": f"tool{number}", "parameters": {"type": "object", "properties": properties}}


BREAKERS = {"dry_multiplier": 1, "dry_sequence_breakers": [f" {n:39}" for n in range(64)]}
CALLS = [{"name": "f", "id": "same"}] * 10_000
RESULTS = [{"role": "tool", "tool_call_id": "same"}] * 9_999
# For each: the route, a function that builds the body, and the status.
REQUESTS = {
    "empty arrays": ("/complete", lambda: {"x": [[]] * 3_400_000}, 413),
    "most arrays allowed": ("/complete", lambda: HI | {"x": [[0]] * 655_000}, 200),
    "most numbers allowed": (
        "/complete",
        lambda: HI | {"x": [999] * 2_000_000, "y": "\ud800"},
        200,
    ),
    "bias pairs": ("/complete", lambda: HI | {"logit_bias": [[1, 1]] * 1_700_000}, 413),
    "most bias pairs allowed": ("/complete", lambda: HI | {"logit_bias": [[1, 1]] * 300_000}, 200),
    "unknown fields": ("/complete", lambda: HI | dict.fromkeys(range(600_000), 1), 400),
    "bad choices": ("/complete", lambda: HI | {"choices": [True] * 2_000_000}, 400),
    "sampler names": ("/complete", lambda: HI | {"samplers": ";" * 10_000_000}, 400),
    "schema as text": ("/complete", lambda: HI | {"json_schema": "[" + "[]," * 3_400_000}, 400),
    "breakers": ("/complete", lambda: HI | BREAKERS | {"query": " " * 8000, "n": 16}, 200),
    "new tools": ("/prompt", lambda: {"tools": [*map(tool, range(128))]}, 200),
    "tool calls": (
        "/v1/chat/completions",
        lambda: {"messages": [{"role": "assistant", "tool_calls": CALLS}, *RESULTS]},
        400,
    ),
    "special tokens' openers": (
        "/v1/chat/completions",
        lambda: {"messages": [{"role": "user", "name": "<" * 5_000_000}]},
        400,
    ),
    "logprobs": ("/complete", lambda: HI | {"logprobs": 128, "n": 16, "max_length": 1000}, 400),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_costly_request_takes_under_a_second(server, name):
    path, body, status = REQUESTS[name]
    content = json.dumps(body(), separators=(",", ":"))
    assert len(content) < 10 * MIB
    with measured(server, name) as cost:
        response = server.http.request(
            "PUT" if path == "/prompt" else "POST", path, content=content
        )
    assert response.status_code == status, response.text
    assert cost.seconds < 1 and cost.megabytes < 150


@pytest.mark.parametrize(
    "path, body",
    [
        ("/complete", {"query": "DICE", "logprobs": 128, "n": 16, "max_tokens": 484}),
        ("/v1/responses", {"input": "DICE", "top_logprobs": 128, "max_output_tokens": 7750}),
    ],
)
def test_a_million_logprobs_take_little_memory_and_stall_nothing(server, path, body):
    with measured(server, path) as cost, server.http.stream("POST", path, json=body) as response:
        size = sum(map(len, response.iter_bytes()))
    assert response.status_code == 200 and size > 40 * MIB
    is_stored = path == "/v1/responses"
    assert cost.megabytes < (200 if is_stored else 60) and cost.health < 1


def test_slow_grammars_do_not_delay_a_quick_one(server):
    def hang(number):
        return server.http.post("/complete", json=HI | {"regex": "a?b?" * (15000 + number)})

    with ThreadPoolExecutor(4) as pool:
        slow = [pool.submit(hang, number) for number in range(4)]
        waits = []
        while not all(each.done() for each in slow):
            started = time.monotonic()
            server.complete(regex=f"quick{len(waits)}", **HI)
            waits.append(time.monotonic() - started)
            time.sleep(0.05)
    print(f"\nA new grammar beside 4 that hang: at worst {max(waits):.2f} s")
    assert {each.result().status_code for each in slow} <= {400, 503} and max(waits) < 1
