"""What can be done with a conversation. A turn goes down through here, and its events come up."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from sessions.config.api_keys import ApiKeys
from sessions.config.settings import Settings
from sessions.conversation.events import Events, Generating, Started
from sessions.conversation.locks import Gone, Interrupted, Ticket
from sessions.conversation.prompt.affix_template import DEFAULT, MODEL, Templates
from sessions.conversation.prompt.builder import ChatPrompt, Query
from sessions.conversation.records import (
    Conversation,
    ConversationId,
    Format,
    Json,
    Message,
    Overflow,
    PutResult,
    Reply,
)
from sessions.conversation.runner import ReplyRunner
from sessions.conversation.store.history import Editor, History
from sessions.conversation.store.idempotency import AlreadyDone, IdempotencyKey
from sessions.conversation.store.store import Store
from sessions.conversation.tools.syntax import ToolOptions
from sessions.engine import base
from sessions.engine.base import CacheOwner, Delta, Finished, Prefix, Request
from sessions.engine.generation import SamplingParams
from sessions.errors import SessionsError, UnknownConversation
from sessions.hashing import digest

_STORING_SECONDS = 10  # A cancelled turn is stored at once, unless its reader stalls.


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a PUT gives. Whatever is None or empty was left out."""

    messages: Sequence[Message] = ()
    template: str | None = None
    affixes: Mapping[str, str] = field(default_factory=dict)
    settings: dict[str, Any] | None = None
    overflow: Overflow | None = None
    tools: Sequence[Json] | None = None
    resume: bool = False


class Conversations:
    def __init__(
        self, store: Store, templates: Templates, engine: base.Engine, settings: Settings
    ) -> None:
        self._store, self._templates, self._engine = store, templates, engine
        self.completions = completions = ReplyRunner(engine, settings)
        self._builder, self._defaults = completions.builder, completions.defaults
        self._turns = completions.turns
        self.format = templates.get(settings.template)
        if self.format.template == MODEL and (settings.legacy or not self._builder.chat_template):
            self.format = templates.get(DEFAULT)
        recent = [
            (conversation.updated, owner, conversation.uuid)
            for owner in ApiKeys(settings.api_key).owners
            for conversation, *_ in store.recent(owner, settings.slots)
        ]
        for _, owner, uuid in sorted(recent)[-settings.slots :]:
            self.prefetch(ConversationId(uuid, owner))

    @property
    def in_progress(self) -> int:
        return self._turns.tickets

    def put(
        self,
        conversation_id: ConversationId,
        setup: Setup,
        gone: Gone,
        idempotency_key: IdempotencyKey | None = None,
    ) -> PutResult:
        """Create, replace or resume a conversation."""
        self._defaults.resolve(setup.settings or {})
        ToolOptions(tools=setup.tools).checked()

        def describe(old: Conversation | None) -> Conversation:
            base = Format(MODEL) if setup.affixes else self.format
            old = old or Conversation(uuid=str(conversation_id.uuid), format=base, settings={})
            return replace(
                old,
                format=self._templates.choose(setup.template, setup.affixes, old.format),
                settings=old.settings if setup.settings is None else setup.settings,
                overflow=setup.overflow or old.overflow,
                tools=old.tools if setup.tools is None else setup.tools,
            )

        def write() -> PutResult:
            return self._store.put(
                conversation_id,
                describe,
                setup.messages,
                resume=setup.resume,
                idempotency_key=idempotency_key,
            )

        return PutResult(*self._in_turn(conversation_id, write, gone, idempotency_key))

    def change(
        self,
        conversation_id: ConversationId,
        apply: Callable[[Editor], Json],
        gone: Gone,
        idempotency_key: IdempotencyKey | None = None,
    ) -> Json:
        """Edit the history, after the turns that came earlier."""
        return dict(
            self._in_turn(
                conversation_id,
                lambda: self._store.change(conversation_id, apply, idempotency_key),
                gone,
                idempotency_key,
            )
        )

    def cancel(
        self,
        conversation_id: ConversationId,
        turn: str | None,
        idempotency_key: IdempotencyKey | None = None,
    ) -> bool:
        """End the running turn, or the one with the key `turn`, and wait until it is stored."""
        turns = self._turns.turns(conversation_id.key)
        chosen = (
            [t for t in turns if t.idempotency_key and t.idempotency_key.key == turn]
            if turn
            else turns[:1]
        )
        try:  # The receipt comes first: a retry must end no newer turn.
            self._store.change(conversation_id, lambda _: bool(chosen), idempotency_key)
        except AlreadyDone as done:
            return bool(done.answer)
        for ticket in chosen:
            ticket.cancelled.set()
        if chosen and chosen[0].called.is_set():
            chosen[0].left.wait(_STORING_SECONDS)
        return bool(chosen)

    def delete(
        self, conversation_id: ConversationId, idempotency_key: IdempotencyKey | None = None
    ) -> None:
        with suppress(AlreadyDone), self._turns.jump(conversation_id.key):
            self._store.delete(conversation_id, idempotency_key)
            for ticket in self._turns.turns(conversation_id.key):
                ticket.interrupted = ticket.called.is_set()
            self._engine.forget(CacheOwner(*conversation_id.key))

    def expire(self, conversation_id: ConversationId, cutoff: str) -> bool:
        """Delete a conversation, unless it is in use or was changed since `cutoff`."""
        with self._turns.try_now(conversation_id.key) as ticket, suppress(UnknownConversation):
            if ticket.called.is_set():
                self._store.delete(conversation_id, before=cutoff)
                self._engine.forget(CacheOwner(*conversation_id.key))
                return True
        return False

    def plan(
        self, history: History, query: Query, fields: Json
    ) -> tuple[ChatPrompt, SamplingParams]:
        params = self._defaults.resolve(history.conversation.settings, fields)
        plan = self._builder.plan(history, query, params.max_length)
        return plan, plan.stopping(params)

    def chat(
        self,
        conversation_id: ConversationId,
        query: Query,
        fields: Json,
        gone: Gone,
        idempotency_key: IdempotencyKey | None = None,
    ) -> Events:
        try:
            self._store.check_idempotency_key(conversation_id.owner, idempotency_key)
            with self._turns.join(conversation_id.key, gone, idempotency_key) as ticket:
                yield from ticket.wait()
                self._store.check_idempotency_key(
                    conversation_id.owner, idempotency_key
                )  # The first try may have been ahead.
                reply = yield from self._take_turn(conversation_id, query, fields, ticket)
                self.prefetch(conversation_id, fields)
        except AlreadyDone as done:
            reply = Reply.replay(done.answer)
            yield Started(reply.stream)
            yield from _as_deltas(reply.finished) if reply.stream else ()
        yield reply

    def prefetch(self, conversation_id: ConversationId, fields: Json | None = None) -> None:
        """After any change. The next turn is taken to have the same `fields` as this one."""

        def forecast() -> list[Prefix]:
            try:
                with self._store.history(conversation_id) as history:
                    params = self._defaults.merge(history.conversation.settings, fields or {})
                    prefixes = self._builder.forecast(history, params.max_length)
            except SessionsError:  # Its next request will be told.
                return []
            return [Prefix(tokens, params.lora, n > 0) for n, tokens in enumerate(prefixes)]

        self._engine.prefetch(CacheOwner(*conversation_id.key), forecast)

    def _in_turn(
        self,
        conversation_id: ConversationId,
        write: Callable[[], Any],
        gone: Gone,
        idempotency_key: IdempotencyKey | None,
    ) -> Any:
        """What `write` gives, or for a retry that result as JSON."""
        try:
            self._store.check_idempotency_key(conversation_id.owner, idempotency_key)
            with self._turns.join(
                conversation_id.key, gone, idempotency_key, generates=False
            ) as ticket:
                deque(ticket.wait(), maxlen=0)
                result = write()
                self.prefetch(conversation_id)
                return result
        except AlreadyDone as done:
            return done.answer

    def _take_turn(
        self, conversation_id: ConversationId, query: Query, fields: Json, ticket: Ticket
    ) -> Generating:
        with self._store.history(conversation_id) as history:
            old = history.last_reply() if query.again else None
            plan, params = self.plan(
                history.before(old.position) if old else history, query, fields
            )
        request = Request(
            plan.prompt.tokens,
            params,
            CacheOwner(*conversation_id.key),
            ticket.abandoned,
            ticket.cancelled,
            entropy=digest(conversation_id.key, ticket.idempotency_key)
            if ticket.idempotency_key
            else None,
        )
        try:
            reply = yield from self.completions.answer(plan, request, ticket)
        except Interrupted:
            raise UnknownConversation(conversation_id.uuid) from None

        def keep(editor: Editor) -> Reply:
            is_same = editor.conversation.id == history.conversation.id  # An import can replace it.
            if ticket.interrupted or not is_same:
                raise UnknownConversation(conversation_id.uuid)
            if old is None:
                return editor.add_turn(query.message, reply, plan.window)
            is_whole = reply.finished.reason != "cancelled"
            return editor.replace_reply(old, reply, plan.window) if is_whole else reply

        return self._store.change(conversation_id, keep, ticket.idempotency_key)


def _as_deltas(finished: Finished) -> list[Delta]:
    thought = [Delta("", reasoning=finished.reasoning)] if finished.reasoning else []
    text = [Delta(finished.text, logprobs=finished.logprobs)] if finished.text else []
    return thought + text + [Delta("", tool_call=call) for call in finished.tool_calls]
