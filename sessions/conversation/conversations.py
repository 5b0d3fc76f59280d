"""What can be done with a conversation. A turn goes down through here, and its events come up."""

from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from sessions.backends.lookup import model_alias
from sessions.conversation.defaults import Defaults
from sessions.conversation.formats import DEFAULT, MODEL, Templates
from sessions.conversation.prompts import Plan, Prompter, Query
from sessions.conversation.receipts import AlreadyDone, Once
from sessions.conversation.records import (
    Address,
    Conversation,
    Format,
    Message,
    Overflow,
    Put,
    Reply,
)
from sessions.conversation.store import Store
from sessions.conversation.turns import Ticket, TurnQueue
from sessions.engine import generator
from sessions.engine.generator import Delta, Finished, Generation, Prefix, Request, Source, Waiting
from sessions.errors import SessionsError, UnknownConversation
from sessions.fields import GenerationFields
from sessions.keys import Keys
from sessions.settings import Settings

Gone = Callable[[], bool]
"""Says, without blocking, whether the client has left."""


@dataclass(frozen=True)
class Started:
    """The request is good and waits for the model."""

    stream: bool


Events = Generator[Waiting | Started | Delta | Reply, None, None]
"""Ends with a `Reply` or raises. Closing it earlier frees the model and stores nothing."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a PUT gives. Whatever is None or empty was left out."""

    messages: Sequence[Message] = ()
    template: str | None = None
    affixes: Mapping[str, str] = field(default_factory=dict)
    settings: dict[str, Any] | None = None
    overflow: Overflow | None = None
    resume: bool = False


class Conversations:
    def __init__(
        self, store: Store, templates: Templates, engine: generator.Generator, settings: Settings
    ) -> None:
        self._store, self._templates, self._engine = store, templates, engine
        self._prompter = Prompter(engine.model)
        server_fields = GenerationFields.parse(settings.generation, settings).given()
        self._defaults = Defaults(engine.model, server_fields)
        self._defaults.resolve()
        self._turns = TurnQueue(
            per_conversation=settings.max_waiting_per_conversation,
            capacity=settings.slots + settings.max_waiting,
        )
        self._format = templates.get(settings.template)
        if self._format.template == MODEL and (settings.legacy or not self._prompter.chat_template):
            self._format = templates.get(DEFAULT)
        self.model_name = settings.model_name or model_alias(settings.model)
        recent = [
            (conversation.updated, owner, conversation.uuid)
            for owner in Keys(settings.api_key).owners
            for conversation in store.recent(owner, settings.slots, None)
        ]
        for _, owner, uuid in sorted(recent)[-settings.slots :]:
            self._expect(Address(uuid, owner), {})

    @property
    def in_progress(self) -> int:
        return self._turns.tickets

    def put(self, address: Address, setup: Setup, gone: Gone, once: Once | None = None) -> Put:
        """Create, replace or resume a conversation."""
        self._defaults.resolve(setup.settings or {})

        def describe(old: Conversation | None) -> Conversation:
            base = Format(MODEL) if setup.affixes else self._format
            old = old or Conversation(uuid=str(address.uuid), format=base, settings={})
            return replace(
                old,
                format=self._templates.choose(setup.template, setup.affixes, old.format),
                settings=old.settings if setup.settings is None else setup.settings,
                overflow=setup.overflow or old.overflow,
            )

        try:
            self._store.check_receipt(address.owner, once)
            with self._turns.join(address.key, gone, once, generates=False) as ticket:
                deque(ticket.wait(), maxlen=0)
                put = self._store.put(
                    address, describe, setup.messages, resume=setup.resume, once=once
                )
                self._expect(address, {})
                return put
        except AlreadyDone as done:
            return Put(*done.answer)

    def delete(self, address: Address, once: Once | None = None) -> None:
        with suppress(AlreadyDone):
            self._store.check_receipt(address.owner, once)  # A retry must end no newer turn.
            with self._turns.interrupt(address.key) as end_running_turn:
                self._store.delete(address, once)
                end_running_turn()
                self._engine.forget(Source(*address.key))

    def expire(self, address: Address, cutoff: str) -> bool:
        """Delete a conversation, unless it is in use or was changed since `cutoff`."""
        with self._turns.unless_in_use(address.key) as is_free, suppress(UnknownConversation):
            if is_free:
                self._store.delete(address, before=cutoff)
                self._engine.forget(Source(*address.key))
                return True
        return False

    def preview(self, address: Address, query: Query, fields: Mapping[str, Any]) -> Plan:
        return self._plan(address, query, fields)[1]

    def chat(
        self,
        address: Address,
        query: Query,
        fields: Mapping[str, Any],
        gone: Gone,
        once: Once | None = None,
    ) -> Events:
        try:
            self._store.check_receipt(address.owner, once)
            with self._turns.join(address.key, gone, once) as ticket:
                yield from ticket.wait()
                self._store.check_receipt(address.owner, once)  # The first try may have been ahead.
                conversation, plan, generation = self._plan(address, query, fields)
                request = Request(
                    plan.prompt.tokens, generation, Source(*address.key), ticket.abandoned
                )
                reply = yield from self._generate(request, ticket)
                if reply is None or ticket.interrupted:
                    raise UnknownConversation(address.uuid)
                reply = replace(reply, dropped_messages=plan.dropped_messages)
                reply = self._store.add_turn(
                    address, conversation.id, query.message, reply, window=plan.window, once=once
                )
                self._expect(address, fields)
        except AlreadyDone as done:
            reply = Reply.replay(done.answer)
            yield Started(reply.stream)
            if reply.stream and reply.finished.text:
                yield Delta(reply.finished.text)
        yield reply

    def complete(
        self,
        text: str,
        fields: Mapping[str, Any],
        gone: Gone,
        *,
        add_bos: bool,
        encode_special: bool,
        owner: str = Address.owner,
    ) -> Events:
        with self._turns.join(object(), gone) as ticket:
            generation = self._defaults.resolve(fields)
            prompt = self._prompter.raw(text, add_bos=add_bos, encode_special=encode_special)
            request = Request(prompt.tokens, generation, Source(owner), ticket.abandoned)
            reply = yield from self._generate(request, ticket)
        assert reply, "only a conversation's turn is interrupted"
        yield reply

    def _expect(self, address: Address, fields: Mapping[str, Any]) -> None:
        """After any change. The next turn is taken to have the same `fields` as this one."""

        def forecast() -> list[Prefix]:
            try:
                with self._store.history(address) as history:
                    generation = self._defaults.resolve(history.conversation.settings, fields)
                    prefixes = self._prompter.forecast(history, generation.max_length)
            except SessionsError:  # Its next request will be told.
                return []
            return [Prefix(tokens, generation.lora, n > 0) for n, tokens in enumerate(prefixes)]

        self._engine.expect(Source(*address.key), forecast)

    def _plan(
        self, address: Address, query: Query, fields: Mapping[str, Any]
    ) -> tuple[Conversation, Plan, Generation]:
        with self._store.history(address) as history:
            generation = self._defaults.resolve(history.conversation.settings, fields)
            plan = self._prompter.plan(history, query, generation.max_length)
        return history.conversation, plan, replace(generation, stop=[*generation.stop, *plan.stops])

    def _generate(
        self, request: Request, ticket: Ticket
    ) -> Generator[Waiting | Started | Delta, None, Reply | None]:
        """Returns None if the turn was interrupted before it had a slot."""
        stream = self._engine.submit(request)
        try:
            yield Started(request.generation.stream)
            for event in stream:
                if not isinstance(event, Delta):
                    ticket.check_client()
                if isinstance(event, Finished):
                    model = self.model_name, self._engine.model.kind
                    return Reply(event, len(request.prompt), *model, request.generation.stream)
                if ticket.interrupted:
                    break
                yield event
        finally:
            stream.cancel()
        return None
