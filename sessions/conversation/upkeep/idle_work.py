"""Preparing a conversation's next turn in idle time: prefetch, the recall index and the summary."""

import logging
import threading
from contextlib import suppress
from functools import partial

from cachetools import FIFOCache

from sessions.config.api_keys import ApiKeys
from sessions.config.settings import Settings
from sessions.conversation.memory.summarizer import Summarizer
from sessions.conversation.open_contexts import OpenContexts
from sessions.conversation.queue.places import Queue
from sessions.conversation.turn_prompts import TurnPrompts
from sessions.engine.base import Prefix
from sessions.errors import (
    Busy,
    DatabaseDamaged,
    InvalidRequest,
    SessionsError,
    UnknownConversation,
)
from sessions.models.model import Model
from sessions.models.names import Models
from sessions.models.pool import Pool
from sessions.params.memory import Memory
from sessions.params.sampling import DEFAULT_PARAMS, SamplingParams
from sessions.provenance import prompt_params
from sessions.records import ConversationId
from sessions.store.history import History
from sessions.store.store import Store

log = logging.getLogger(__name__)

QUIET_SECONDS = 0.1  # A bot's next request often follows at once.
_MAX_PENDING = 1024


class IdleWork:
    """Gives the engines their prefix hints, and keeps up the memory on a thread of its own.

    Memory work starts only when no request and no prefetch is left, and yields to either. None
    of it loads a model or keeps one loaded.
    """

    def __init__(
        self,
        store: Store,
        queue: Queue,
        models: Models,
        pool: Pool,
        memory: Memory,
        contexts: OpenContexts,
        settings: Settings,
    ) -> None:
        self._store = store
        self._queue = queue
        self._models = models
        self._pool = pool
        self._memory = memory
        self._contexts = contexts
        self._settings = settings
        self._summarizer = Summarizer(store, memory)
        self._changed = threading.Condition()
        self._pending = FIFOCache[tuple[str, str], ConversationId](_MAX_PENDING)
        self._current: ConversationId | None = None
        """It stays until its work is done, as the summarizer keeps only one draft."""
        self._closed = threading.Event()
        self._prepare_most_recent(ApiKeys(settings.api_key), settings.slots)
        self._thread = threading.Thread(target=self._run, name="memory", daemon=True)
        self._thread.start()

    def prepare(self, conversation_id: ConversationId) -> None:
        self._prefetch(conversation_id)
        with self._changed:
            self._pending.setdefault(conversation_id.key, conversation_id)
            self._changed.notify_all()

    def wait_until_done(self, seconds: float) -> bool:
        """Wait until no memory work is left. False on a timeout."""
        with self._changed:
            return self._changed.wait_for(lambda: not (self._pending or self._current), seconds)

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        self._thread.join()

    def _prefetch(self, conversation_id: ConversationId) -> None:
        """Queue a prefetch on every loaded engine.

        The hint looks up the conversation's model, and is empty for the others.
        """
        for model, chat in self._pool.loaded_chat_models().items():
            hint = partial(self._hint, conversation_id, model)
            chat.engine.prefetch(conversation_id.cache_owner, hint)

    def _hint(self, conversation_id: ConversationId, hinted: Model) -> list[Prefix]:
        try:
            with self._store.history(conversation_id) as history:
                model, requested = self._next_turn(history)
                if model is not hinted or not (chat := model.chat):
                    return []
                if self._contexts.of(conversation_id, history):
                    return []  # The next round extends the last prompt, with its context.
                params = chat.profile.params.for_conversation(history.conversation, requested)
                prompts = TurnPrompts(chat.profile.prompts, history, self._memory)
                return prompts.next_prefixes(params)
        except SessionsError:  # The next request will get the same error.
            return []

    def _next_turn(self, history: History) -> tuple[Model, SamplingParams]:
        """The next request is expected to choose the model and parameters that the last did."""
        conversation, last = history.conversation, history.last_generated()
        if last and last.provenance:
            with suppress(SessionsError):  # That request's model or adapter may be gone.
                requested = prompt_params(last.provenance, self._settings)
                model = self._models.for_turn(requested.model, conversation)
                if profile := model.profile:
                    profile.params.resolve(requested)
                return model, requested
        return self._models.for_turn("", conversation), DEFAULT_PARAMS

    def _prepare_most_recent(self, keys: ApiKeys, count: int) -> None:
        recent = [
            (conversation.updated, owner, conversation.uuid)
            for owner in keys.owners
            for conversation, *_ in self._store.recent(owner, count)
        ]
        for _, owner, uuid in sorted(recent)[-count:]:
            self.prepare(ConversationId(uuid, owner))

    # The methods below run on the memory thread.

    def _run(self) -> None:
        while self._wait_for_idle_time():
            with self._changed:
                self._current = self._current or self._pending.popitem()[1]
            if not self._try_work(self._current):
                with self._changed:
                    self._current = None
                    self._changed.notify_all()

    def _wait_for_idle_time(self) -> bool:
        """Wait until there is work, and time for it. False once closed."""
        with self._changed:
            must_pause = not (self._pending or self._current)
            self._changed.wait_for(lambda: self._pending or self._current or self._closed.is_set())
        while must_pause or self._must_yield():
            if self._closed.wait(QUIET_SECONDS):
                return False
            must_pause = False
        return True

    def _must_yield(self) -> bool:
        if self._closed.is_set() or self._pool.shutdown.has_begun or self._queue.request_count:
            return True
        # An engine that is down keeps its hints. Unless the service is down with it, go on.
        return any(
            engine.has_hints and (model.is_default or not (engine.outage or engine.failure))
            for model, (_, engine, _) in self._pool.loaded_chat_models().items()
        )

    def _try_work(self, conversation_id: ConversationId) -> bool:
        """Returns whether more is left to do. Failed work is tried again after the next turn."""
        try:
            return self._work(conversation_id)
        except (UnknownConversation, Busy, InvalidRequest):
            pass  # The model is being unloaded, or the next turn will get this error too.
        except DatabaseDamaged:
            pass  # The store has logged it.
        except SessionsError as error:
            log.warning("A summary could not be written: %s", error)
        except Exception:
            log.exception("A summary could not be written.")
        return False

    def _work(self, conversation_id: ConversationId) -> bool:
        with self._store.history(conversation_id) as history:
            memory = self._memory.overridden_by(history.conversation.in_force.memory)
            if not (memory.recall or memory.summary):
                return False
            if any(each.response and not each.response.is_turn for each in history.last(1)):
                return False  # A chain of OpenAI responses has no memory.
            model, requested = self._next_turn(history)
        if memory.recall:
            self._store.index_for_recall(conversation_id, self._must_yield)
        if self._must_yield():
            return True
        if not (memory.summary and (chat := model.chat)):
            return False
        try:
            is_due = self._summarizer.work(chat, conversation_id, requested, self._must_yield)
        except SessionsError:
            self._prefetch(conversation_id)
            raise
        if is_due:  # The next window has a new summary, or the step has displaced a KV cache.
            self._prefetch(conversation_id)
        return is_due
