"""Replies that belong to no conversation, on any API."""

from collections.abc import Sequence
from typing import Protocol

from sessions.caller import Caller
from sessions.conversation.queue.places import Place, Queue
from sessions.engine.base import CacheOwner
from sessions.models.names import Choice
from sessions.models.pool import Pool
from sessions.params.sampling import SamplingParams
from sessions.prompt.builder import ChatPrompt
from sessions.prompt.context_window import Prompt
from sessions.reply.events import ReplyEvents
from sessions.reply.generate import generate
from sessions.reply.params import ApiDefaults
from sessions.reply.plan import Plan, Profile


class StatelessRequest(Protocol):
    """An API's request body, which translates itself."""

    def sampling_params(self) -> SamplingParams: ...

    def to_prompt(
        self, profile: Profile, params: SamplingParams
    ) -> ChatPrompt | Sequence[Prompt]: ...


class Stateless:
    def __init__(self, queue: Queue, pool: Pool) -> None:
        self._queue = queue
        self._pool = pool

    def reply(
        self,
        choice: Choice,
        request: StatelessRequest,
        defaults: ApiDefaults,
        caller: Caller,
        place: Place | None = None,
    ) -> ReplyEvents:
        """`place` is for a caller that has taken one already."""
        requested = choice.under(request.sampling_params())
        with place or self._queue.admit(caller) as place:
            yield from place.wait()
            with self._pool.lease(choice.model) as lease:
                yield from lease.wait(place.cancellation)
                profile = lease.profile
                params = profile.params.resolve(requested, defaults=defaults)
                prompt = request.to_prompt(profile, params)
                plan = Plan(profile, prompt, params, CacheOwner(caller.owner))
                reply = yield from generate(lease.submit, plan, place.cancellation)
        yield reply
