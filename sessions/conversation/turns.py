"""The turns of a stored conversation: taking one, and previewing its prompt."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from sessions.conversation.open_contexts import OpenContexts
from sessions.conversation.precondition import NO_PRECONDITION, Precondition
from sessions.conversation.queue.places import LockRequest
from sessions.conversation.queue.progress import Progress
from sessions.conversation.queue.stopping import Stopper
from sessions.conversation.upkeep.cache_sweeper import CacheSweeper
from sessions.conversation.upkeep.idle_work import IdleWork
from sessions.engine.base import CacheOwner, Delta, Finished, ModelInfo, Waiting
from sessions.engine.cancellation import CancelReason, DisconnectCheck
from sessions.errors import Conflict, ConversationDeleted, UnknownConversation
from sessions.models.model import Model
from sessions.models.names import Models
from sessions.params.sampling import SamplingParams
from sessions.prompt.builder import ChatPrompt, Query
from sessions.prompt.reply_start import ReplyPrefix
from sessions.provenance import Origin, new_seed
from sessions.records import ConversationId, Json, Message, Reply, new_revision
from sessions.reply.events import ReplyEvents, Started
from sessions.reply.generate import ReplyPlan, ReplyRunner
from sessions.reply.stages import Stages
from sessions.store.editor import Editor
from sessions.store.history import History
from sessions.store.idempotency import AlreadyDone, IdempotencyKey
from sessions.store.store import Store
from sessions.store.stored_reply import reply_from_json


class Preview(NamedTuple):
    """A turn's prompt, the first message of its context window, and the model that it is for."""

    chat: ChatPrompt
    first: Message | None
    model: ModelInfo


class TurnOptions(NamedTuple):
    """How a turn differs from a plain native one."""

    defaults: SamplingParams | None = None
    """The compatible API's default sampling parameters, in place of the server's."""
    store: bool = True
    response: Callable[[Reply], Json] | None = None
    """Returns the `Message.response` of the reply."""
    precondition: Precondition = NO_PRECONDITION


_NATIVE = TurnOptions()


class Turns:
    """Plans each turn from the stored history, and stores its outcome."""

    def __init__(
        self,
        store: Store,
        models: Models,
        sweeper: CacheSweeper,
        idle_work: IdleWork,
        contexts: OpenContexts,
    ) -> None:
        self._store = store
        self._models = models
        self._locks = models.locks
        self._sweeper = sweeper
        self._idle_work = idle_work
        self._contexts = contexts
        self.stopper = Stopper(store, self._locks)

    def chat(
        self,
        conversation_id: ConversationId,
        query: Query,
        params: SamplingParams,
        is_disconnected: DisconnectCheck,
        idempotency_key: IdempotencyKey | None = None,
        options: TurnOptions = _NATIVE,
    ) -> ReplyEvents:
        """Take a turn. A retry of a stored turn replays the stored reply."""
        try:
            self._store.check_idempotency_key(conversation_id.owner, idempotency_key)
            lock = self._locks.enqueue(
                conversation_id.key, conversation_id.lane, is_disconnected, idempotency_key
            )
            with lock:
                progress = Progress(query.action, query.messages) if options.store else None
                if not lock.is_retry:  # A waiting retry's turn may be stored already.
                    lock.progress = progress
                runner = yield from self._wait_for_runner(conversation_id, params, lock)
                lock.progress = progress
                plan = partial(
                    self._plan_turn, runner, conversation_id, query, params, lock, options
                )
                yield from runner.run(lock, plan)
        except ConversationDeleted:
            raise UnknownConversation(conversation_id.uuid) from None
        except AlreadyDone as done:
            reply = reply_from_json(done.answer)
            yield Started(reply.stream, reply.reply_id)
            if reply.stream:
                yield from _as_deltas(reply.finished)
            yield reply

    def preview(
        self,
        conversation_id: ConversationId,
        query: Query,
        params: SamplingParams,
        is_disconnected: DisconnectCheck = lambda: False,
    ) -> Preview:
        """The prompt that `chat` would send."""
        runner = self._model_for(conversation_id, params).require_runner(is_disconnected)
        with self._indexed_history(runner, conversation_id) as history:
            params = runner.params.for_conversation(history.conversation, params)
            query = self._with_open_context(conversation_id, history, query)
            chat = runner.prompts.for_turn(history, query, params)
            first = history.first_in(chat.window)
        ReplyPlan(chat, params, CacheOwner(*conversation_id.key)).compile()
        return Preview(chat, first, runner.model)

    def _wait_for_runner(
        self, conversation_id: ConversationId, params: SamplingParams, lock: LockRequest
    ) -> Stages[ReplyRunner]:
        """Wait for the lock and then for the model, which a PUT ahead in the queue may change."""

        def unless_withdrawn(heartbeats: Iterable[Waiting]) -> Iterator[Waiting]:
            self.stopper.raise_if_withdrawn(conversation_id, lock)
            for heartbeat in heartbeats:
                self.stopper.raise_if_withdrawn(conversation_id, lock)
                yield heartbeat

        yield from unless_withdrawn(lock.wait())
        # Check again: the first try may have been ahead of this retry in the queue.
        self._store.check_idempotency_key(conversation_id.owner, lock.idempotency_key)
        model = self._model_for(conversation_id, params)
        while not (runner := model.runner):
            with closing(model.wait_for_load(lock.raise_if_dropped)) as heartbeats:
                yield from unless_withdrawn(heartbeats)
        self.stopper.raise_if_withdrawn(conversation_id, lock)
        return runner

    def _model_for(self, conversation_id: ConversationId, params: SamplingParams) -> Model:
        return self._models.for_chat(params.model, self._store.conversation(conversation_id))

    def _with_open_context(
        self, conversation_id: ConversationId, history: History, query: Query
    ) -> Query:
        """A later round of a tool loop keeps the turn's context, unless it brings its own."""
        if query.message or query.context:
            return query
        return replace(query, context=self._contexts.of(conversation_id, history))

    @contextmanager
    def _indexed_history(
        self, runner: ReplyRunner, conversation_id: ConversationId
    ) -> Iterator[History]:
        """If the conversation recalls, first index what idle time has not got to."""
        with self._store.history(conversation_id) as history:
            if not runner.prompts.memory_of(history.conversation).recall:
                yield history
                return
        self._store.index_for_recall(conversation_id)
        with self._store.history(conversation_id) as history:
            yield history

    def _plan_turn(
        self,
        runner: ReplyRunner,
        conversation_id: ConversationId,
        query: Query,
        params: SamplingParams,
        lock: LockRequest,
        options: TurnOptions,
    ) -> ReplyPlan:
        key = lock.idempotency_key
        with self._indexed_history(runner, conversation_id) as history:
            options.precondition.check(history)
            resolved = runner.params.for_conversation(
                history.conversation, params, options.defaults
            )
            old = None if query.action == "add" else history.last_reply()
            if old and query.action == "continue":
                query, resolved = _continuing(old, query, resolved)
            elif old and not query.prefix.name:
                query = replace(query, prefix=replace(query.prefix, name=old.name))
            visible = history.before(old.position) if old else history
            query = self._with_open_context(conversation_id, visible, query)
            chat = runner.prompts.for_turn(visible, query, resolved)
        if lock.progress:
            lock.progress.message_id = old.id if old else None
            lock.progress.since = history.conversation.updated
        # A regenerate removes text, but none that is in its own KV cache.
        revision = new_revision() if query.action == "regenerate" else history.conversation.revision
        self._sweeper.watch_turn(
            conversation_id, revision, lock.released, params, query.tool_options
        )

        def store_reply(editor: Editor, reply: Reply) -> Reply:
            # An import can replace the conversation without taking its lock.
            was_replaced = editor.conversation.id != history.conversation.id
            if was_replaced or lock.cancellation.reason is CancelReason.DELETED:
                raise ConversationDeleted
            if query.action == "regenerate" and reply.finished.reason == "cancelled":
                return reply  # A partial reply must not replace a whole one.
            if chat.has_moved:
                editor.adopt_next_summary()
            if old is None:
                if query.earlier:
                    editor.append(query.earlier)
                response = options.response(reply) if options.response else None
                return editor.add_turn(query.message, reply, chat.window, response)
            if query.action == "continue":
                return editor.extend_reply(old, reply, chat.window)
            reply = editor.replace_reply(old, reply, chat.window)
            if editor.conversation.revision == history.conversation.revision:  # No other edit.
                editor.set_revision(revision)
            return reply

        def commit(reply: Reply) -> Reply:
            finished = reply.finished
            if not (finished.text or finished.reasoning or finished.tool_calls):
                self.stopper.raise_if_withdrawn(conversation_id, lock)
            if not options.store:
                return reply
            stored = self._store.change(
                conversation_id, lambda e: store_reply(e, reply), key, lock.arrived
            )
            if stored.reply_id:
                self._contexts.record(conversation_id, query.context, stored)
            self._idle_work.prepare(conversation_id, params)
            return stored

        # A retry after a crash samples as the first try did.
        seed = new_seed(conversation_id.key, key.key, key.request) if key else new_seed()
        cache_owner = CacheOwner(*conversation_id.key)
        return ReplyPlan(chat, resolved, cache_owner, Origin(params, seed), commit, revision)


def _continuing(old: Message, query: Query, params: SamplingParams) -> tuple[Query, SamplingParams]:
    """The query and parameters that extend `old`. Its thought stays inline or apart, as it is."""
    if old.tool_calls:
        raise Conflict("The last reply ends in a tool call. Send the result, or regenerate it.")
    if old.reasoning or old.content:
        params = params.replace(reasoning="separate" if old.reasoning else "inline")
    return replace(query, prefix=ReplyPrefix.continuing(old)), params


def _as_deltas(finished: Finished) -> Iterator[Delta]:
    if finished.reasoning:
        yield Delta("", reasoning=finished.reasoning)
    if finished.text:
        yield Delta(finished.text, logprobs=finished.logprobs)
    for call in finished.tool_calls:
        yield Delta("", tool_call=call)
