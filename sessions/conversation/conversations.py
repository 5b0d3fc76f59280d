"""What can be done with a conversation. A turn goes down through here, and its events come up."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from sessions.config.api_keys import Keys
from sessions.config.settings import Settings
from sessions.conversation.events import Events, Generating, Started
from sessions.conversation.locks import Gone, Interrupted, Ticket
from sessions.conversation.prompt.affix_template import DEFAULT, MODEL, Templates
from sessions.conversation.prompt.builder import Plan, Query
from sessions.conversation.records import (
    Address,
    Conversation,
    Format,
    Json,
    Message,
    Overflow,
    Put,
    Reply,
)
from sessions.conversation.runner import Completions
from sessions.conversation.store.history import Editor, History
from sessions.conversation.store.idempotency import AlreadyDone, Once
from sessions.conversation.store.store import Store
from sessions.conversation.tools.syntax import Form
from sessions.engine import base
from sessions.engine.base import Delta, Finished, Prefix, Request, Source
from sessions.engine.generation import Generation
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
        self, store: Store, templates: Templates, engine: base.Generator, settings: Settings
    ) -> None:
        self._store, self._templates, self._engine = store, templates, engine
        self.completions = completions = Completions(engine, settings)
        self._prompter, self._defaults = completions.prompter, completions.defaults
        self._turns = completions.turns
        self.format = templates.get(settings.template)
        if self.format.template == MODEL and (settings.legacy or not self._prompter.chat_template):
            self.format = templates.get(DEFAULT)
        recent = [
            (conversation.updated, owner, conversation.uuid)
            for owner in Keys(settings.api_key).owners
            for conversation, *_ in store.recent(owner, settings.slots)
        ]
        for _, owner, uuid in sorted(recent)[-settings.slots :]:
            self.expect(Address(uuid, owner))

    @property
    def in_progress(self) -> int:
        return self._turns.tickets

    def put(self, address: Address, setup: Setup, gone: Gone, once: Once | None = None) -> Put:
        """Create, replace or resume a conversation."""
        self._defaults.resolve(setup.settings or {})
        Form(tools=setup.tools).checked()

        def describe(old: Conversation | None) -> Conversation:
            base = Format(MODEL) if setup.affixes else self.format
            old = old or Conversation(uuid=str(address.uuid), format=base, settings={})
            return replace(
                old,
                format=self._templates.choose(setup.template, setup.affixes, old.format),
                settings=old.settings if setup.settings is None else setup.settings,
                overflow=setup.overflow or old.overflow,
                tools=old.tools if setup.tools is None else setup.tools,
            )

        def write() -> Put:
            return self._store.put(
                address, describe, setup.messages, resume=setup.resume, once=once
            )

        return Put(*self._in_turn(address, write, gone, once))

    def change(
        self,
        address: Address,
        apply: Callable[[Editor], Json],
        gone: Gone,
        once: Once | None = None,
    ) -> Json:
        """Edit the history, after the turns that came earlier."""
        return dict(
            self._in_turn(address, lambda: self._store.change(address, apply, once), gone, once)
        )

    def cancel(self, address: Address, turn: str | None, once: Once | None = None) -> bool:
        """End the running turn, or the one with the key `turn`, and wait until it is stored."""
        turns = self._turns.turns(address.key)
        chosen = [t for t in turns if t.once and t.once.key == turn] if turn else turns[:1]
        try:  # The receipt comes first: a retry must end no newer turn.
            self._store.change(address, lambda _: bool(chosen), once)
        except AlreadyDone as done:
            return bool(done.answer)
        for ticket in chosen:
            ticket.cancelled.set()
        if chosen and chosen[0].called.is_set():
            chosen[0].left.wait(_STORING_SECONDS)
        return bool(chosen)

    def delete(self, address: Address, once: Once | None = None) -> None:
        with suppress(AlreadyDone), self._turns.jump(address.key):
            self._store.delete(address, once)
            for ticket in self._turns.turns(address.key):
                ticket.interrupted = ticket.called.is_set()
            self._engine.forget(Source(*address.key))

    def expire(self, address: Address, cutoff: str) -> bool:
        """Delete a conversation, unless it is in use or was changed since `cutoff`."""
        with self._turns.try_now(address.key) as ticket, suppress(UnknownConversation):
            if ticket.called.is_set():
                self._store.delete(address, before=cutoff)
                self._engine.forget(Source(*address.key))
                return True
        return False

    def plan(self, history: History, query: Query, fields: Json) -> tuple[Plan, Generation]:
        generation = self._defaults.resolve(history.conversation.settings, fields)
        plan = self._prompter.plan(history, query, generation.max_length)
        return plan, plan.stopping(generation)

    def chat(
        self, address: Address, query: Query, fields: Json, gone: Gone, once: Once | None = None
    ) -> Events:
        try:
            self._store.check_receipt(address.owner, once)
            with self._turns.join(address.key, gone, once) as ticket:
                yield from ticket.wait()
                self._store.check_receipt(address.owner, once)  # The first try may have been ahead.
                reply = yield from self._take_turn(address, query, fields, ticket)
                self.expect(address, fields)
        except AlreadyDone as done:
            reply = Reply.replay(done.answer)
            yield Started(reply.stream)
            yield from _as_deltas(reply.finished) if reply.stream else ()
        yield reply

    def expect(self, address: Address, fields: Json | None = None) -> None:
        """After any change. The next turn is taken to have the same `fields` as this one."""

        def forecast() -> list[Prefix]:
            try:
                with self._store.history(address) as history:
                    generation = self._defaults.merge(history.conversation.settings, fields or {})
                    prefixes = self._prompter.forecast(history, generation.max_length)
            except SessionsError:  # Its next request will be told.
                return []
            return [Prefix(tokens, generation.lora, n > 0) for n, tokens in enumerate(prefixes)]

        self._engine.expect(Source(*address.key), forecast)

    def _in_turn(
        self, address: Address, write: Callable[[], Any], gone: Gone, once: Once | None
    ) -> Any:
        """What `write` gives, or for a retry that result as JSON."""
        try:
            self._store.check_receipt(address.owner, once)
            with self._turns.join(address.key, gone, once, generates=False) as ticket:
                deque(ticket.wait(), maxlen=0)
                result = write()
                self.expect(address)
                return result
        except AlreadyDone as done:
            return done.answer

    def _take_turn(
        self, address: Address, query: Query, fields: Json, ticket: Ticket
    ) -> Generating:
        with self._store.history(address) as history:
            old = history.last_reply() if query.again else None
            plan, generation = self.plan(
                history.before(old.position) if old else history, query, fields
            )
        request = Request(
            plan.prompt.tokens,
            generation,
            Source(*address.key),
            ticket.abandoned,
            ticket.cancelled,
            entropy=digest(address.key, ticket.once) if ticket.once else None,
        )
        try:
            reply = yield from self.completions.answer(plan, request, ticket)
        except Interrupted:
            raise UnknownConversation(address.uuid) from None

        def keep(editor: Editor) -> Reply:
            is_same = editor.conversation.id == history.conversation.id  # An import can replace it.
            if ticket.interrupted or not is_same:
                raise UnknownConversation(address.uuid)
            if old is None:
                return editor.add_turn(query.message, reply, plan.window)
            is_whole = reply.finished.reason != "cancelled"
            return editor.replace_reply(old, reply, plan.window) if is_whole else reply

        return self._store.change(address, keep, ticket.once)


def _as_deltas(finished: Finished) -> list[Delta]:
    thought = [Delta("", reasoning=finished.reasoning)] if finished.reasoning else []
    text = [Delta(finished.text, logprobs=finished.logprobs)] if finished.text else []
    return thought + text + [Delta("", tool_call=call) for call in finished.tool_calls]
