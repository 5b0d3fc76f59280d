"""A background thread that repeats one job."""

import logging
import threading
from abc import ABC, abstractmethod

log = logging.getLogger(__name__)


class Periodic(ABC):
    """Calls `work` until `close`. A failure is logged, and the next call tries again."""

    def __init__(self, job: str, first_pause: float = 0) -> None:
        """Starts the thread, so a subclass calls this last. `job` is for the log."""
        self._job = job
        self.closed = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[first_pause], name=job, daemon=True)
        self._thread.start()

    @abstractmethod
    def work(self) -> None: ...

    @abstractmethod
    def pause(self) -> float:
        """The seconds between two calls of `work`."""

    def try_to_work(self) -> None:
        try:
            self.work()
        except Exception:
            log.exception("%s failed, and will be tried again.", self._job)

    def close(self) -> None:
        self.closed.set()
        self._thread.join()

    def _run(self, pause: float) -> None:
        while not self.closed.wait(pause):
            self.try_to_work()
            pause = self.pause()
