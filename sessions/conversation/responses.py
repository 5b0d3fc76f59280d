"""Stored responses of the OpenAI Responses API.

A chain of responses is one conversation, and each response is a mark on its last message.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sessions.conversation.events import ReplyEvents
from sessions.conversation.records import ConversationId, Format, Json, Message, Reply
from sessions.conversation.runner import ReplyPlan, ReplyRunner
from sessions.conversation.store.store import Store
from sessions.conversation.tools.syntax import ToolOptions
from sessions.engine.base import CacheOwner, Engine
from sessions.engine.cancellation import CancelReason, DisconnectCheck
from sessions.sampling_params import SamplingParams


@dataclass(frozen=True, kw_only=True)
class ResponseRequest:
    """A request for one response."""

    id: str
    owner: str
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


class Responses:
    """Creates, retrieves and deletes responses."""

    def __init__(self, store: Store, runner: ReplyRunner, engine: Engine, format: Format) -> None:
        self._store = store
        self._runner = runner
        self._engine = engine
        self._format = format

    def respond(self, request: ResponseRequest, is_disconnected: DisconnectCheck) -> ReplyEvents:
        """Generate a response under its conversation's lock, and store it if asked to."""
        if request.previous:
            conversation_id = self._conversation_of(request.owner, request.previous)
        else:
            conversation_id = ConversationId(request.id, request.owner)
        # Clients may branch any number of responses from one at the same time.
        lock = self._runner.locks.enqueue(
            conversation_id.key, conversation_id.lane, is_disconnected, limits_queue=False
        )
        yield from self._runner.run(
            lock, lambda: self._plan(request, conversation_id, lock.arrived)
        )

    def get(self, owner: str, id: str) -> Json:
        with self._store.up_to_response(owner, id) as (_, last):
            assert last.response
            return dict(last.response["body"])

    def delete(self, owner: str, id: str) -> None:
        """If that empties its conversation, a response that runs in there fails."""
        locks, key = self._runner.locks, self._conversation_of(owner, id).key
        with locks.preempt(key):
            if self._store.delete_response(owner, id):
                locks.cancel_holders(key, CancelReason.DELETED)
                self._engine.forget(CacheOwner(*key))

    def _conversation_of(self, owner: str, id: str) -> ConversationId:
        with self._store.up_to_response(owner, id) as (history, _):
            return ConversationId(history.conversation.uuid, owner)

    def _plan(
        self, request: ResponseRequest, conversation_id: ConversationId, arrived: float
    ) -> ReplyPlan:
        earlier, position, window_start = self._earlier_messages(request)
        new = [message._replace(position=n) for n, message in enumerate(request.input, position)]
        instructions = [Message("system", request.instructions)] if request.instructions else []
        chat = self._runner.prompts.for_messages(
            self._format,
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
                own_id = ConversationId(request.id, request.owner)
                self._store.add_response(
                    own_id, request.previous, self._format, [*new, last], arrived
                )
            return reply

        is_stateless = not (request.store or request.previous)
        cache_owner = CacheOwner(request.owner, None if is_stateless else str(conversation_id.uuid))
        return ReplyPlan(chat, request.params, cache_owner, commit=commit)

    def _earlier_messages(self, request: ResponseRequest) -> tuple[list[Message], int, int | None]:
        """The chain so far, the position that follows it, and the start of its context window."""
        if not request.previous:
            return [], 0, None
        with self._store.up_to_response(request.owner, request.previous) as (history, last):
            start = last.response["window_start"] if request.truncate and last.response else None
            messages = history.page(None, -1) if start is None else history.since(start)
        return messages, last.position + 1, start
