"""Stored OpenAI responses. Each is a mark on a message, so a chain of them is one conversation."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

from sessions.conversation.events import Events
from sessions.conversation.locks import Gone
from sessions.conversation.records import ConversationId, Format, Json, Message, Reply
from sessions.conversation.runner import ReplyRunner
from sessions.conversation.store.store import Store
from sessions.conversation.tools.syntax import ToolOptions
from sessions.engine import base
from sessions.engine.base import CacheOwner
from sessions.engine.generation import SamplingParams


@dataclass(frozen=True, kw_only=True)
class ResponseRequest:
    """What one response is asked for."""

    id: str
    owner: str
    previous: str | None = None
    instructions: str = ""
    """For this response alone."""
    input: Sequence[Message]
    tool_options: ToolOptions
    truncate: bool = False
    store: bool = True


class Responses:
    def __init__(
        self, store: Store, completions: ReplyRunner, engine: base.Engine, format: Format
    ) -> None:
        self._store, self._completions = store, completions
        self._engine, self._format = engine, format

    def respond(
        self,
        link: ResponseRequest,
        params: SamplingParams,
        describe: Callable[[Reply], Json],
        gone: Gone,
    ) -> Events:
        """`describe` gives the body to keep, which is on the disk before the `Reply` comes."""
        conversation_id, earlier, at, start = ConversationId(link.id, link.owner), [], 0, None
        if link.previous:
            with self._store.up_to_response(link.owner, link.previous) as (history, last):
                conversation_id = ConversationId(history.conversation.uuid, link.owner)
                at = last.position + 1
                start = last.response["window_start"] if link.truncate and last.response else None
                earlier = history.page(None, -1) if start is None else history.since(start)
        new = [message._replace(position=n) for n, message in enumerate(link.input, at)]
        instructions = [Message("system", link.instructions)] if link.instructions else []
        plan = self._completions.builder.plan_given(
            self._format,
            [*instructions, *earlier, *new],
            link.tool_options,
            params.max_length if link.truncate else None,
        )
        start = start if plan.window.start is None else plan.window.start
        cache_owner = (
            CacheOwner(*conversation_id.key)
            if link.store or link.previous
            else CacheOwner(link.owner)
        )
        with closing(self._completions.chat(plan, params, cache_owner, gone)) as events:
            for event in events:
                if isinstance(event, Reply) and link.store:
                    mark = {"id": link.id, "window_start": start, "body": describe(event)}
                    new.append(event.message(at + len(new))._replace(response=mark))
                    own = ConversationId(link.id, link.owner)
                    self._store.add_response(own, link.previous, self._format, new)
                yield event

    def get(self, owner: str, id: str) -> Json:
        with self._store.up_to_response(owner, id) as (_, last):
            assert last.response
            return dict(last.response["body"])

    def delete(self, owner: str, id: str) -> None:
        if emptied := self._store.delete_response(owner, id):
            self._engine.forget(CacheOwner(*emptied.key))
