"""The local engine: its start and end, its messages, and its use of idle time."""

import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path

from sessions.backends import autotune, hardware
from sessions.backends.base import Backend
from sessions.config.settings import EngineSettings
from sessions.engine import messages
from sessions.engine.base import (
    SAVE_SECONDS,
    CacheOwner,
    EventStream,
    ModelInfo,
    PrefixHint,
    Request,
    stopping,
)
from sessions.engine.kv_cache.eraser import Eraser
from sessions.engine.kv_cache.prefetch import Prefetcher
from sessions.engine.kv_cache.slots import Slots
from sessions.engine.kv_cache.tiers import CacheTiers, ram_bytes
from sessions.engine.scheduler import Scheduler
from sessions.engine.sequence import Sequence
from sessions.engine.speculative.speculator import Speculator
from sessions.engine.step import run_step
from sessions.engine.thread import EngineThread, on_new_thread
from sessions.engine.tile_encoder import TileEncoder
from sessions.engine.warm_up import warm_up
from sessions.pictures.picture import ReadPicture
from sessions.plumbing.shutdown import Shutdown

_QUIET_SECONDS = 0.03  # The delay before prefetch, as a bot's next request often follows at once.
_RESERVATION_POLL_SECONDS = 0.001


class LocalEngine:
    """The `Engine` that runs a model in this process.

    The engine thread owns the back end, the scheduler and the KV cache. Other threads send
    messages, which it reads between batches.
    """

    def __init__(
        self,
        load: Callable[[], Backend],
        settings: EngineSettings,
        kv_cache_folder: Path | None = None,
        thread: EngineThread | None = None,
        read_picture: ReadPicture | None = None,
    ) -> None:
        """Returns once the model can generate, or raises what `load` raised.

        Engines that are loaded at the same time must share one `thread`. An engine sees pictures
        only with `read_picture`.
        """
        self.failure: Exception | None = None
        self.outage: str | None = None
        self._settings = settings
        self._kv_cache_folder = kv_cache_folder
        self._read_picture = read_picture
        self._inbox = messages.Inbox()
        self._sequences_read = 0
        self._shutdown = Shutdown()
        self._prefetch_at = 0.0
        self._save_seconds = SAVE_SECONDS
        self._idle_waiters: list[threading.Event] = []
        self._ended = threading.Event()
        self._backend = on_new_thread(load)
        self.usage = self._backend.usage
        self._thread = thread or EngineThread()
        try:
            self.model = self._thread.call(self._set_up)
            self._thread.add(self)
        except BaseException:
            self._backend.close()
            raise
        finally:
            if thread is None:
                self._thread.close()

    @property
    def generating(self) -> int:
        return len(self._scheduler.running)

    @property
    def waiting(self) -> int:
        return self._inbox.sequences_sent - self._sequences_read + len(self._scheduler.waiting)

    @property
    def has_hints(self) -> bool:
        return self._prefetcher.has_hints

    def submit(self, request: Request) -> EventStream:
        # Checked first, because building a sequence may compile a grammar.
        if self._shutdown.has_begun and not request.is_continuation:
            raise stopping()
        stream = EventStream(request.params.n)
        leader = Sequence(request, self.model, stream)
        followers = [
            Sequence(request, self.model, stream, leader, index)
            for index in range(1, request.params.n)
        ]
        if not self._send(messages.Submit([leader, *followers])):
            raise stopping()
        return stream

    def prefetch(self, cache_owner: CacheOwner, hint: PrefixHint) -> None:
        if self._settings.prefetch:
            self._prefetcher.add(cache_owner, hint)
            self._send(messages.HintAdded())

    def forget(self, cache_owner: CacheOwner) -> None:
        message = messages.Forget(cache_owner)
        if self._send(message):
            message.done.wait()

    def cached_revisions(self) -> set[str]:
        return self._eraser.revisions()

    def erase(self, outdated: Collection[str]) -> None:
        message = messages.Erase(outdated)
        if self._send(message):
            message.done.wait()
        else:
            self.wait()
            self._eraser.erase(outdated)

    def wait_until_idle(self, seconds: float | None = None) -> bool:
        """Wait until no request, prefetch or KV cache write is pending. False on a timeout.

        A write that `--kv-cache-writes` has postponed does not count as pending.
        """
        message = messages.NotifyWhenIdle()
        return not self._send(message) or message.idle.wait(seconds)

    def stop(self, grace_seconds: float = 0) -> None:
        self._shutdown.begin(grace_seconds)
        self._thread.wake()

    def wait(self, seconds: float | None = None) -> bool:
        """Wait for the engine to end. Returns False on a timeout."""
        return self._ended.wait(seconds)

    def close(self, save_seconds: float = SAVE_SECONDS) -> None:
        self._save_seconds = save_seconds
        self.stop()
        self.wait()
        self._prefetcher.close()

    def _send(self, message: messages.Message) -> bool:
        """Returns False if the engine thread will never read the message."""
        if not self._inbox.put(message):
            return False
        self._thread.wake()
        return True

    # The methods below run on the engine thread. The public ones implement `thread.Task`.

    @property
    def has_requests(self) -> bool:
        return self._scheduler.has_work and not self.failure

    def seconds_until_work(self) -> float:
        if self._scheduler.running or self.failure:
            return 0
        if self._scheduler.waiting:  # The requests wait for a reserved slot, or for a file's read.
            return _RESERVATION_POLL_SECONDS
        wake_at = min(self._shutdown.deadline, self._slots.next_save_at)
        if self._wants_prefetch:
            wake_at = min(wake_at, self._prefetch_at)
        return wake_at - time.monotonic()

    def poll(self) -> bool:
        self._guarded(self._read_inbox)
        if not (self.failure or self._shutdown.is_overdue):
            return True
        # Saving the KV caches takes seconds, in which other models go on.
        threading.Thread(target=self._shut_down, name="engine-end", daemon=True).start()
        return False

    def step(self, is_shared: bool) -> None:
        self._scheduler.is_shared = is_shared
        self._guarded(self._step)

    def maintain(self, is_idle: bool) -> None:
        if not is_idle:
            self._prefetch_at = time.monotonic() + _QUIET_SECONDS
        self._guarded(lambda: self._maintain_cache(is_idle))
        self._guarded(self._notify_if_idle)

    def _guarded(self, work: Callable[[], None]) -> None:
        """An unexpected error ends this engine, and no other."""
        if not self.failure:
            try:
                work()
            except Exception as error:
                self.failure = error

    def _set_up(self) -> ModelInfo:
        backend = self._backend
        settings = self._settings
        shape = warm_up(backend)
        needs_checkpoints = shape.rewindable_length < backend.capacity.context
        checkpoint_bytes = ram_bytes(settings.checkpoint_ram) if needs_checkpoints else 0
        threads = settings.threads or hardware.usable_cores()
        chunk = settings.prefill_chunk or autotune.best_chunk(
            backend, settings.cache_folder, threads
        )
        self._tiers = CacheTiers(settings, self._kv_cache_folder, shape)
        vision, read = backend.vision, self._read_picture
        encoder = TileEncoder(vision, read) if vision and read else None
        self._slots = Slots(backend, self._tiers, checkpoint_bytes, encoder)
        self._eraser = Eraser(self._slots, self._tiers)
        self._prefetcher = Prefetcher(self._slots, self._thread.wake)
        self._scheduler = Scheduler(
            self._slots,
            backend.batch_size,
            chunk,
            time_slice=settings.time_slice,
            paused_bytes=ram_bytes(settings.kv_cache_ram),
        )
        self._speculator = Speculator(
            backend, self._slots, self._scheduler, is_on=settings.speculative_decoding
        )
        return ModelInfo(
            kind=backend.kind,
            tokenizer=backend.tokenizer,
            context=backend.capacity.context,
            default_window=backend.capacity.window,
            adapters=backend.adapters,
            vision=vision if encoder else None,
            needs_checkpoints=checkpoint_bytes > 0,
        )

    def _step(self) -> None:
        if self._shutdown.has_begun:
            self._scheduler.refuse_new()
        run_step(self._slots, self._scheduler, self._speculator)

    @property
    def _wants_prefetch(self) -> bool:
        if self._shutdown.has_begun or self._scheduler.has_work:
            return False
        return self._prefetcher.can_step or self._speculator.lagging_slot is not None

    def _maintain_cache(self, is_idle: bool) -> None:
        """Save a KV cache that a crash would lose, or else prefetch one chunk."""
        self._prefetcher.drop_unused_file()
        now = time.monotonic()
        if self._slots.next_save_at <= now:
            self._slots.save_next(is_idle)
        elif self._prefetch_at <= now and self._wants_prefetch:
            if slot := self._speculator.lagging_slot:
                self._speculator.catch_up(slot)
            else:
                self._prefetcher.step(self._scheduler.prefill_chunk)

    def _notify_if_idle(self) -> None:
        if not self._idle_waiters or self._scheduler.has_work or self._slots.has_pending_save:
            return
        has_work = self._prefetcher.has_hints or self._speculator.lagging_slot
        if has_work and not self._shutdown.has_begun:
            return
        self._tiers.flush()
        self._release_idle_waiters()

    def _release_idle_waiters(self) -> None:
        while self._idle_waiters:
            self._idle_waiters.pop().set()

    def _read_inbox(self) -> None:
        while message := self._inbox.take():
            self._handle(message)

    def _handle(self, message: messages.Message) -> None:
        match message:
            case messages.Submit(sequences):
                self._prefetcher.drop(sequences[0].request.cache_owner)
                for sequence in sequences:
                    self._scheduler.add(sequence)
                self._sequences_read += len(sequences)
            case messages.Forget(cache_owner, done):
                try:
                    self._prefetcher.drop(cache_owner)
                    self._scheduler.cancel_running(cache_owner)
                    self._eraser.forget(cache_owner.conversation)
                finally:
                    done.set()
            case messages.Erase(outdated, done):
                try:
                    self._eraser.erase(outdated)
                finally:
                    done.set()
            case messages.HintAdded():
                self._prefetch_at = time.monotonic() + _QUIET_SECONDS
            case messages.NotifyWhenIdle(idle):
                self._idle_waiters.append(idle)

    def _shut_down(self) -> None:
        """Runs on a thread of its own, after the engine thread has dropped this task."""
        self._shutdown.begin()
        self._inbox.close()
        try:
            self._read_inbox()
            self._scheduler.abort_all()
            if not self.failure:
                self._slots.close(self._save_seconds)
            self._backend.close()
        finally:
            self._release_idle_waiters()
            self._ended.set()
