"""The worker processes that compile grammars."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sessions.engine.base import Lane
from sessions.engine.constraints import compile_queues, compile_worker, grammar
from sessions.engine.constraints.compile_queues import (
    TOO_COSTLY,
    CompileQueue,
    compile_in_worker,
    compiling_for,
)
from sessions.errors import Busy, InvalidRequest
from sessions.params.sampling import SamplingParams
from sessions.prompt.tools import syntax
from sessions.reply.params import compile_constraints
from tests.support.server import SCRIPTED, Server, eventually

HANG = '"%s"' % ("a?b?" * 15000)
CRASH = '"start: %s"' % ("(" * 20_000)


@pytest.fixture
def queues(monkeypatch):
    queues = [CompileQueue(0.1), CompileQueue(0.2)]
    monkeypatch.setattr(compile_queues, "QUEUES", queues)
    yield queues
    for queue in queues:
        queue.stop_worker()


def compiles(word):
    return word in compile_in_worker("regex", f'"{word}"', "nothing").grammar


def processes(queue):
    parent = psutil.Process(queue._process.pid)
    return [parent, *eventually(parent.children)]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_one_process_compiles_many_grammars_and_its_parent_outlives_bad_ones(queues):
    assert compiles("first")
    parent, child = processes(queues[0])
    assert all(compiles(f"word{n}") for n in range(20)) and processes(queues[0]) == [parent, child]
    for field, value in (("regex", HANG), ("grammar", CRASH)):
        assert compile_in_worker(field, value, "nothing").problem
        assert compiles("after") and processes(queues[0])[0] == parent


@pytest.mark.parametrize("victim", [0, 1], ids=["parent", "child"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGABRT])
def test_a_worker_killed_from_outside_fails_no_grammar(queues, victim, number):
    assert compiles("before")
    process = processes(queues[0])[victim]
    process.send_signal(number)
    eventually(lambda: has_ended(process))
    assert compiles("one") and compiles("two")


def test_a_worker_that_is_killed_every_time_is_a_503(queues, tmp_path, monkeypatch):
    (tmp_path / "worker.py").write_text("import os; os.kill(os.getpid(), 9)")
    monkeypatch.setattr(compile_worker, "__file__", str(tmp_path / "worker.py"))
    with pytest.raises(Busy, match="was killed"):
        compiles("any")


def test_slow_grammars_wait_only_for_each_other_and_not_for_ever(queues, monkeypatch):
    queues[1].run("regex", '"start"', "nothing")
    _, slow_child = processes(queues[1])
    slow_child.suspend()
    with ThreadPoolExecutor() as pool:
        try:
            slow = pool.submit(compile_in_worker, "regex", HANG, "nothing")
            eventually(lambda: queues[1].jobs_sent == 2)
            assert compiles("quick") and not slow.done()
            monkeypatch.setattr(compile_queues, "_MAX_QUEUE_SECONDS", 0.01)
            with pytest.raises(Busy, match="Too many grammars"):
                queues[1].run("regex", HANG, "nothing")
        finally:
            slow_child.resume()
        assert slow.result().problem == TOO_COSTLY


def test_lanes_take_turns_and_each_keeps_its_order(queues, monkeypatch):
    queue, order, gate = queues[0], [], threading.Event()
    exchange = queue._exchange

    def recorded(job):
        order.append(json.loads(job[2]))
        gate.wait(30)
        return exchange(job)

    def compile_as(word):
        with compiling_for(Lane(word[0], in_conversation=False)):
            return compiles(word)

    monkeypatch.setattr(queue, "_exchange", recorded)
    lanes = Lane("a"), Lane("b")
    with ThreadPoolExecutor(5) as pool:
        jobs = []
        for word in ("a1", "a2", "a3", "b1", "b2"):
            jobs.append(pool.submit(compile_as, word))
            eventually(lambda: order and sum(map(queue.lock.waiting.count, lanes)) == len(jobs) - 1)
        gate.set()
    assert all(job.result() for job in jobs) and order == ["a1", "b1", "a2", "b2", "a3"]


def test_the_tools_of_a_request_share_a_limit_on_compile_time(monkeypatch):
    result = compile_queues.Compiled("", "", seconds=0.9)
    monkeypatch.setattr(syntax, "compiled", lambda field, schema: result)
    tools = [{"function": {"name": name}} for name in "abcd"]
    syntax.ToolOptions(tools=tools[:3]).compile()
    with pytest.raises(InvalidRequest, match="tools take over 3 s"):
        syntax.ToolOptions(tools=tools).compile()


@pytest.mark.parametrize("fields", [{"regex": "a"}, {"stop_regex": ["a"]}])
def test_compile_time_counts_once_for_each_completion(monkeypatch, fields):
    result = compile_in_worker("regex", '"a"', "nothing")._replace(seconds=0.9)
    monkeypatch.setattr(grammar, "_compile", lambda *_: result)
    compile_constraints(SamplingParams(n=3, **fields))
    with pytest.raises(InvalidRequest, match="4 completions takes over 3 s"):
        compile_constraints(SamplingParams(n=4, **fields))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_workers_end_with_the_service(tmp_path, number):
    with Server(tmp_path, command=SCRIPTED) as server:
        assert server.complete("Hi", regex="yes")["text"] == "yes"
        workers = psutil.Process(server.worker_pid).children(recursive=True)
        assert len(workers) >= 2
        server.stop(number)
        eventually(lambda: all(map(has_ended, workers)), 30)
