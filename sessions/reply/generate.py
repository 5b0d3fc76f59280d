"""The one path that every reply takes: lock, prepare, generate, commit."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import cast

from sessions.config.settings import Settings
from sessions.conversation.queue.places import ConversationLocks, LockRequest
from sessions.engine.base import CacheOwner, Delta, Engine, Finished, ModelInfo, Request, Waiting
from sessions.engine.cancellation import Cancellation, CancelReason, DisconnectCheck
from sessions.engine.constraints.compile_queues import compiling_for
from sessions.errors import Busy
from sessions.models.pool import Lease
from sessions.params.sampling import ChatFields, SamplingParams
from sessions.prompt.builder import ChatPrompt, PromptBuilder
from sessions.prompt.context_window import Prompt
from sessions.prompt.thought import separate_reasoning
from sessions.provenance import Origin, provenance_of
from sessions.records import Format, Reply
from sessions.reply.chat_reply import ChatReply, needs_stages
from sessions.reply.events import (
    CompletionEvent,
    CompletionEvents,
    Generate,
    ReplyEvents,
    Started,
)
from sessions.reply.params import ParamResolver, compile_constraints, within_logprob_limit
from sessions.reply.stages import Stages, StageWriter

_FOLLOWED_DELTA_SECONDS = 0.2  # About as often as the web page polls.
_CANCELLED_AT_ONCE = Finished(
    text="", tokens=0, reason="cancelled", stop_text=None, cached_tokens=0, seconds=0
)


@dataclass(frozen=True)
class ReplyPlan:
    """What to generate, and what to do with the result."""

    prompt: ChatPrompt | Sequence[Prompt]
    """Rendered messages, or raw prompts, each of which gets `n` completions."""
    params: SamplingParams
    cache_owner: CacheOwner
    origin: Origin | None = None
    """Given for a reply that is stored, which then gets its provenance."""
    commit: Callable[[Reply], Reply] = lambda reply: reply
    """Stores the reply. It runs under the lock, and before the client hears of the end."""
    revision: str = ""
    """See `Request.revision`."""

    def compile(self) -> None:
        """Compile the grammars, or raise. This can take seconds, so hold no transaction."""
        with compiling_for(self.cache_owner.lane):
            compile_constraints(self.params)
            if isinstance(self.prompt, ChatPrompt):
                self.prompt.tool_options.compile()


class ReplyRunner:
    """Runs one model's replies for every API, and owns its prompts and defaults."""

    def __init__(
        self,
        model: ModelInfo,
        settings: Settings,
        prompts: PromptBuilder,
        format: Format,
        locks: ConversationLocks,
        lease: Callable[[], Lease],
    ) -> None:
        self._lease = lease
        self._max_logprobs = settings.max_reply_logprobs
        self.model = model
        self.model_name = settings.model_name
        self.prompts = prompts
        self.format = format
        """The prompt format of a request that belongs to no conversation."""
        self.locks = locks
        configured = ChatFields.parse(settings.generation, settings).sampling_params()
        self.params = ParamResolver(model, self.model_name, configured)
        compile_constraints(self.params.resolve())

    def run(self, lock: LockRequest, prepare: Callable[[], ReplyPlan]) -> ReplyEvents:
        """Wait for `lock`, call `prepare`, wait for the model, generate, commit, and unlock."""
        with lock:
            try:
                yield from lock.wait()
                plan = self._within_logprob_limit(prepare())
                plan.compile()
                with self._lease() as lease:
                    heartbeats = lease.wait(lock.raise_if_dropped)
                    yield from takewhile(lambda _: not lock.cancellation.reason, heartbeats)
                    yield Started(plan.params.stream)
                    completions = yield from self._stream(plan, lease, lock)
                reply = plan.commit(self._reply(plan, completions))
            except BaseException:  # A failure, or the reader has closed this generator.
                lock.cancellation.cancel(CancelReason.ABANDONED)
                raise
        yield reply

    def run_stateless(self, plan: ReplyPlan, is_disconnected: DisconnectCheck) -> ReplyEvents:
        """Run a reply that belongs to no conversation."""
        lock = self.locks.enqueue_private(plan.cache_owner.lane, is_disconnected)
        yield from self.run(lock, lambda: plan)

    def run_in_background(
        self, engine: Engine, plan: ReplyPlan, must_yield: Callable[[], bool]
    ) -> Finished:
        """Generate with no lock or lease. Once `must_yield`, it is cancelled within one batch."""
        request = _request(plan, Cancellation(must_yield))
        *_, finished = self._completions(
            plan, replace(request, is_background=True), partial(self._submit, engine)
        )
        assert isinstance(finished, Finished)
        return finished

    def _stream(self, plan: ReplyPlan, lease: Lease, lock: LockRequest) -> Stages[list[Finished]]:
        """A turn that others can follow gets deltas even if its own client takes none."""
        request = _request(plan, lock.cancellation)
        if lock.progress and not plan.params.stream:
            params = plan.params.replace(stream=True)
            request = replace(request, params=params, delta_seconds=_FOLLOWED_DELTA_SECONDS)
        completions = []
        for event in self._completions(plan, request, partial(self._generate, lease, lock)):
            if isinstance(event, Finished):
                completions.append(event)
                continue
            if isinstance(event, Delta) and lock.progress:
                lock.progress.add(event)
            if isinstance(event, Waiting) or plan.params.stream:
                yield event
        return completions

    def _within_logprob_limit(self, plan: ReplyPlan) -> ReplyPlan:
        prompts = [plan.prompt.prompt] if isinstance(plan.prompt, ChatPrompt) else plan.prompt
        sizes = [prompt.size for prompt in prompts]
        params = within_logprob_limit(plan.params, sizes, self.model.context, self._max_logprobs)
        return replace(plan, params=params)

    def _completions(
        self, plan: ReplyPlan, request: Request, generate: Generate
    ) -> CompletionEvents:
        reply_ended = threading.Event()
        request = replace(request, reply_ended=reply_ended)
        try:
            if isinstance(plan.prompt, ChatPrompt):
                yield from self._chat(plan.prompt, request, generate)
            else:
                yield from _raw_completions(plan.prompt, request, generate)
        finally:
            reply_ended.set()

    def _chat(self, chat: ChatPrompt, request: Request, generate: Generate) -> CompletionEvents:
        request = replace(
            request,
            prompt=chat.prompt.tokens,
            params=chat.with_stops(request.params),
            checkpoints=chat.checkpoints,
            quotable=chat.quotable,
            transcript=chat.transcript,
        )
        if needs_stages(chat, request.params):
            events = self._in_stages(chat, request, generate)
        else:
            events = generate(replace(request, reply_ended=None))
        if request.params.reasoning == "separate":
            return separate_reasoning(events, "" if chat.prefix.is_returned else chat.prefix.text)
        return events

    def _in_stages(
        self, chat: ChatPrompt, request: Request, generate: Generate
    ) -> CompletionEvents:
        for index in range(request.params.n):
            writer = StageWriter(generate, self.prompts, self.model, chat.prompt, request, index)
            yield from ChatReply(writer, chat).run()

    def _generate(self, lease: Lease, lock: LockRequest, request: Request) -> CompletionEvents:
        """Submit at once, so that a refusal is raised before anything has been streamed."""

        def unless_dropped(event: CompletionEvent) -> CompletionEvent:
            if not isinstance(event, Delta):  # A poll for each token would cost a system call.
                lock.raise_if_dropped()
            return event

        if engine := cast(Engine | None, lease.engine):
            return map(unless_dropped, self._submit(engine, request))
        if not lock.cancellation.reason:
            raise Busy("The reply was read too slowly, and its model was unloaded. Send it again.")
        lock.raise_if_dropped()
        return (replace(_CANCELLED_AT_ONCE, index=index) for index in range(request.params.n))

    def _submit(self, engine: Engine, request: Request) -> CompletionEvents:
        if engine.model is not self.model:  # The prompt may be another tokenizer's.
            raise Busy("The model has just changed. Nothing was stored; send the request again.")
        return iter(engine.submit(request))

    def _reply(self, plan: ReplyPlan, completions: list[Finished]) -> Reply:
        if isinstance(plan.prompt, ChatPrompt):
            prompt_tokens = plan.prompt.prompt.size
            dropped_messages = plan.prompt.dropped_messages
            recalled = plan.prompt.recalled
        else:
            prompt_tokens = sum(prompt.size for prompt in plan.prompt)
            dropped_messages = 0
            recalled = ()
        provenance = None
        if plan.origin:
            provenance = provenance_of(plan.origin, self.model_name, plan.params, recalled)
        first, *others = sorted(completions, key=lambda completion: completion.index)
        return Reply(
            finished=first,
            others=others,
            prompt_tokens=prompt_tokens,
            dropped_messages=dropped_messages,
            model=self.model_name,
            kind=self.model.kind,
            stream=plan.params.stream,
            recalled=recalled,
            provenance=provenance,
        )


def _request(plan: ReplyPlan, cancellation: Cancellation) -> Request:
    """All of the plan's request but the prompt."""
    return Request(
        prompt=[],
        params=plan.params,
        cache_owner=plan.cache_owner,
        cancellation=cancellation,
        random_seed=plan.origin.random_seed if plan.origin else None,
        revision=plan.revision,
    )


def _raw_completions(
    prompts: Sequence[Prompt], request: Request, generate: Generate
) -> CompletionEvents:
    """Complete the prompts one after another, and number their completions consecutively."""
    params = request.params
    if len(prompts) == 1:
        request = replace(request, reply_ended=None)
    for number, prompt in enumerate(prompts):
        first_index = number * params.n
        echo = prompt.text if params.echo else ""
        events = generate(replace(request, prompt=prompt.tokens, is_continuation=number > 0))
        if echo and params.stream:
            yield from (Delta(echo, first_index + index) for index in range(params.n))
        for event in events:
            if isinstance(event, Finished):
                yield replace(event, text=echo + event.text, index=first_index + event.index)
            elif isinstance(event, Waiting) or not first_index:
                yield event
            else:
                yield replace(event, index=first_index + event.index)
