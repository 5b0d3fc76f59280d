"""Running the compile check in worker processes that stay alive.

A grammar first gets 50 ms of CPU time, which is enough for nearly all. Otherwise it starts again in
a second worker, which allows a second. Each worker has its own queue, so slow grammars wait only
for each other. Within a queue, the lanes of the API keys alternate.
"""

import atexit
import json
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from sessions.engine.base import Lane
from sessions.engine.constraints import compile_worker
from sessions.errors import Busy
from sessions.plumbing.fair_lock import FairLock

TOO_COSTLY = "it is too large or too deeply nested to compile quickly. Simplify it"

_CPU_SECONDS = (0.05, 1.0)
_MAX_QUEUE_SECONDS = 10
_ATTEMPTS = 2

# Not an argument, because it must not be part of the key under which a grammar is cached.
_current_lane: ContextVar[Lane | None] = ContextVar("lane", default=None)


@contextmanager
def compiling_for(lane: Lane) -> Iterator[None]:
    """The grammars that this thread compiles within the block count against `lane`'s share."""
    token = _current_lane.set(lane)
    try:
        yield
    finally:
        _current_lane.reset(token)


class Compiled(NamedTuple):
    """The outcome of the compile check."""

    grammar: str
    problem: str
    """Why the grammar cannot be used, or "" if it can."""
    seconds: float
    """The CPU time that it took, with the attempts that failed."""


class CompileQueue:
    """A worker process, started on first use, and the queue of the jobs that wait for it."""

    def __init__(self, cpu_seconds: float) -> None:
        self.cpu_seconds = cpu_seconds
        self.lock = FairLock("Too many grammars wait to be compiled. Try again shortly.")
        self._process: subprocess.Popen[bytes] | None = None
        self.jobs_sent = 0
        atexit.register(self.stop_worker)

    def run(self, field: str, value: str, skip: compile_worker.Skip) -> dict[str, Any]:
        """The worker's answer. Failures that are not the grammar's fault are raised."""
        with self.lock.held(_current_lane.get(), time.monotonic() + _MAX_QUEUE_SECONDS):
            return self._run_with_retry(field, value, skip)

    def stop_worker(self) -> int:
        """Returns its exit status. It ends when its input closes, so also if the service dies."""
        process, self._process = self._process, None
        if process is None:
            return 0
        process.communicate()
        return process.returncode

    def _run_with_retry(self, field: str, value: str, skip: compile_worker.Skip) -> dict[str, Any]:
        for _ in range(_ATTEMPTS):
            self.jobs_sent += 1
            answer = self._exchange([self.jobs_sent, field, value, skip, self.cpu_seconds])
            if answer.get("job") == self.jobs_sent:
                return answer
            # The worker was killed from outside, for example by the OOM killer.
            if (status := self.stop_worker()) > 0:
                raise RuntimeError(f"The compile worker ended with status {status}.")
        raise Busy(f"The process that compiles {field} was killed. Send the request again.")

    def _exchange(self, job: list[object]) -> dict[str, Any]:
        """Returns {} if the worker has ended."""
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", compile_worker.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # A panic's message may quote the grammar.
                start_new_session=True,  # Ctrl-C is for the service alone.
            )
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError, ValueError):
            self._process.stdin.write(json.dumps(job).encode() + b"\n")
            self._process.stdin.flush()
            return dict(json.loads(self._process.stdout.readline()))
        return {}


QUEUES = [CompileQueue(seconds) for seconds in _CPU_SECONDS]


def compile_in_worker(
    field: str, value: str, skip: compile_worker.Skip, spent: float = 0
) -> Compiled:
    """Compile the JSON text `value`, a request's `field`. Earlier attempts took `spent` seconds."""
    for queue in QUEUES:
        answer = queue.run(field, value, skip)
        if "grammar" in answer:
            return Compiled(answer["grammar"], answer["problem"], spent + answer["seconds"])
        spent += queue.cpu_seconds
        if answer["signal"] != signal.SIGPROF:  # A crash, which more time would not prevent.
            break
    return Compiled("", TOO_COSTLY, spent)
