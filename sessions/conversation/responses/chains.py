"""Stored responses of the OpenAI Responses API.

A chain of responses is one conversation, and each response is a mark on its last message. A
response in a named conversation is a turn of `turns.py`, whose reply gets the same mark.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sessions.conversation.queue.places import LockRequest
from sessions.conversation.queue.progress import Progress
from sessions.conversation.upkeep.cache_sweeper import CacheSweeper
from sessions.engine.base import CacheOwner
from sessions.engine.cancellation import CancelReason, DisconnectCheck
from sessions.models.names import Models
from sessions.params.sampling import DEFAULT_PARAMS, SamplingParams
from sessions.prompt.tools.syntax import ToolOptions
from sessions.provenance import Origin, new_seed
from sessions.records import ConversationId, Json, Message, Reply, new_revision
from sessions.reply.events import ReplyEvents
from sessions.reply.generate import ReplyPlan, ReplyRunner
from sessions.store.store import Store


@dataclass(frozen=True, kw_only=True)
class ResponseRequest:
    """A request for one response."""

    id: str
    owner: str
    runner: ReplyRunner
    previous: str | None = None
    instructions: str = ""
    """A system message for this response alone. It is not stored."""
    input: Sequence[Message]
    params: SamplingParams
    tool_options: ToolOptions
    truncate: bool = False
    store: bool = True
    describe: Callable[[Reply], Json]
    """Returns the response's body, which is stored for later retrieval."""


class _Chain(NamedTuple):
    """What comes before a response."""

    messages: Sequence[Message] = ()
    next_position: int = 0
    window_start: int | None = None
    revision: str = ""
    is_at_end: bool = False
    """Whether no later message follows, so that the response can join the same conversation."""
    updated: str = ""


class Responses:
    """Creates, retrieves and deletes responses."""

    def __init__(self, store: Store, models: Models, sweeper: CacheSweeper) -> None:
        self._store = store
        self._models = models
        self._sweeper = sweeper

    def respond(self, request: ResponseRequest, is_disconnected: DisconnectCheck) -> ReplyEvents:
        """Generate a response under its conversation's lock, and store it if asked to."""
        if request.previous:
            conversation_id = self._conversation_of(request.owner, request.previous)
        else:
            conversation_id = ConversationId(request.id, request.owner)
        # Clients may branch any number of responses from one at the same time.
        lock = self._models.locks.enqueue(
            conversation_id.key, conversation_id.lane, is_disconnected, limits_queue=False
        )
        yield from request.runner.run(lock, lambda: self._plan(request, conversation_id, lock))

    def get(self, owner: str, id: str) -> Json:
        with self._store.up_to_response(owner, id) as (_, last):
            assert last.response
            return dict(last.response["body"])

    def delete(self, owner: str, id: str) -> None:
        """If that empties its conversation, a response that runs in there fails."""
        locks, key = self._models.locks, self._conversation_of(owner, id).key
        with locks.preempt(key):
            if self._store.delete_response(owner, id):
                locks.cancel_holders(key, CancelReason.DELETED)
                self._models.forget(CacheOwner(*key))

    def _conversation_of(self, owner: str, id: str) -> ConversationId:
        with self._store.up_to_response(owner, id) as (history, _):
            return ConversationId(history.conversation.uuid, owner)

    def _plan(
        self, request: ResponseRequest, conversation_id: ConversationId, lock: LockRequest
    ) -> ReplyPlan:
        earlier, position, window_start, revision, is_at_end, updated = self._chain(request)
        own_id = ConversationId(request.id, request.owner)
        if request.store and not is_at_end:  # The KV cache belongs where the text will be stored.
            conversation_id = own_id
            revision = new_revision()
        elif request.store:
            lock.progress = Progress("add", request.input, since=updated)
        new = [message._replace(position=n) for n, message in enumerate(request.input, position)]
        instructions = [Message("system", request.instructions)] if request.instructions else []
        chat = request.runner.prompts.for_messages(
            request.runner.format,
            [*instructions, *earlier, *new],
            request.tool_options,
            request.params,
            truncate=request.truncate,
        )
        if chat.window.start is not None:
            window_start = chat.window.start

        def commit(reply: Reply) -> Reply:
            if request.store:
                body = request.describe(reply)
                mark = {"id": request.id, "window_start": window_start, "body": body}
                last = reply.message(position + len(new))._replace(response=mark)
                self._store.add_response(
                    own_id,
                    request.previous,
                    request.runner.format,
                    [*new, last],
                    revision,
                    lock.arrived,
                )
            return reply

        if not (request.store or request.previous):
            return ReplyPlan(chat, request.params, CacheOwner(request.owner))
        self._sweeper.watch_turn(
            conversation_id, revision, lock.released, request.params, ToolOptions()
        )
        cache_owner = CacheOwner(*conversation_id.key)
        in_window = (
            m.id for m in earlier if m.role != "system" and m.position >= (window_start or 0)
        )
        origin = Origin(DEFAULT_PARAMS, new_seed(), next(in_window, None))
        return ReplyPlan(chat, request.params, cache_owner, origin, commit, revision)

    def _chain(self, request: ResponseRequest) -> _Chain:
        if not request.previous:
            return _Chain()
        with self._store.up_to_response(request.owner, request.previous) as (history, last):
            start = last.response["window_start"] if request.truncate and last.response else None
            messages = history.page(None, -1) if start is None else history.since(start)
            is_at_end = history.is_end_of_chain(last)
        revision, updated = history.conversation.revision, history.conversation.updated
        return _Chain(messages, last.position + 1, start, revision, is_at_end, updated)
