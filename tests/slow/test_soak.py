"""Mixed operations against the real server: nothing lost, doubled, leaked or left behind.

tests/support/soak/ has the parts. A seed fixes the random choices, but not the threads' timing.

Sixteen bots use two models and hang up on a tenth of their changes. Two API keys use the same uuids
and idempotency keys, and a bystander with a third takes short turns. The server is killed on
average 0.5 s after it is ready, and sometimes while it starts. Only the scripted back end's KV
cache files are readable to the search for words.
"""

import random
import statistics
import time

import pytest

from tests.support.soak.files import check_database, check_erasure, check_unstored
from tests.support.soak.server import RestartedServer
from tests.support.soak.workload import Crowd

KILLS_BETWEEN_CHECKS = 50  # Eviction would hide a KV cache file that outlived its text long ago.
MEAN_LIFE_SECONDS = 0.5
KILLS_DURING_START = 0.05
LIVES_WITH_RELOAD = 0.3
KILLS_WITH_SEARCH = 0.2
LONGEST_WAIT_SECONDS = 5


@pytest.fixture
def server(request, tmp_path):
    model = request.param
    if model == "llama_cpp":
        from tests.support.tiny import build_model  # It imports torch, which takes seconds.

        model = build_model(tmp_path / "model", max_position_embeddings=1024)
    with RestartedServer(tmp_path, model) as server:
        yield server


@pytest.fixture
def crowd(server, pytestconfig):
    return Crowd(server, pytestconfig.getoption("--seed"))


def kill_once(server, crowd, chance):
    server.start()
    if chance.random() < KILLS_DURING_START:
        time.sleep(chance.random() / 10)
        server.kill("all")
        return
    server.wait_until_ready()
    crowd.watch(chance.expovariate(1 / MEAN_LIFE_SECONDS))
    if chance.random() < LIVES_WITH_RELOAD:
        server.reload()
        crowd.watch(chance.expovariate(1 / MEAN_LIFE_SECONDS))
    server.kill(chance.choice(["arbiter", "worker", "all"]))
    if chance.random() < KILLS_WITH_SEARCH:
        check_unstored(server, crowd.everyone)


def stop_and_check(server, crowd):
    """Returns the number of removed or unstored words, none of which is in a file."""
    crowd.stop()
    server.stop()
    removed = check_erasure(server, crowd.everyone)  # First, as opening the database changes it.
    removed += check_unstored(server, crowd.everyone)
    check_database(server, crowd.everyone)
    return removed


def report(crowd, removed):
    print(", ".join(f"{count:,} {name}" for name, count in crowd.counts.most_common()))
    print(f"{removed:,} removed or unstored words, none of them in a file")
    waits = crowd.bystander.client.waits
    median, worst = statistics.median(waits), max(waits)
    print(f"The bystander's {len(waits):,} waits: median {median:.3f} s, worst {worst:.3f} s")
    assert worst < LONGEST_WAIT_SECONDS


@pytest.mark.parametrize("server", ["scripted", "llama_cpp"], indirect=True)
def test_exactly_what_was_acknowledged_survives_kills(server, crowd, pytestconfig):
    kills = pytestconfig.getoption("--kills") or (8 if pytestconfig.getoption("--short") else 50)
    chance = random.Random(pytestconfig.getoption("--seed"))
    began, cpu_before = time.monotonic(), time.process_time()
    print()
    for done in range(0, kills, KILLS_BETWEEN_CHECKS):
        goal = min(done + KILLS_BETWEEN_CHECKS, kills)
        crowd.start()
        for _ in range(done, goal):
            kill_once(server, crowd, chance)
        server.start()
        server.wait_until_ready()
        removed = stop_and_check(server, crowd)
        print(f"Checked after {goal:,} kills and {time.monotonic() - began:.0f} s", flush=True)
    hits = len(set().union(*(bot.client.interrupted_lives for bot in crowd.bots)))
    print(f"{hits:,} of {kills:,} kills interrupted a change. {server.reloads} reloads.")
    servers, bots = server.cpu_seconds / kills, (time.process_time() - cpu_before) / kills
    print(f"CPU time for each kill: {servers:.2f} s in the server, {bots:.2f} s in the test")
    report(crowd, removed)
    assert hits >= kills // 2


@pytest.mark.parametrize("server", ["llama_cpp"], indirect=True)
def test_memory_threads_and_file_handles_stay_flat(server, crowd, pytestconfig):
    each = 200 if pytestconfig.getoption("--short") else 1000
    server.start()
    server.wait_until_ready()
    worker, usage = server.worker, []
    for part in range(1, 7):  # The first fills the caches and the pool of threads.
        crowd.start()
        while crowd.counts["operations"] < part * each:
            crowd.watch(0.1)
        crowd.stop()
        time.sleep(1)
        usage.append((worker.memory_info().rss // 10**6, worker.num_threads(), worker.num_fds()))
    print(f"\nMB, threads and file handles after each sixth: {usage}")
    # The pools of threads and of database connections may still grow to their bounds.
    for before, after, slack in zip(usage[0], usage[-1], (25, 24, 20), strict=True):
        assert after <= before + slack
    report(crowd, stop_and_check(server, crowd))
