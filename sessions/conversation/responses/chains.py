"""Chains of stored responses, as OpenAI's Responses API has them.

A chain is one conversation, and each response is a record on its last message. A response in a
named conversation is a turn of `turns.py`, whose reply gets the same record.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from sessions.caller import Caller
from sessions.conversation.bots.answering import Answering
from sessions.conversation.queue.places import Place, Queue
from sessions.conversation.queue.progress import Progress
from sessions.conversation.stateless import Stateless
from sessions.engine.cancellation import CancelReason
from sessions.engine.held import NOTHING, Held
from sessions.hashing import digest
from sessions.models.kv_caches import KvCaches
from sessions.models.model import Model
from sessions.models.pool import Pool
from sessions.params.sampling import DEFAULT_PARAMS, SamplingParams
from sessions.prompt.builder import Chat
from sessions.prompt.tools.syntax import ToolOptions
from sessions.provenance import Origin, new_seed
from sessions.records import Bot, ConversationId, Json, Message, Reply, new_revision
from sessions.reply.events import ReplyEvents, replay
from sessions.reply.generate import generate
from sessions.reply.params import NATIVE, ApiDefaults
from sessions.reply.plan import Plan, Profile
from sessions.store.idempotency import AlreadyDone
from sessions.store.store import Store
from sessions.store.stored_reply import reply_from_json
from sessions.stored_response import StoredResponse


class ResponseWriter(Protocol):
    """The API's side of a response, which knows its JSON."""

    id: str

    def stored(self, reply: Reply) -> StoredResponse: ...


@dataclass(frozen=True, kw_only=True)
class ResponseRequest:
    writer: ResponseWriter
    model: Model
    bot: Bot | None = None
    previous: str | None = None
    instructions: str = ""
    """A system message for this response alone. It is not stored."""
    input: Sequence[Message]
    params: SamplingParams
    defaults: ApiDefaults = NATIVE
    tool_options: ToolOptions
    truncate: bool = False
    store: bool = True


class _Chain(NamedTuple):
    """What comes before a response."""

    messages: Sequence[Message] = ()
    next_position: int = 0
    window_start: int | None = None
    revision: str = ""
    is_at_end: bool = False
    """Whether no later message follows, so that the response can join the same conversation."""
    updated: str = ""


class _Planned(NamedTuple):
    plan: Plan
    input: Sequence[Message]
    """With their positions."""
    reply_position: int
    window_start: int | None


@dataclass(frozen=True)
class Responses:
    """Creates, retrieves and deletes responses."""

    store: Store
    queue: Queue
    pool: Pool
    kv_caches: KvCaches
    stateless: Stateless
    answering: Answering

    def respond(self, request: ResponseRequest, caller: Caller) -> ReplyEvents:
        """A retry of a stored response replays its reply."""
        try:
            yield from self._respond(request, caller)
        except AlreadyDone as done:
            yield from replay(reply_from_json(done.answer))

    def get(self, caller: Caller, id: str) -> Json:
        with self.store.up_to_response(caller.owner, id) as (_, last):
            assert last.response
            return last.response.body

    def delete(self, caller: Caller, id: str) -> None:
        """If that empties its conversation, a response that runs in there fails."""
        conversation_id = self._conversation_of(caller, id)
        with self.queue.preempt(conversation_id):
            if self.store.delete_response(caller.owner, id):
                self.queue.cancel_running(conversation_id, CancelReason.DELETED)
                self.kv_caches.forget(conversation_id.cache_owner)

    def _respond(self, request: ResponseRequest, caller: Caller) -> ReplyEvents:
        self.store.raise_if_retry(caller)
        own = caller.conversation(request.writer.id)
        chain = self._conversation_of(caller, request.previous) if request.previous else own
        if caller.idempotency_key and not request.previous:  # A retry waits for its first try.
            chain = caller.conversation(f"resp_{digest(caller.idempotency_key)}")
        # Clients may branch any number of responses from one at the same time.
        with self.queue.join(chain, caller, limits_line=False) as place:
            yield from place.wait()
            self.store.raise_if_retry(caller)
            with self.pool.lease(request.model) as lease:
                yield from lease.wait(place.cancellation)
                planned = self._plan(lease.profile, request, chain, own, place)
                reply = yield from generate(
                    lease.submit, planned.plan, place.cancellation, place.follower
                )
            if request.store:
                self._commit(request, own, planned, reply, caller)
                planned.plan.held.commit()
        yield reply

    def _conversation_of(self, caller: Caller, id: str) -> ConversationId:
        with self.store.up_to_response(caller.owner, id) as (history, _):
            return caller.conversation(history.conversation.uuid)

    def _plan(
        self,
        profile: Profile,
        request: ResponseRequest,
        conversation_id: ConversationId,
        own: ConversationId,
        place: Place,
    ) -> _Planned:
        earlier, position, start, revision, is_at_end, updated = self._chain(own.owner, request)
        if request.store and not is_at_end:  # The KV cache belongs where the text will be stored.
            conversation_id, revision = own, new_revision()
        elif request.store:
            place.progress = Progress("add", request.input, since=updated)

        params = profile.params.resolve(request.params, defaults=request.defaults)
        new = [message._replace(position=n) for n, message in enumerate(request.input, position)]
        instructions = [Message("system", request.instructions)] if request.instructions else []
        messages = [*instructions, *earlier, *new]
        given = Chat(messages, request.tool_options, request.truncate)
        chat = self.answering.prompt(profile, given, params, request.bot, place.cancellation)
        start = start if chat.window.start is None else chat.window.start
        if request.store or request.previous:
            place.revision = revision
            in_window = (m.id for m in earlier if m.role != "system" and m.position >= (start or 0))
            origin = Origin(DEFAULT_PARAMS, new_seed(), next(in_window, None))
            held = Held() if request.store else NOTHING
            plan = Plan(profile, chat, params, conversation_id.cache_owner, origin, revision, held)
        else:
            plan = self.stateless.plan(profile, chat, params, own.owner)
        if request.bot:  # No change of the bot or its documents would reach the file.
            plan = replace(plan, held=NOTHING)
        return _Planned(plan, new, position + len(new), start)

    def _commit(
        self,
        request: ResponseRequest,
        own: ConversationId,
        planned: _Planned,
        reply: Reply,
        caller: Caller,
    ) -> None:
        response = request.writer.stored(reply)._replace(window_start=planned.window_start)
        last = reply.message(planned.reply_position)._replace(response=response)
        plan, messages, key = planned.plan, [*planned.input, last], caller.idempotency_key
        receipt = (key, reply) if key else None
        self.store.add_response(
            own, request.previous, plan.profile.format, messages, plan.revision, receipt
        )

    def _chain(self, owner: str, request: ResponseRequest) -> _Chain:
        if not request.previous:
            return _Chain()
        with self.store.up_to_response(owner, request.previous) as (history, last):
            start = last.response.window_start if request.truncate and last.response else None
            messages = history.page(None, -1) if start is None else history.since(start)
            is_at_end = history.is_end_of_chain(last)
        revision, updated = history.conversation.cache_revision(), history.conversation.updated
        return _Chain(messages, last.position + 1, start, revision, is_at_end, updated)
