"""The pool of models: loading one on first use, and unloading it to free its memory.

A request holds a lease while it uses a model. Every change ends in `_decide`, which starts the
loads and unloads that are due, and grants the leases that can be granted.
"""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sessions.backends import hardware
from sessions.config.model_tables import ModelConfig
from sessions.engine.base import HEARTBEAT_SECONDS, block, stopping
from sessions.engine.cancellation import Cancellation
from sessions.errors import ModelFailed
from sessions.models.drain import Drain
from sessions.models.eviction import choose_victim
from sessions.models.lease import Lease, Loaded, LoadedChat
from sessions.models.loader import Loader
from sessions.models.model import Model
from sessions.plumbing.shutdown import Shutdown
from sessions.reply.plan import Profile

log = logging.getLogger(__name__)

CLOSE_SECONDS = 8
"""How long `close` waits for the loads and unloads that are under way."""

_UNLOAD_SAVE_SECONDS = 60
_POLL_SECONDS = 0.1  # For the end of a download, and for a stall.


class Pool:
    """Decides which models are loaded. Any thread may use it."""

    def __init__(self, loader: Loader, max_loaded: int) -> None:
        self._loader = loader
        self.max_loaded = max_loaded
        self.models: list[Model] = []
        """Also those that are no longer offered, as they may still be loaded."""
        self.shutdown = Shutdown()
        self._changed = threading.Condition()
        self._decide_at = math.inf
        self._closed_at = math.inf
        threading.Thread(target=self._keep_time, name="pool", daemon=True).start()

    def add(self, model: Model) -> None:
        """The default model is loaded at once, and a failure to do so is raised."""
        loaded = self._loader.load(model, model.config) if model.is_default else None
        with self._changed:
            self.models = [*self.models, model]
            if loaded:
                self._set_loaded(model, loaded)

    def loaded_chat_models(self) -> dict[Model, LoadedChat]:
        return {model: chat for model in self.models if (chat := model.chat)}

    @contextmanager
    def lease(self, model: Model, *, is_patient: bool = False) -> Iterator[Lease]:
        """Ask for the model. `Lease.wait` ends once it is there."""
        with self._changed:
            if self.shutdown.has_begun and not model.loaded:
                raise stopping()
            model.waiting.append(lease := Lease(model.profile, self.shutdown, is_patient))
            self._decide()
        try:
            yield lease
        finally:
            self._release(model, lease)

    def load(self, model: Model, cancellation: Cancellation) -> None:
        """Return once the model is loaded with its present settings."""
        with self.lease(model, is_patient=True) as lease:
            block(lease.wait(cancellation))

    def profile(self, model: Model, cancellation: Cancellation) -> Profile:
        """For a request that generates nothing. Only a model that has no profile yet is loaded."""
        if profile := model.profile:
            return profile
        with self.lease(model) as lease:
            block(lease.wait(cancellation))
            return lease.profile

    def unload(self, model: Model, cancellation: Cancellation) -> None:
        """Return once the model has been unloaded. A request that gives up leaves it as it is."""
        with self._changed:
            unloads = model.unloads
            model.unload_requests += 1
            try:
                self._decide()
                while model.unloads == unloads and model.state != "unloaded":
                    if self.shutdown.has_begun:
                        raise stopping()
                    cancellation.raise_if_dropped()
                    self._changed.wait(HEARTBEAT_SECONDS)
            finally:
                model.unload_requests -= 1
                self._decide()

    def reconfigure(self, model: Model, config: ModelConfig | None) -> None:
        """Have the model loaded anew with `config`. With None, it is no longer offered."""
        with self._changed:
            model.is_offered = config is not None
            if config and config is not model.config:
                is_other_model = config.settings.model != model.config.settings.model
                model.config, model.profile = config, None
                if is_other_model:
                    model.download = None
                    model.start_download()
            self._decide()

    def keep_alive(self, model: Model, seconds: float | None) -> None:
        """Unload the model once it has been idle so long. None leaves that to its settings."""
        with self._changed:
            model.keep_alive = seconds if model.loaded else None
            self._decide()

    def reconsider(self) -> None:
        """Call when a writer wants a model's file."""
        with self._changed:
            self._decide()

    def stop(self, grace_seconds: float = 0) -> None:
        """See `Engine.stop`. This takes no lock either."""
        self.shutdown.begin(grace_seconds)
        for model in self.models:
            if loaded := model.loaded:
                loaded.engine.stop(grace_seconds)

    def close(self) -> None:
        """Close all engines. A load that is under way gets a few seconds to end."""
        self.stop()
        with self._changed:
            self._closed_at = min(self._closed_at, time.monotonic())  # A second call adds no wait.
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: all(each.state in ("loaded", "unloaded") for each in self.models),
                self._closed_at + CLOSE_SECONDS - time.monotonic(),
            )
        for model in self.models:
            if model.loaded:
                model.loaded.engine.close()
                model.release_files()

    @property
    def _unloads(self) -> int:
        return sum(model.unloads for model in self.models)

    def _release(self, model: Model, lease: Lease) -> None:
        with self._changed:
            lease.loaded = None  # Whatever still refers to the lease must not keep the weights.
            if lease in model.holders:
                model.holders.remove(lease)
                model.last_used = time.monotonic()
            elif lease in model.waiting:
                model.waiting.remove(lease)
                model.needs_memory &= bool(model.waiting)
            self._decide()

    # Each of these three methods has a thread of its own.

    def _keep_time(self) -> None:
        with self._changed:
            while self._closed_at == math.inf:
                seconds = self._decide_at - time.monotonic()
                if seconds > 0:
                    self._changed.wait(min(seconds, threading.TIMEOUT_MAX))
                else:
                    self._decide_at = math.inf
                    self._decide()

    def _load(self, model: Model, config: ModelConfig, has_company: bool) -> None:
        unloads = self._unloads
        if has_company and not self._loader.fits(config):
            log.info("%s needs the memory of another model.", config.name)
            with self._changed:
                model.needs_memory = unloads == self._unloads  # Or memory has become free since.
                self._set_unloaded(model)
            return
        began = time.monotonic()
        log.info("Loading %s.", config.name)
        outcome = self._loader.load_for_requests(model, config)
        if isinstance(outcome, ModelFailed):
            hardware.return_freed_memory()
            with self._changed:
                while model.waiting and config is model.config:
                    model.waiting.pop().refuse(outcome)
                self._set_unloaded(model)
            return
        model.load_seconds = time.monotonic() - began
        log.info("Loaded %s in %.1f s.", config.name, model.load_seconds)
        with self._changed:
            self._set_loaded(model, outcome)
        if self.shutdown.has_begun:
            outcome.engine.stop()

    def _unload(self, model: Model, loaded: list[Loaded]) -> None:
        """`loaded` comes in a list, so that this thread's arguments do not keep it in memory."""
        if failure := loaded[0].engine.failure:
            log.error("Error: %s has failed, and is unloaded: %s", model.name, failure)
            del failure  # Its traceback holds the weights.
        try:
            loaded.pop().engine.close(_UNLOAD_SAVE_SECONDS)
            hardware.return_freed_memory()
            log.info("Unloaded %s.", model.name)
        finally:
            model.release_files()
            with self._changed:
                model.unloads += 1
                for other in self.models:
                    other.needs_memory = False
                self._set_unloaded(model)

    # The methods below run under the lock.

    def _set_loaded(self, model: Model, loaded: Loaded) -> None:
        model.state, model.loaded = "loaded", loaded
        model.loaded_at = model.last_used = time.monotonic()
        if loaded.config is model.config:
            model.profile = loaded.profile if isinstance(loaded, LoadedChat) else None
            _grant(model, loaded, model.waiting)  # First, or `_decide` could evict it unused.
        self._decide()
        self._changed.notify_all()

    def _set_unloaded(self, model: Model) -> None:
        model.state, model.keep_alive = "unloaded", None
        self._decide()
        self._changed.notify_all()

    def _decide(self) -> None:
        leaving = {model for model in self.models if self._must_leave(model)}
        if not self.shutdown.has_begun:
            leaving |= self._load_or_make_room(leaving)
        for model in self.models:
            if model.loaded and model not in leaving:
                model.drain = None
                _grant(model, model.loaded, model.waiting)
            elif model.loaded and not self.shutdown.has_begun:
                self._drain(model, model.loaded)

    def _must_leave(self, model: Model) -> bool:
        if not model.loaded:
            return False
        if model.failure:
            return not model.is_default  # The service ends with its default model.
        if model.unload_requests or model.loaded.config is not model.config or not model.is_offered:
            return True
        if model.is_file_wanted:
            return True
        return model.is_idle and self._is_time(model.last_used + model.unload_after)

    def _load_or_make_room(self, leaving: set[Model]) -> set[Model]:
        """Serve the models that requests wait for, first come first. Returns those to evict."""
        present = [m for m in self.models if m.counts_as_loaded and m.state != "unloaded"]
        staying = [m for m in present if m.state != "unloading" and m not in leaving]
        free = (self.max_loaded or math.inf) - len(present)
        soon_free = len(present) - len(staying)
        evicted: set[Model] = set()
        is_memory_claimed = any(model.state == "loading" and model.is_local for model in present)
        wanted = [model for model in self.models if model.waiting and model.state == "unloaded"]
        for model in sorted(wanted, key=lambda model: model.waiting[0].arrived):
            if model.is_downloading:  # It must not take the place of a model that can generate.
                self._is_time(time.monotonic() + _POLL_SECONDS)
            elif not model.counts_as_loaded:
                self._start_loading(model, has_company=False)
            elif is_memory_claimed and model.is_local and free > 0:
                continue  # How much is free shows only once the earlier model has loaded.
            elif free > 0 and not (model.needs_memory and present):
                free -= 1
                self._start_loading(model, has_company=bool(present))
                present.append(model)
            elif soon_free + min(free, 0) > 0:
                soon_free -= 1
            elif victim := choose_victim([m for m in staying if m.loaded], model, self._is_time):
                staying.remove(victim)
                evicted.add(victim)
            is_memory_claimed |= (model in present and model.is_local) or model.needs_memory
        return evicted

    def _start_loading(self, model: Model, *, has_company: bool) -> None:
        """With other models in memory, the load first checks that the rest of it is enough."""
        model.state, model.needs_memory = "loading", False
        arguments = (model, model.config, has_company)
        threading.Thread(target=self._load, args=arguments, daemon=True).start()

    def _drain(self, model: Model, loaded: Loaded) -> None:
        """Unload the model once its leases have ended or stalled."""
        model.drain = drain = model.drain or Drain(model.holders)
        drain.update(model.holders, model.is_computing)
        if model.holders and not drain.is_stalled:
            self._is_time(time.monotonic() + _POLL_SECONDS)
            is_running = not (model.failure or model.is_file_wanted)
            if is_running and time.monotonic() >= drain.holds_back_until:
                _grant(model, loaded, [each for each in model.waiting if not each.is_patient])
            return
        while model.holders:
            model.holders.pop().loaded = None
        model.state, model.loaded, model.drain = "unloading", None, None
        threading.Thread(target=self._unload, args=(model, [loaded]), daemon=True).start()

    def _is_time(self, due: float) -> bool:
        """Whether `due` has come. If not, `_decide` is scheduled for that time."""
        if time.monotonic() >= due:
            return True
        if due < self._decide_at:
            self._decide_at = due
            self._changed.notify_all()
        return False


def _grant(model: Model, loaded: Loaded, leases: list[Lease]) -> None:
    for lease in leases:
        model.holders.add(lease)
        lease.grant(loaded)
    model.waiting = [lease for lease in model.waiting if lease not in model.holders]
