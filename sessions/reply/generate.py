"""Generating a planned reply: the one path from any API to an engine."""

import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import partial

from sessions.engine.base import Delta, Finished, Request, Waiting
from sessions.engine.cancellation import Cancellation
from sessions.prompt.builder import ChatPrompt
from sessions.prompt.context_window import Prompt
from sessions.provenance import provenance_of
from sessions.records import Reply
from sessions.reply.chat_reply import ChatReply, needs_stages
from sessions.reply.events import CompletionEvent, CompletionEvents, Started, Submit
from sessions.reply.params import within_logprob_limit
from sessions.reply.plan import Plan
from sessions.reply.reasoning import separate_reasoning
from sessions.reply.stages import StageWriter

_FOLLOWED_DELTA_SECONDS = 0.2  # About as often as the web page polls.
_CANCELLED_AT_ONCE = Finished(
    text="", tokens=0, reason="cancelled", stop_text=None, cached_tokens=0, seconds=0
)


def generate(
    submit: Submit,
    plan: Plan,
    cancellation: Cancellation,
    follower: Callable[[Delta], None] | None = None,
) -> Generator[Started | Waiting | Delta, None, Reply]:
    """`follower` gets the deltas, even if the reply's own client takes none."""
    profile, sizes = plan.profile, [prompt.size for prompt in plan.prompts]
    params = within_logprob_limit(plan.params, sizes, profile.info.context, profile.max_logprobs)
    plan = replace(plan, params=params)
    plan.compile()
    yield Started(plan)

    request = _request(plan, cancellation)
    if follower and not params.stream:
        streamed = params.replace(stream=True)
        request = replace(request, params=streamed, delta_seconds=_FOLLOWED_DELTA_SECONDS)
    completions = []
    for event in _completions(plan, request, partial(_submit_if_wanted, submit)):
        if isinstance(event, Finished):
            completions.append(event)
            continue
        if follower and isinstance(event, Delta):
            follower(event)
        if params.stream or isinstance(event, Waiting):
            yield event
    return _reply(plan, completions)


def generate_in_background(submit: Submit, plan: Plan, must_yield: Callable[[], bool]) -> Finished:
    """Once `must_yield`, the reply is cancelled within one batch."""
    request = replace(_request(plan, Cancellation(must_yield)), is_background=True)
    *_, finished = _completions(plan, request, submit)
    assert isinstance(finished, Finished)
    return finished


def _request(plan: Plan, cancellation: Cancellation) -> Request:
    """All of the plan's request but the prompt."""
    return Request(
        prompt=[],
        params=plan.params,
        cache_owner=plan.cache_owner,
        cancellation=cancellation,
        random_seed=plan.origin.random_seed if plan.origin else None,
        revision=plan.revision,
        held=plan.held,
    )


def _submit_if_wanted(submit: Submit, request: Request) -> CompletionEvents:
    """This is no generator, so that a refusal is raised before anything has been streamed."""
    cancellation = request.cancellation

    def unless_dropped(event: CompletionEvent) -> CompletionEvent:
        if not isinstance(event, Delta):  # A poll for each token would cost a system call.
            cancellation.raise_if_dropped()
        return event

    if cancellation.reason:  # It needs no engine, and its model may not be loaded.
        cancelled = (replace(_CANCELLED_AT_ONCE, index=n) for n in range(request.params.n))
        return map(unless_dropped, cancelled)
    return map(unless_dropped, submit(request))


def _completions(plan: Plan, request: Request, submit: Submit) -> CompletionEvents:
    reply_ended = threading.Event()
    request = replace(request, reply_ended=reply_ended)
    try:
        if isinstance(plan.prompt, ChatPrompt):
            yield from _chat_completions(plan, plan.prompt, request, submit)
        else:
            yield from _raw_completions(plan.prompt, request, submit)
    finally:
        reply_ended.set()


def _chat_completions(
    plan: Plan, chat: ChatPrompt, request: Request, submit: Submit
) -> CompletionEvents:
    request = replace(
        request,
        prompt=chat.prompt.tokens,
        tiles=chat.prompt.tiles,
        params=chat.with_stops(request.params),
        checkpoints=chat.checkpoints,
        quotable=chat.quotable,
        transcript=chat.transcript,
        context=chat.context,
    )

    def in_stages() -> CompletionEvents:
        for index in range(request.params.n):
            writer = StageWriter(submit, plan.profile.prompts, chat.prompt, request, index)
            yield from ChatReply(writer, chat).run()

    if needs_stages(chat, request.params):
        events = in_stages()
    else:
        events = iter(submit(replace(request, reply_ended=None)))
    if request.params.reasoning == "separate":
        return separate_reasoning(events, "" if chat.prefix.is_returned else chat.prefix.text)
    return events


def _raw_completions(
    prompts: Sequence[Prompt], request: Request, submit: Submit
) -> CompletionEvents:
    """Complete the prompts one after another, and number their completions consecutively."""
    params = request.params
    if len(prompts) == 1:
        request = replace(request, reply_ended=None)
    for number, prompt in enumerate(prompts):
        first_index = number * params.n
        echo = prompt.text if params.echo else ""
        events = submit(replace(request, prompt=prompt.tokens, is_continuation=number > 0))
        if echo and params.stream:
            yield from (Delta(echo, first_index + index) for index in range(params.n))
        for event in events:
            if isinstance(event, Finished):
                yield replace(event, text=echo + event.text, index=first_index + event.index)
            elif isinstance(event, Waiting) or not first_index:
                yield event
            else:
                yield replace(event, index=first_index + event.index)


def _reply(plan: Plan, completions: list[Finished]) -> Reply:
    first, *others = sorted(completions, key=lambda completion: completion.index)
    reply = Reply(
        finished=first,
        others=others,
        prompt_tokens=sum(prompt.size for prompt in plan.prompts),
        model=plan.profile.name,
        kind=plan.profile.info.kind,
        stream=plan.params.stream,
    )
    if isinstance(chat := plan.prompt, ChatPrompt):
        reply = replace(reply, dropped_messages=chat.dropped_messages, **chat.retrieved._asdict())
    return replace(reply, provenance=plan.origin and provenance_of(plan.origin, plan.params, reply))
