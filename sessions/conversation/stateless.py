"""Replies that belong to no conversation, on any API."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Protocol

from sessions.caller import Caller
from sessions.conversation.bots.answering import Answering
from sessions.conversation.queue.places import Place, Queue
from sessions.engine.base import CacheOwner
from sessions.engine.held import ALL, NOTHING
from sessions.models.names import Choice
from sessions.models.pool import Pool
from sessions.params.sampling import SamplingParams
from sessions.plumbing import clock
from sessions.prompt.builder import Chat, ChatPrompt
from sessions.prompt.context_window import Prompt
from sessions.reply.events import ReplyEvents
from sessions.reply.generate import generate
from sessions.reply.params import ApiDefaults
from sessions.reply.plan import Plan, Profile

_AT = "at"  # A stateless KV cache's revision is this and the time of its last request.


class StatelessRequest(Protocol):
    """An API's request body, which translates itself."""

    def sampling_params(self) -> SamplingParams: ...

    def to_prompt(self, profile: Profile, params: SamplingParams) -> Chat | Sequence[Prompt]: ...


class Stateless:
    def __init__(
        self, queue: Queue, pool: Pool, answering: Answering, kept_on_disk: timedelta | None
    ) -> None:
        """Without `kept_on_disk`, the KV caches of these replies stay in memory."""
        self._kept_on_disk = kept_on_disk
        self._queue = queue
        self._pool = pool
        self._answering = answering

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
                prompt: Chat | ChatPrompt | Sequence[Prompt] = request.to_prompt(profile, params)
                if isinstance(prompt, Chat):
                    prompt = self._answering.prompt(
                        profile, prompt, params, choice.bot, place.cancellation
                    )
                plan = self.plan(profile, prompt, params, caller.owner)
                if choice.bot:  # Erasing the bot's text would not reach a saved KV cache.
                    plan = replace(plan, held=NOTHING)
                reply = yield from generate(lease.submit, plan, place.cancellation)
        yield reply

    def plan(
        self,
        profile: Profile,
        prompt: ChatPrompt | Sequence[Prompt],
        params: SamplingParams,
        owner: str,
    ) -> Plan:
        plan = Plan(profile, prompt, params, CacheOwner(owner))
        if not self._kept_on_disk:
            return plan
        return replace(plan, revision=f"{_AT}{clock.unix_time()}", held=ALL)

    def current_revisions(self, revisions: Collection[str]) -> set[str]:
        """Those of `revisions` that are stateless, and have not expired."""
        if not self._kept_on_disk:
            return set()
        cutoff = f"{_AT}{int((clock.now() - self._kept_on_disk).timestamp())}"
        return {each for each in revisions if each.startswith(_AT) and each > cutoff}
