"""What can be done with a conversation. A turn goes down through here, and its events come up."""

from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sessions.conversation.defaults import Defaults
from sessions.conversation.formats import DEFAULT, MODEL, Templates
from sessions.conversation.prompts import Plan, Prompter, Query
from sessions.conversation.records import Address, Conversation, Format, Message, Overflow
from sessions.conversation.store import Store
from sessions.conversation.turns import Ticket, TurnQueue
from sessions.engine import generator
from sessions.engine.generator import Delta, Finished, Generation, Prefix, Request, Source, Waiting
from sessions.errors import SessionsError, UnknownConversation
from sessions.fields import GenerationFields
from sessions.settings import Settings

Gone = Callable[[], bool]
"""Says, without blocking, whether the client has left."""


@dataclass(frozen=True)
class Started:
    """The request is good and waits for the model."""

    stream: bool


@dataclass(frozen=True)
class Reply:
    finished: Finished
    prompt_tokens: int
    dropped_messages: int = 0
    query_id: int | None = None
    reply_id: int | None = None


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
        for conversation in reversed(store.recent(Address.owner, settings.slots, None)):
            self._expect(Address(conversation.uuid), {})

    def put(self, address: Address, setup: Setup, gone: Gone) -> bool:
        """Create, replace or resume a conversation, and say whether its uuid was new."""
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

        with self._turns.join(address.key, gone, generates=False) as ticket:
            deque(ticket.wait(), maxlen=0)
            created = self._store.put(address, describe, setup.messages, resume=setup.resume)
            self._expect(address, {})
            return created

    def delete(self, address: Address) -> None:
        with self._turns.interrupt(address.key):
            self._store.delete(address)
            self._engine.forget(Source(*address.key))

    def preview(self, address: Address, query: Query, fields: Mapping[str, Any]) -> Plan:
        return self._plan(address, query, fields)[1]

    def chat(self, address: Address, query: Query, fields: Mapping[str, Any], gone: Gone) -> Events:
        with self._turns.join(address.key, gone) as ticket:
            yield from ticket.wait()
            conversation, plan, generation = self._plan(address, query, fields)
            request = Request(
                plan.prompt.tokens, generation, Source(*address.key), ticket.abandoned
            )
            finished = yield from self._generate(request, ticket)
            if finished is None or ticket.interrupted:
                raise UnknownConversation(address.uuid)
            reply = Reply(finished, plan.prompt.size, plan.dropped_messages)
            query_id, reply_id = self._store.add_turn(
                address,
                conversation.id,
                query.message,
                finished.text,
                window=plan.window,
                stats=_stats(reply),
            )
            self._expect(address, fields)
        yield replace(reply, query_id=query_id, reply_id=reply_id)

    def complete(
        self,
        text: str,
        fields: Mapping[str, Any],
        gone: Gone,
        *,
        add_bos: bool,
        encode_special: bool,
    ) -> Events:
        with self._turns.join(object(), gone) as ticket:
            generation = self._defaults.resolve(fields)
            prompt = self._prompter.raw(text, add_bos=add_bos, encode_special=encode_special)
            request = Request(prompt.tokens, generation, Source(Address.owner), ticket.abandoned)
            finished = yield from self._generate(request, ticket)
        assert finished, "only a conversation's turn is interrupted"
        yield Reply(finished, prompt.size)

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
    ) -> Generator[Waiting | Started | Delta, None, Finished | None]:
        """Returns None if the turn was interrupted before it had a slot."""
        stream = self._engine.submit(request)
        try:
            yield Started(request.generation.stream)
            for event in stream:
                if not isinstance(event, Delta):
                    ticket.check_client()
                if isinstance(event, Finished):
                    return event
                if ticket.interrupted:
                    break
                yield event
        finally:
            stream.cancel()
        return None


def _stats(reply: Reply) -> dict[str, object]:
    finished = reply.finished
    return {
        "finish_reason": finished.reason,
        "tokens": finished.tokens,
        "seconds": round(finished.seconds, 4),
        "prompt_tokens": reply.prompt_tokens,
        "cached_tokens": finished.cached_tokens,
    }
