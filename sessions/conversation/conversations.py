"""The operations on a stored conversation: create, take a turn, edit, cancel and delete."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from sessions.config.api_keys import ApiKeys
from sessions.config.settings import Settings
from sessions.conversation.cache_sweeper import CacheSweeper
from sessions.conversation.events import ReplyEvents, Started
from sessions.conversation.locks import LockRequest
from sessions.conversation.params import compile_constraints
from sessions.conversation.prompt.affix_template import DEFAULT, MODEL, Templates
from sessions.conversation.prompt.builder import ChatPrompt, Query
from sessions.conversation.prompt.reply_start import ReplyPrefix
from sessions.conversation.records import (
    Conversation,
    ConversationId,
    Format,
    Json,
    Message,
    Overflow,
    PutResult,
    Reply,
    new_revision,
)
from sessions.conversation.runner import ReplyPlan, ReplyRunner
from sessions.conversation.store.history import Editor, History
from sessions.conversation.store.idempotency import AlreadyDone, IdempotencyKey
from sessions.conversation.store.store import Store
from sessions.conversation.store.stored_reply import reply_from_json
from sessions.conversation.tools.syntax import ToolOptions
from sessions.engine.base import CacheOwner, Delta, Engine, Finished, Prefix
from sessions.engine.cancellation import CancelReason, DisconnectCheck
from sessions.engine.constraints.compile_queues import compiling_for
from sessions.errors import Conflict, ConversationDeleted, SessionsError, UnknownConversation
from sessions.hashing import digest
from sessions.sampling_params import DEFAULT_PARAMS, SamplingParams

_COMMIT_SECONDS = 10  # A cancelled turn is stored at once, unless its reader stalls.


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The content of PUT /prompt. A field that is None or empty was left out."""

    messages: Sequence[Message] = ()
    template: str | None = None
    affixes: Mapping[str, str] = field(default_factory=dict)
    settings: SamplingParams | None = None
    overflow: Overflow | None = None
    tools: Sequence[Json] | None = None
    resume: bool = False


class Conversations:
    """Every change goes through here, so that it takes the lock and leaves a prefix hint."""

    def __init__(
        self,
        store: Store,
        templates: Templates,
        runner: ReplyRunner,
        engine: Engine,
        sweeper: CacheSweeper,
        settings: Settings,
    ) -> None:
        self._store = store
        self._templates = templates
        self._runner = runner
        self._locks = runner.locks
        self._engine = engine
        self._sweeper = sweeper
        self.format = templates.get(settings.template)
        """The prompt format of a conversation that names none."""
        if self.format.template == MODEL and (settings.legacy or not runner.prompts.chat_template):
            self.format = templates.get(DEFAULT)
        self._prefetch_most_recent(ApiKeys(settings.api_key), settings.slots)

    def put(
        self,
        conversation_id: ConversationId,
        setup: Setup,
        is_disconnected: DisconnectCheck,
        idempotency_key: IdempotencyKey | None = None,
    ) -> PutResult:
        """Create, replace or resume a conversation."""
        with compiling_for(conversation_id.lane):
            compile_constraints(self._runner.params.resolve(setup.settings or DEFAULT_PARAMS))
            ToolOptions(tools=setup.tools).compile()

        def describe(old: Conversation | None) -> Conversation:
            if old is None:
                format = Format(MODEL) if setup.affixes else self.format
                old = Conversation(uuid=str(conversation_id.uuid), format=format, settings={})
            return replace(
                old,
                format=self._templates.choose(setup.template, setup.affixes, old.format),
                settings=old.settings if setup.settings is None else setup.settings.given(),
                overflow=setup.overflow or old.overflow,
                tools=old.tools if setup.tools is None else setup.tools,
            )

        def write(arrived: float) -> PutResult:
            return self._store.put(
                conversation_id,
                describe,
                setup.messages,
                resume=setup.resume,
                idempotency_key=idempotency_key,
                arrived=arrived,
            )

        return PutResult(*self._write(conversation_id, write, is_disconnected, idempotency_key))

    def change(
        self,
        conversation_id: ConversationId,
        apply: Callable[[Editor], Json],
        is_disconnected: DisconnectCheck,
        idempotency_key: IdempotencyKey | None = None,
    ) -> Json:
        """Edit the history, after the turns that arrived earlier."""

        def write(arrived: float) -> Json:
            return self._store.change(conversation_id, apply, idempotency_key, arrived)

        return dict(self._write(conversation_id, write, is_disconnected, idempotency_key))

    def fork(
        self,
        conversation_id: ConversationId,
        to: ConversationId,
        at: int | None,
        is_disconnected: DisconnectCheck,
        idempotency_key: IdempotencyKey | None = None,
    ) -> Json:
        """Copy the conversation, whole or up to the message with the id `at`."""

        def write(arrived: float) -> Json:
            result = self._store.fork(conversation_id, to, at, idempotency_key, arrived)
            self.prefetch(to)
            return result

        return dict(self._write(conversation_id, write, is_disconnected, idempotency_key))

    def chat(
        self,
        conversation_id: ConversationId,
        query: Query,
        params: SamplingParams,
        is_disconnected: DisconnectCheck,
        idempotency_key: IdempotencyKey | None = None,
    ) -> ReplyEvents:
        """Take a turn. A retry of a stored turn replays the stored reply."""
        try:
            self._store.check_idempotency_key(conversation_id.owner, idempotency_key)
            lock = self._locks.enqueue(
                conversation_id.key, conversation_id.lane, is_disconnected, idempotency_key
            )
            yield from self._runner.run(
                lock, lambda: self._plan_turn(conversation_id, query, params, lock)
            )
        except ConversationDeleted:
            raise UnknownConversation(conversation_id.uuid) from None
        except AlreadyDone as done:
            reply = reply_from_json(done.answer)
            yield Started(reply.stream)
            if reply.stream:
                yield from _as_deltas(reply.finished)
            yield reply

    def preview(
        self, conversation_id: ConversationId, query: Query, params: SamplingParams
    ) -> tuple[ChatPrompt, Message | None]:
        """The prompt that `chat` would send, and the first message of its context window."""
        with self._store.history(conversation_id) as history:
            params = self._resolve(history, params)
            chat = self._runner.prompts.for_turn(history, query, params)
            first = history.first_in(chat.window)
        ReplyPlan(chat, params, CacheOwner(*conversation_id.key)).compile()
        return chat, first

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

    def delete(
        self, conversation_id: ConversationId, idempotency_key: IdempotencyKey | None = None
    ) -> None:
        """Delete a conversation and its KV cache at once. A running turn fails."""
        with suppress(AlreadyDone), self._locks.preempt(conversation_id.key):
            self._store.delete(conversation_id, idempotency_key)
            self._locks.cancel_holders(conversation_id.key, CancelReason.DELETED)
            self._engine.forget(CacheOwner(*conversation_id.key))

    def expire(self, conversation_id: ConversationId, cutoff: str) -> bool:
        """Delete a conversation, unless it is in use or was changed since `cutoff`."""
        if not (lock := self._locks.try_acquire(conversation_id.key)):
            return False
        with lock:
            try:
                self._store.delete(conversation_id, before=cutoff)
            except UnknownConversation:
                return False
            self._engine.forget(CacheOwner(*conversation_id.key))
        return True

    def prefetch(
        self, conversation_id: ConversationId, params: SamplingParams = DEFAULT_PARAMS
    ) -> None:
        """Give the engine a prefix hint, which assumes that the next turn has the same `params`."""

        def hint() -> list[Prefix]:
            try:
                with self._store.history(conversation_id) as history:
                    resolved = self._resolve(history, params)
                    prefixes = self._runner.prompts.next_prefixes(history, resolved)
            except SessionsError:  # The next request will get the same error.
                return []
            self._sweeper.watch(conversation_id)
            return [each._replace(revision=history.conversation.revision) for each in prefixes]

        self._engine.prefetch(CacheOwner(*conversation_id.key), hint)

    def _prefetch_most_recent(self, keys: ApiKeys, count: int) -> None:
        recent = [
            (conversation.updated, owner, conversation.uuid)
            for owner in keys.owners
            for conversation, *_ in self._store.recent(owner, count)
        ]
        for _, owner, uuid in sorted(recent)[-count:]:
            self.prefetch(ConversationId(uuid, owner))

    def _resolve(self, history: History, params: SamplingParams) -> SamplingParams:
        stored = SamplingParams.from_stored(history.conversation.settings)
        return self._runner.params.resolve(stored, params)

    def _write(
        self,
        conversation_id: ConversationId,
        write: Callable[[float], Any],
        is_disconnected: DisconnectCheck,
        idempotency_key: IdempotencyKey | None,
    ) -> Any:
        """Call `write` under the lock. A retry gets the first result instead, as JSON."""
        try:
            self._store.check_idempotency_key(conversation_id.owner, idempotency_key)
            with self._locks.enqueue(
                conversation_id.key,
                conversation_id.lane,
                is_disconnected,
                idempotency_key,
                generates=False,
            ) as lock:
                for _heartbeat in lock.wait():
                    pass
                result = write(lock.arrived)
                self.prefetch(conversation_id)
                return result
        except AlreadyDone as done:
            return done.answer

    def _plan_turn(
        self,
        conversation_id: ConversationId,
        query: Query,
        params: SamplingParams,
        lock: LockRequest,
    ) -> ReplyPlan:
        key = lock.idempotency_key
        # Check again: the first try may have been ahead of this retry in the queue.
        self._store.check_idempotency_key(conversation_id.owner, key)
        with self._store.history(conversation_id) as history:
            resolved = self._resolve(history, params)
            old = None if query.action == "add" else history.last_reply()
            if old and query.action == "continue":
                query, resolved = _continuing(old, query, resolved)
            visible = history.before(old.position) if old else history
            chat = self._runner.prompts.for_turn(visible, query, resolved)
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
            if old is None:
                return editor.add_turn(query.message, reply, chat.window)
            if query.action == "continue":
                return editor.extend_reply(old, reply, chat.window)
            if reply.finished.reason == "cancelled":
                return reply  # A partial reply must not replace a whole one.
            reply = editor.replace_reply(old, reply, chat.window)
            if editor.conversation.revision == history.conversation.revision:  # No other edit.
                editor.set_revision(revision)
            return reply

        def commit(reply: Reply) -> Reply:
            stored = self._store.change(
                conversation_id, lambda e: store_reply(e, reply), key, lock.arrived
            )
            self.prefetch(conversation_id, params)
            return stored

        entropy = digest(conversation_id.key, key.key, key.request) if key else None
        return ReplyPlan(
            chat, resolved, CacheOwner(*conversation_id.key), entropy, commit, revision
        )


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
