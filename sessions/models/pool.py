"""The registry of engines: loading a model on first use, and unloading it to free its memory.

A request holds a lease while it uses an engine. An unload waits for the leases to end or stall.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, Protocol, Self

from sessions.backends import hardware
from sessions.engine.base import HEARTBEAT_SECONDS, Waiting, stopping
from sessions.errors import SessionsError
from sessions.models.eviction import choose_victim

log = logging.getLogger(__name__)

STALL_SECONDS = 5.0
"""An unload stops waiting for leases once the model has computed nothing for this long."""
CLOSE_SECONDS = 8
"""How long `close` waits for the loads and unloads that are under way."""
_UNLOAD_SAVE_SECONDS = 60


class Loadable(Protocol):
    """The part of `Engine` that the registry needs."""

    failure: Exception | None

    def stop(self, grace_seconds: float = 0) -> None: ...

    def close(self, save_seconds: float = ...) -> None: ...


@dataclass(frozen=True)
class Recipe:
    """How to start one model's engine, and how long to keep it."""

    name: str
    start: Callable[[], Loadable]
    """Returns once the engine is ready. A `SessionsError` goes to the waiting requests."""
    unload_after: float = math.inf
    is_counted: bool = True
    """Whether it counts against the limit on loaded models."""
    is_computing: Callable[[], bool] = lambda: True
    """Whether the engine has requests, as opposed to leases that only wait for their clients."""


@dataclass(eq=False)
class Entry:
    """One model in the registry. Only the registry changes it."""

    recipe: Recipe
    state: Literal["unloaded", "loading", "loaded", "unloading"] = "unloaded"
    engine: Loadable | None = None
    """Set while the state is `loaded`."""
    holders: set["Lease"] = field(default_factory=set)
    waiting: list["Lease"] = field(default_factory=list)
    must_unload: bool = False
    is_vital: bool = False
    """If its engine fails, the service ends. Any other model is loaded again."""
    loaded_at: float = 0
    last_used: float = 0
    stalled_at: float = math.inf
    """Since when it has computed nothing, while an unload waits for its leases."""
    load_seconds: float = 0
    """How long its last load took."""
    unloads: int = 0

    @property
    def is_idle(self) -> bool:
        return not (self.holders or self.waiting)


class Lease:
    """A request's hold on an engine, or its wait for one. Leaving the `with` block gives it up."""

    engine: Loadable | None = None
    """Set while the lease is held."""

    def __init__(self, registry: "Registry", entry: Entry) -> None:
        self._registry = registry
        self.entry = entry
        self.arrived = time.monotonic()
        self.decided = threading.Event()
        self.error: SessionsError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._registry.release(self)

    def wait(self, raise_if_dropped: Callable[[], None] = lambda: None) -> Iterator[Waiting]:
        """Yield heartbeats until the model is loaded, or raise why it is not."""
        while not self.decided.wait(HEARTBEAT_SECONDS):
            if not self._registry.accepting:
                raise stopping()
            raise_if_dropped()
            yield Waiting()
        if self.error:
            raise type(self.error)(str(self.error), **self.error.details)


class Registry:
    """Decides which models are loaded. Any thread may use it."""

    def __init__(self, max_loaded: int) -> None:
        self.max_loaded = max_loaded
        self.entries: list[Entry] = []
        self._changed = threading.Condition()
        self._stop_at = math.inf
        self._decide_at = math.inf
        self._closed_at = math.inf
        threading.Thread(target=self._keep_time, name="registry", daemon=True).start()

    @property
    def accepting(self) -> bool:
        return self._stop_at == math.inf

    @property
    def has_ended(self) -> bool:
        """Whether the grace period of `stop` is over."""
        return time.monotonic() >= self._stop_at

    def add(self, recipe: Recipe, engine: Loadable | None = None) -> Entry:
        """Register a model. The default model comes with its `engine`, and is vital."""
        entry = Entry(recipe, is_vital=engine is not None)
        with self._changed:
            self.entries = [*self.entries, entry]
            if engine:
                self._set_loaded(entry, engine)
        return entry

    def replace(self, entry: Entry, recipe: Recipe) -> None:
        """Running requests end on the old engine, and all others get a new one."""
        with self._changed:
            entry.recipe = recipe
            self._ask_to_unload(entry)

    def lease(self, entry: Entry) -> Lease:
        lease = Lease(self, entry)
        with self._changed:
            if not (self.accepting or entry.engine):
                raise stopping()
            entry.waiting.append(lease)
            self._decide()
        return lease

    def release(self, lease: Lease) -> None:
        entry = lease.entry
        with self._changed:
            if lease in entry.holders:
                entry.holders.remove(lease)
                entry.last_used = time.monotonic()
                lease.engine = None  # Whatever still refers to the lease must not keep the model.
            elif lease in entry.waiting:
                entry.waiting.remove(lease)
            self._decide()

    def unload(self, entry: Entry, raise_if_dropped: Callable[[], None]) -> None:
        """Return once the model has been unloaded, after its running requests."""
        with self._changed:
            unloads = entry.unloads
            self._ask_to_unload(entry)
            while entry.unloads == unloads and entry.state != "unloaded":
                if not self.accepting:
                    raise stopping()
                raise_if_dropped()
                self._changed.wait(HEARTBEAT_SECONDS)

    def stop(self, grace_seconds: float = 0) -> None:
        """See `Engine.stop`. This takes no lock either."""
        self._stop_at = min(self._stop_at, time.monotonic() + grace_seconds)
        for entry in self.entries:
            if engine := entry.engine:
                engine.stop(grace_seconds)

    def close(self) -> None:
        """Close all engines. A load that is under way gets a few seconds to end."""
        self.stop()
        with self._changed:
            self._closed_at = min(self._closed_at, time.monotonic())  # A second call adds no wait.
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: all(each.state in ("loaded", "unloaded") for each in self.entries),
                self._closed_at + CLOSE_SECONDS - time.monotonic(),
            )
        for entry in self.entries:
            if entry.engine:
                entry.engine.close()

    def _keep_time(self) -> None:
        with self._changed:
            while self._closed_at == math.inf:
                seconds = self._decide_at - time.monotonic()
                if seconds > 0:
                    self._changed.wait(min(seconds, threading.TIMEOUT_MAX))
                else:
                    self._decide_at = math.inf
                    self._decide()

    def _load(self, entry: Entry, recipe: Recipe) -> None:
        began = time.monotonic()
        log.info("Loading %s.", recipe.name)
        try:
            engine = recipe.start()
        except SessionsError as error:
            refusal = type(error)(str(error), **error.details)  # Its traceback holds the weights.
        else:
            entry.load_seconds = time.monotonic() - began
            log.info("Loaded %s in %.1f s.", recipe.name, entry.load_seconds)
            with self._changed:
                self._set_loaded(entry, engine)
            if not self.accepting:
                engine.stop()
            return
        hardware.return_freed_memory()
        with self._changed:
            while entry.waiting and recipe is entry.recipe:
                lease = entry.waiting.pop()
                lease.error = refusal
                lease.decided.set()
            self._set_unloaded(entry)

    def _unload(self, entry: Entry, engines: list[Loadable]) -> None:
        """The engine comes in a list, so that this thread's arguments do not keep it in memory."""
        if failure := engines[0].failure:
            log.error("Error: %s has failed, and is unloaded: %s", entry.recipe.name, failure)
            del failure  # Its traceback holds the weights.
        try:
            engines.pop().close(_UNLOAD_SAVE_SECONDS)
            hardware.return_freed_memory()
            log.info("Unloaded %s.", entry.recipe.name)
        finally:
            with self._changed:
                entry.unloads += 1
                self._set_unloaded(entry)

    # The methods below run under the lock.

    def _ask_to_unload(self, entry: Entry) -> None:
        entry.must_unload = entry.state in ("loading", "loaded")
        self._decide()

    def _set_loaded(self, entry: Entry, engine: Loadable) -> None:
        entry.state = "loaded"
        entry.engine = engine
        entry.loaded_at = entry.last_used = time.monotonic()
        if not entry.must_unload:  # Grant first, or `_decide` could evict it unused.
            self._grant(entry)
        self._decide()
        self._changed.notify_all()

    def _set_unloaded(self, entry: Entry) -> None:
        entry.state = "unloaded"
        entry.must_unload = False
        self._decide()
        self._changed.notify_all()

    def _decide(self) -> None:
        """Start the loads and unloads that are due, and grant the leases that can be granted."""
        leaving = {entry for entry in self.entries if entry.engine and self._must_leave(entry)}
        if self.accepting:
            leaving |= self._load_or_make_room(leaving)
        for entry in self.entries:
            if entry.engine and entry not in leaving:
                self._grant(entry)
            elif entry.engine and self.accepting and (not entry.holders or self._is_stalled(entry)):
                while entry.holders:
                    entry.holders.pop().engine = None
                unload = partial(self._unload, entry, [entry.engine])
                entry.state = "unloading"
                entry.engine = None
                threading.Thread(target=unload, name="unload", daemon=True).start()

    def _is_stalled(self, entry: Entry) -> bool:
        """Whether the engine has long computed nothing, because its clients read slowly."""
        now = time.monotonic()
        entry.stalled_at = math.inf if entry.recipe.is_computing() else min(entry.stalled_at, now)
        self._is_time(now + HEARTBEAT_SECONDS)  # Look again then.
        return now > entry.stalled_at + STALL_SECONDS

    def _must_leave(self, entry: Entry) -> bool:
        assert entry.engine
        if entry.engine.failure:
            return not entry.is_vital
        if entry.must_unload:
            return True
        return entry.is_idle and self._is_time(entry.last_used + entry.recipe.unload_after)

    def _load_or_make_room(self, leaving: set[Entry]) -> set[Entry]:
        """Serve the models that requests wait for, first come first. Returns those to evict."""
        present = [e for e in self.entries if e.recipe.is_counted and e.state != "unloaded"]
        staying = [e for e in present if e.state != "unloading" and e not in leaving]
        free = (self.max_loaded or math.inf) - len(present)
        soon_free = len(present) - len(staying)
        evicted: set[Entry] = set()
        wanted = [entry for entry in self.entries if entry.waiting and entry.state == "unloaded"]
        for entry in sorted(wanted, key=lambda entry: entry.waiting[0].arrived):
            if free > 0 or not entry.recipe.is_counted:
                if entry.recipe.is_counted:
                    free -= 1
                entry.state = "loading"
                load = partial(self._load, entry, entry.recipe)
                threading.Thread(target=load, name="load", daemon=True).start()
            elif soon_free + free > 0:
                soon_free -= 1
            elif victim := self._victim(entry, staying):
                staying.remove(victim)
                evicted.add(victim)
        return evicted

    def _victim(self, wanted: Entry, staying: list[Entry]) -> Entry | None:
        loaded = [entry for entry in staying if entry.engine]
        return choose_victim(loaded, wanted.waiting[0].arrived, wanted.load_seconds, self._is_time)

    def _is_time(self, due: float) -> bool:
        """Whether `due` has come. If not, `_decide` is scheduled for that time."""
        if time.monotonic() >= due:
            return True
        if due < self._decide_at:
            self._decide_at = due
            self._changed.notify_all()
        return False

    def _grant(self, entry: Entry) -> None:
        entry.stalled_at = math.inf
        for lease in entry.waiting:
            lease.engine = entry.engine
            entry.holders.add(lease)
            lease.decided.set()
        entry.waiting.clear()
