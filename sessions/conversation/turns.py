"""The turns of a stored conversation: taking one, previewing its prompt, and cancelling it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from sessions.conversation.cache_sweeper import CacheSweeper
from sessions.conversation.events import ReplyEvents, Started
from sessions.conversation.idle_work import IdleWork
from sessions.conversation.locks import LockRequest
from sessions.conversation.model import Model
from sessions.conversation.models import Models
from sessions.conversation.prompt.builder import ChatPrompt, Query
from sessions.conversation.prompt.reply_start import ReplyPrefix
from sessions.conversation.provenance import Origin, new_seed
from sessions.conversation.records import ConversationId, Json, Message, Reply, new_revision
from sessions.conversation.runner import ReplyPlan, ReplyRunner
from sessions.conversation.store.editor import Editor
from sessions.conversation.store.history import History
from sessions.conversation.store.idempotency import AlreadyDone, IdempotencyKey
from sessions.conversation.store.store import Store
from sessions.conversation.store.stored_reply import reply_from_json
from sessions.engine.base import CacheOwner, Delta, Finished, ModelInfo
from sessions.engine.cancellation import CancelReason, DisconnectCheck
from sessions.errors import Conflict, ConversationDeleted, UnknownConversation
from sessions.sampling_params import SamplingParams

_COMMIT_SECONDS = 10  # A cancelled turn is stored at once, unless its reader stalls.


class Preview(NamedTuple):
    """A turn's prompt, the first message of its context window, and the model that it is for."""

    chat: ChatPrompt
    first: Message | None
    model: ModelInfo


class TurnOptions(NamedTuple):
    """How a turn from a compatible API differs from a native one."""

    defaults: SamplingParams | None = None
    """They replace the server's sampling parameters."""
    store: bool = True
    response: Callable[[Reply], Json] | None = None
    """Returns the `Message.response` of the reply."""


_NATIVE = TurnOptions()


class Turns:
    """Plans each turn from the stored history, and stores its outcome."""

    def __init__(
        self, store: Store, models: Models, sweeper: CacheSweeper, idle_work: IdleWork
    ) -> None:
        self._store = store
        self._models = models
        self._locks = models.locks
        self._sweeper = sweeper
        self._idle_work = idle_work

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
                # The model is chosen under the lock, as a PUT ahead in the queue may change it.
                yield from lock.wait()
                # Check again: the first try may have been ahead of this retry in the queue.
                self._store.check_idempotency_key(conversation_id.owner, idempotency_key)
                model = self._model_for(conversation_id, params)
                while not (runner := model.runner):
                    yield from model.wait_for_load(lock.raise_if_dropped)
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
            chat = runner.prompts.for_turn(history, query, params)
            first = history.first_in(chat.window)
        ReplyPlan(chat, params, CacheOwner(*conversation_id.key)).compile()
        return Preview(chat, first, runner.model)

    def cancel(
        self,
        conversation_id: ConversationId,
        turn_key: str | None,
        idempotency_key: IdempotencyKey | None = None,
    ) -> bool:
        """End the running turn, or the one with that idempotency key, and wait for its commit."""
        turns = self._locks.generating(conversation_id.key)
        if turn_key:
            turns = [t for t in turns if t.idempotency_key and t.idempotency_key.key == turn_key]
        else:
            turns = turns[:1]
        try:  # Record the key first, so that a retry cannot cancel a newer turn.
            self._store.change(conversation_id, lambda _: bool(turns), idempotency_key)
        except AlreadyDone as done:
            return bool(done.answer)
        for turn in turns:
            turn.cancellation.cancel(CancelReason.REQUESTED)
        if turns and turns[0].acquired.is_set():
            turns[0].released.wait(_COMMIT_SECONDS)
        return bool(turns)

    def _model_for(self, conversation_id: ConversationId, params: SamplingParams) -> Model:
        return self._models.for_chat(params.model, self._store.conversation(conversation_id))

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
            resolved = runner.params.for_conversation(
                history.conversation, params, options.defaults
            )
            old = None if query.action == "add" else history.last_reply()
            if old and query.action == "continue":
                query, resolved = _continuing(old, query, resolved)
            visible = history.before(old.position) if old else history
            chat = runner.prompts.for_turn(visible, query, resolved)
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
            if not options.store:
                return reply
            stored = self._store.change(
                conversation_id, lambda e: store_reply(e, reply), key, lock.arrived
            )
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
