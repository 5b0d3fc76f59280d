"""Preparing a conversation's next turn in idle time: prefetch, the recall index and the summary."""

import logging
import threading
from contextlib import suppress
from functools import partial

from sessions.config.api_keys import ApiKeys
from sessions.config.settings import Settings
from sessions.conversation.memory.summarizer import Summarizer
from sessions.conversation.open_contexts import OpenContexts
from sessions.conversation.upkeep.cache_sweeper import CacheSweeper
from sessions.engine.base import CacheOwner, Prefix
from sessions.errors import (
    Busy,
    DatabaseDamaged,
    InvalidRequest,
    SessionsError,
    UnknownConversation,
)
from sessions.models.model import Model
from sessions.models.names import Models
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
        models: Models,
        sweeper: CacheSweeper,
        contexts: OpenContexts,
        settings: Settings,
    ) -> None:
        self._store = store
        self._models = models
        self._sweeper = sweeper
        self._settings = settings
        self._summarizer = Summarizer(store)
        self._contexts = contexts
        self._changed = threading.Condition()
        self._pending: dict[tuple[str, str], SamplingParams | None] = {}
        """By `ConversationId.key`, oldest first."""
        self._is_working = False
        self._closed = threading.Event()
        self._prepare_most_recent(ApiKeys(settings.api_key), settings.slots)
        self._thread = threading.Thread(target=self._run, name="memory", daemon=True)
        self._thread.start()

    def prepare(
        self, conversation_id: ConversationId, requested: SamplingParams | None = None
    ) -> None:
        """Prepare for a turn whose request sets `requested`, or else what the last turn's did."""
        self._prefetch(conversation_id, requested)
        with self._changed:
            self._pending[conversation_id.key] = requested
            if len(self._pending) > _MAX_PENDING:
                del self._pending[next(iter(self._pending))]
            self._changed.notify_all()

    def wait_until_done(self, seconds: float) -> bool:
        """Wait until no memory work is left. False on a timeout."""
        with self._changed:
            return self._changed.wait_for(lambda: not (self._pending or self._is_working), seconds)

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        self._thread.join()

    def _prefetch(self, conversation_id: ConversationId, requested: SamplingParams | None) -> None:
        """Every loaded model gets the hint, as only the database knows whose it is."""

        def hint(hinted: Model) -> list[Prefix]:
            try:
                with self._store.history(conversation_id) as history:
                    conversation = history.conversation
                    model, layer = self._next_turn(history, requested)
                    if model is not hinted or not (runner := model.runner):
                        return []
                    if self._contexts.of(conversation_id, history):
                        return []  # The next round extends the last prompt, with its context.
                    params = runner.params.for_conversation(conversation, layer)
                    prefixes = runner.prompts.next_prefixes(history, params)
            except SessionsError:  # The next request will get the same error.
                return []
            self._sweeper.watch(conversation_id)
            return [each._replace(revision=conversation.revision) for each in prefixes]

        for model, engine in self._models.engines():
            engine.prefetch(CacheOwner(*conversation_id.key), partial(hint, model))

    def _next_turn(
        self, history: History, requested: SamplingParams | None
    ) -> tuple[Model, SamplingParams]:
        """The model of the next turn, and the parameters that its request is expected to set."""
        conversation = history.conversation
        if requested:
            return self._models.for_chat(requested.model, conversation), requested
        if provenance := history.last_provenance():
            with suppress(SessionsError):  # That request's model or adapter may be gone.
                last = prompt_params(provenance, self._settings)
                model = self._models.for_chat(last.model, conversation)
                if runner := model.runner:
                    runner.params.resolve(last)
                return model, last
        return self._models.for_chat("", conversation), DEFAULT_PARAMS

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
                owner, uuid = key = next(iter(self._pending))
                requested = self._pending.pop(key)
                self._is_working = True
            has_more = self._try_work(ConversationId(uuid, owner), requested)
            with self._changed:
                if has_more:  # It stays first, as the summarizer keeps only one draft.
                    self._pending = {key: requested} | self._pending
                self._is_working = False
                self._changed.notify_all()

    def _wait_for_idle_time(self) -> bool:
        """Wait until there is work, and time for it. False once closed."""
        with self._changed:
            must_pause = not self._pending
            self._changed.wait_for(lambda: self._pending or self._closed.is_set())
        while must_pause or self._must_yield():
            if self._closed.wait(QUIET_SECONDS):
                return False
            must_pause = False
        return True

    def _must_yield(self) -> bool:
        models = self._models
        if self._closed.is_set() or not models.registry.accepting or models.locks.request_count:
            return True
        # An engine that is down keeps its hints. Unless the service is down with it, go on.
        return any(
            engine.has_hints and (model.is_default or not (engine.outage or engine.failure))
            for model, engine in models.engines()
        )

    def _try_work(self, conversation_id: ConversationId, requested: SamplingParams | None) -> bool:
        """Returns whether more is left to do. Failed work is tried again after the next turn."""
        try:
            return self._work(conversation_id, requested)
        except (UnknownConversation, Busy, InvalidRequest):
            pass  # The model is being unloaded, or the next turn will get this error too.
        except DatabaseDamaged:
            pass  # The store has logged it.
        except SessionsError as error:
            log.warning("A summary could not be written: %s", error)
        except Exception:
            log.exception("A summary could not be written.")
        return False

    def _work(self, conversation_id: ConversationId, requested: SamplingParams | None) -> bool:
        with self._store.history(conversation_id) as history:
            memory = self._models.memory.overridden_by(history.conversation.memory)
            if not (memory.recall or memory.summary):
                return False
            if any(each.response and not each.is_turn_response for each in history.last(1)):
                return False  # A chain of OpenAI responses has no memory.
            model, layer = self._next_turn(history, requested)
        if memory.recall:
            self._store.index_for_recall(conversation_id, self._must_yield)
        if self._must_yield():
            return True
        runner, engine = model.runner, model.engine
        if not (memory.summary and runner and engine):
            return False
        try:
            is_due = self._summarizer.work(runner, engine, conversation_id, layer, self._must_yield)
        except SessionsError:
            self._prefetch(conversation_id, requested)
            raise
        if is_due:  # The next window has a new summary, or the step has displaced a KV cache.
            self._prefetch(conversation_id, requested)
        return is_due
