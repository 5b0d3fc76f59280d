"""The engine thread, on which all models of a service compute.

There is only one, because each thread that computes gets an OpenMP thread pool of its own, and a
second pool slows every later forward pass by a third. A pool ends with its thread, so loading and
unloading run on threads that end.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Protocol, TypeVar

from sessions.engine.base import stopping

T = TypeVar("T")

_MIN_STEP_SECONDS = 0.001  # A task whose step does nothing must not keep the thread.


class Task(Protocol):
    """What shares the engine thread. Its methods are called only there, and never raise."""

    @property
    def has_requests(self) -> bool:
        """Whether somebody waits for `step`."""

    def seconds_until_work(self) -> float:
        """How long the thread may sleep, unless it is woken."""

    def poll(self) -> bool:
        """Read messages. Returns False once the task has ended."""

    def step(self, is_shared: bool) -> None:
        """Compute one batch. With `is_shared`, another task waits, so keep it short."""

    def maintain(self, is_idle: bool) -> None:
        """Do a little upkeep. With `is_idle`, no task has requests."""


class _Calls:
    """The task that runs the functions of `EngineThread.call`, in order of arrival."""

    def __init__(self) -> None:
        self.queue: deque[tuple[Callable[[], Any], Future[Any]]] = deque()

    @property
    def has_requests(self) -> bool:
        return bool(self.queue)

    def seconds_until_work(self) -> float:
        return 0 if self.queue else math.inf

    def poll(self) -> bool:
        return True

    def step(self, is_shared: bool) -> None:
        function, result = self.queue.popleft()
        _run_into(result, function)

    def maintain(self, is_idle: bool) -> None:
        pass


class EngineThread:
    """Gives each task that has requests an equal share of the time, one step after another."""

    def __init__(self) -> None:
        self._calls = _Calls()
        self._tasks: list[Task] = [self._calls]
        self._seconds_used: dict[Task, float] = {}
        """The time that each task with requests has had."""
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.Lock()
        self._is_closed = False
        self._busy_since = math.inf
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    def call(self, function: Callable[[], T]) -> T:
        """Run `function` on the engine thread, between two steps, and return its result."""
        result: Future[T] = Future()
        with self._lock:
            if self._is_closed:
                raise stopping()
            self._calls.queue.append((function, result))
        self.wake()
        return result.result()

    def add(self, task: Task) -> None:
        self.call(lambda: self._tasks.append(task))

    def wake(self) -> None:
        """This takes no lock, so a signal handler may call it."""
        self._wakeups.put(None)

    def is_stuck(self, seconds: float) -> bool:
        return time.monotonic() - self._busy_since > seconds

    def close(self) -> None:
        """Refuse further calls. The thread ends with its last task."""
        with self._lock:
            self._is_closed = True
        self.wake()

    def _run(self) -> None:
        while not (self._is_closed and len(self._tasks) == 1 and not self._calls.queue):
            self._sleep(min(task.seconds_until_work() for task in self._tasks))
            self._run_round()

    def _sleep(self, seconds: float) -> None:
        if seconds > 0:
            self._busy_since = math.inf
            with suppress(Empty):
                self._wakeups.get(timeout=None if seconds == math.inf else seconds)
        self._busy_since = time.monotonic()
        while not self._wakeups.empty():
            self._wakeups.get()

    def _run_round(self) -> None:
        self._tasks = [task for task in self._tasks if task.poll()]
        # A task that has been idle starts level with the others, not with credit.
        level = min(self._seconds_used.values(), default=0)
        used = {t: self._seconds_used.get(t, level) for t in self._tasks if t.has_requests}
        self._seconds_used = used
        if used:
            task = min(used, key=used.__getitem__)
            began = time.monotonic()
            task.step(is_shared=len(used) > 1)
            used[task] += max(time.monotonic() - began, _MIN_STEP_SECONDS)
        for task in self._tasks:
            task.maintain(is_idle=not used)


def on_new_thread(function: Callable[[], T]) -> T:
    """Run `function` on a thread that then ends, and takes any OpenMP thread pool with it."""
    result: Future[T] = Future()
    thread = threading.Thread(target=_run_into, args=(result, function), daemon=True)
    thread.start()
    thread.join()
    return result.result()


def _run_into(result: Future[T], function: Callable[[], T]) -> None:
    try:
        result.set_result(function())
    except BaseException as error:
        result.set_exception(error)
