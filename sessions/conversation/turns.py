"""The turns of a stored conversation: taking one, and previewing its prompt."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from sessions.caller import Caller
from sessions.conversation.bots.meanings import Meanings
from sessions.conversation.layout import FittedPrompt
from sessions.conversation.open_contexts import OpenContexts
from sessions.conversation.queue.places import Place, Queue
from sessions.conversation.queue.progress import Progress
from sessions.conversation.queue.stopping import Stopper
from sessions.conversation.responses.chains import ResponseWriter
from sessions.conversation.turn_prompts import Query, TurnPrompts
from sessions.conversation.upkeep.idle_work import IdleWork
from sessions.engine.base import ModelInfo
from sessions.engine.cancellation import Cancellation, CancelReason
from sessions.engine.held import NOTHING, Held
from sessions.errors import Conflict, ConversationDeleted, UnknownConversation
from sessions.models.names import Models
from sessions.models.pool import Pool
from sessions.params.memory import Memory
from sessions.params.sampling import SamplingParams
from sessions.prompt.builder import ChatPrompt
from sessions.prompt.reply_start import ReplyPrefix
from sessions.provenance import Origin, is_kept, new_seed
from sessions.records import Conversation, ConversationId, Message, Reply, new_revision
from sessions.reply.events import ReplyEvents, replay
from sessions.reply.generate import generate
from sessions.reply.params import NATIVE, ApiDefaults
from sessions.reply.plan import Plan, Profile
from sessions.store.editor import Editor
from sessions.store.history import History
from sessions.store.idempotency import AlreadyDone
from sessions.store.precondition import NO_PRECONDITION, Precondition
from sessions.store.store import Store
from sessions.store.stored_reply import reply_from_json


class Turn(NamedTuple):
    """A request for a turn. Only one from OpenAI's Responses API sets the last three fields."""

    conversation_id: ConversationId
    query: Query
    params: SamplingParams
    precondition: Precondition = NO_PRECONDITION
    defaults: ApiDefaults = NATIVE
    store: bool = True
    response: ResponseWriter | None = None


class Preview(NamedTuple):
    chat: ChatPrompt
    fitted: FittedPrompt
    first: Message | None
    """The first message of the context window."""
    model: ModelInfo


class _Planned(NamedTuple):
    """A turn's plan, with what its commit has to know."""

    plan: Plan
    query: Query
    fitted: FittedPrompt
    conversation: Conversation
    """As it was read for the prompt."""
    old: Message | None
    """The reply that the turn replaces or extends."""
    revision: str
    """The conversation's own, once the turn is stored."""


@dataclass(frozen=True)
class Turns:
    """Plans each turn from the stored history, and stores its outcome."""

    store: Store
    queue: Queue
    stopper: Stopper
    models: Models
    pool: Pool
    memory: Memory
    contexts: OpenContexts
    idle_work: IdleWork
    meanings: Meanings

    def chat(self, turn: Turn, caller: Caller) -> ReplyEvents:
        """Take a turn. A retry of a stored turn replays the stored reply."""
        try:
            yield from self._take(turn, caller)
        except ConversationDeleted:
            raise UnknownConversation(turn.conversation_id.uuid) from None
        except AlreadyDone as done:
            yield from replay(self._with_sources(turn, reply_from_json(done.answer)))

    def preview(self, turn: Turn, caller: Caller) -> Preview:
        """The prompt that `chat` would send."""
        conversation_id = turn.conversation_id
        conversation = self.store.conversation(conversation_id)
        model = self.models.for_turn(turn.params.model, conversation)
        profile = self.pool.profile(model, caller.cancellation())
        turn = self._ready_to_search(turn, conversation, caller.cancellation())
        with self.store.history(conversation_id) as history:
            params = profile.params.for_conversation(history.conversation, turn.params)
            query = self._with_open_context(conversation_id, history, turn.query)
            prompts = TurnPrompts(profile.prompts, history, self.memory)
            chat, fitted = prompts.for_turn(query, params)
            first = history.first_in(chat.window)
        Plan(profile, chat, params, conversation_id.cache_owner).compile()
        return Preview(chat, fitted, first, profile.info)

    def _take(self, turn: Turn, caller: Caller) -> ReplyEvents:
        conversation_id = turn.conversation_id
        self.store.raise_if_retry(caller)
        with self.queue.join(conversation_id, caller) as place, ExitStack() as afterwards:
            unless_withdrawn = partial(self.stopper.unless_withdrawn, conversation_id, place)
            progress = Progress(turn.query.action, turn.query.messages) if turn.store else None
            place.progress = None if place.is_retry else progress  # Its turn may be stored already.
            yield from unless_withdrawn(place.wait())

            # Both may have changed in the wait: by the first try, or by a PUT.
            self.store.raise_if_retry(caller)
            conversation = self.store.conversation(conversation_id)
            place.progress = progress
            with self.pool.lease(self.models.for_turn(turn.params.model, conversation)) as lease:
                yield from unless_withdrawn(lease.wait(place.cancellation))
                turn = self._ready_to_search(turn, conversation, place.cancellation)
                planned = self._plan(lease.profile, turn, place)
                # Also after a failure, as prefetch then saves what the slot has of stored text.
                afterwards.callback(self.idle_work.prepare, conversation_id)
                reply = yield from generate(
                    lease.submit, planned.plan, place.cancellation, place.follower
                )
            reply = self._commit(turn, planned, reply, place)
        yield reply

    def _plan(self, profile: Profile, turn: Turn, place: Place) -> _Planned:
        conversation_id, query, requested = turn.conversation_id, turn.query, turn.params
        with self.store.history(conversation_id) as history:
            conversation = history.conversation
            turn.precondition.check(history)
            if query.action == "regenerate":
                turn.precondition.check_before_loss()
            params = profile.params.for_conversation(conversation, requested, turn.defaults)
            old = None if query.action == "add" else history.last_reply()
            if old and query.action == "continue":
                query, params = _continuing(old, query, params)
            elif old and not query.prefix.name:
                query = replace(query, prefix=replace(query.prefix, name=old.name))
            visible = history.before(old.position) if old else history
            query = self._with_open_context(conversation_id, visible, query)
            prompts = TurnPrompts(profile.prompts, visible, self.memory)
            chat, fitted = prompts.for_turn(query, params)
            if old and old.pinned:
                room = prompts.next_layout(params).room_for_pinned_reply(query.prefix)
                params = params.replace(max_length=params.limit(room))

        if place.progress:
            place.progress.message_id = old.id if old else None
            place.progress.since = conversation.updated
        # A regenerate removes text, but none that is in its own KV cache.
        revision = new_revision() if query.action == "regenerate" else conversation.revision
        place.revision = conversation.cache_revision(revision)
        if turn.defaults is not NATIVE:  # The length shapes the window, so prefetch has to know it.
            requested = requested.replace(max_length=params.max_length)
        key = place.idempotency_key  # A retry after a crash samples as the first try did.
        seed = new_seed(conversation_id.key, key.key, key.request) if key else new_seed()
        fixed = fitted.parts.fixed
        pins = [pin.id for pin in fixed.pins]
        origin = Origin(requested, seed, pins=pins, has_summary=bool(fixed.summary))
        held = _held(turn, conversation, fitted)
        cache_owner = conversation_id.cache_owner
        plan = Plan(profile, chat, params, cache_owner, origin, place.revision, held)
        return _Planned(plan, query, fitted, conversation, old, revision)

    def _commit(self, turn: Turn, planned: _Planned, reply: Reply, place: Place) -> Reply:
        conversation_id, finished = turn.conversation_id, reply.finished
        if not (finished.text or finished.reasoning or finished.tool_calls):
            self.stopper.raise_if_withdrawn(conversation_id, place)
        if not turn.store:
            return reply
        write = partial(_write, turn, planned, reply, place)
        stored = self.store.change(conversation_id, write, place.idempotency_key)
        if stored.reply_id:
            planned.plan.held.commit()
            self.contexts.record(conversation_id, planned.query.context, stored)
        return stored

    def _with_open_context(
        self, conversation_id: ConversationId, history: History, query: Query
    ) -> Query:
        """A later round of a tool loop keeps the turn's context, unless it brings its own."""
        if query.message or query.context:
            return query
        return replace(query, context=self.contexts.of(conversation_id, history))

    def _ready_to_search(
        self, turn: Turn, conversation: Conversation, cancellation: Cancellation
    ) -> Turn:
        """Index what idle time has not got to, and embed the query. This holds no transaction."""
        conversation_id, bot = turn.conversation_id, conversation.bot
        memory = self.memory.overridden_by(conversation.in_force.memory)
        if memory.recall:
            self.store.index_for_recall(conversation_id)
        if not (bot and bot.has_documents and memory.documents):
            return turn
        self.store.bots.index(bot)
        with self.store.history(conversation_id) as history:
            is_new = turn.query.action == "add"
            stored = (
                history if is_new else history.before(history.last_reply().position)
            ).last_query()
        queries = [each for each in (stored, *turn.query.messages) if each and each.role == "user"]
        if not queries:
            return turn
        meaning = self.meanings.of_query(bot, queries[-1].content, cancellation)
        return turn._replace(query=replace(turn.query, meaning=meaning))

    def _with_sources(self, turn: Turn, replayed: Reply) -> Reply:
        """A stored reply has only the ids of its passages."""
        bot = self.store.conversation(turn.conversation_id).bot if replayed.sources else None
        ids = (passage.id for passage in replayed.sources)
        return replace(replayed, sources=self.store.bots.passages(bot, ids) if bot else ())


def _held(turn: Turn, conversation: Conversation, fitted: FittedPrompt) -> Held:
    """Tools and template variables may stand anywhere, so unstored ones leave nothing to save."""
    tools = fitted.parts.fixed.tools
    are_declared = not tools or list(tools) == list(conversation.in_force.tools)
    is_remembered = turn.query.remembers_tools and turn.query.action == "add"
    are_tools_stored = are_declared or turn.response or is_remembered
    if turn.store and are_tools_stored and is_kept(turn.params.template_vars):
        return Held(fitted.own_text_start)
    return NOTHING


def _write(turn: Turn, planned: _Planned, reply: Reply, place: Place, editor: Editor) -> Reply:
    """The transaction of a turn."""
    _, query, fitted, as_read, old, revision = planned
    was_replaced = editor.conversation.id != as_read.id  # An import does not join the queue.
    if was_replaced or place.cancellation.reason is CancelReason.DELETED:
        raise ConversationDeleted
    if query.action == "regenerate" and reply.finished.reason == "cancelled":
        return reply  # A partial reply must not replace a whole one.
    if fitted.has_moved:
        editor.adopt_next_summary()
    if old is None:
        editor.set_turn_tools(fitted.parts.fixed.tools if query.remembers_tools else ())
        if query.earlier:
            editor.append(query.earlier)
        response = turn.response.stored(reply) if turn.response else None
        return editor.add_turn(query.message, reply, fitted.window, response)
    if query.action == "continue":
        return editor.extend_reply(old, reply, fitted.window)
    reply = editor.replace_reply(old, reply, fitted.window)
    if editor.conversation.revision == as_read.revision:  # No other edit came between.
        editor.set_revision(revision)
    return reply


def _continuing(old: Message, query: Query, params: SamplingParams) -> tuple[Query, SamplingParams]:
    """The query and parameters that extend `old`. Its thought stays inline or apart, as it is."""
    if old.tool_calls:
        raise Conflict("The last reply ends in a tool call. Send the result, or regenerate it.")
    if old.reasoning or old.content:
        params = params.replace(reasoning="separate" if old.reasoning else "inline")
    return replace(query, prefix=ReplyPrefix.continuing(old)), params
