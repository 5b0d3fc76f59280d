"""Generating from a finished prompt, which every route comes down to."""

from dataclasses import replace
from functools import partial

from sessions.backends.model_source import model_alias
from sessions.config.settings import Settings
from sessions.conversation.events import Events, Generating, Started
from sessions.conversation.locks import Gone, Interrupted, Ticket, TurnQueue
from sessions.conversation.params import ParamResolver
from sessions.conversation.prompt.builder import ChatPrompt, PromptBuilder
from sessions.conversation.prompt.context_window import Prompt
from sessions.conversation.reasoning import opens_thinking, separated
from sessions.conversation.records import Reply
from sessions.conversation.tools.calling import ToolCallRunner, thinks_first
from sessions.engine import base
from sessions.engine.base import CacheOwner, Delta, Finished, Request
from sessions.engine.generation import SamplingParams
from sessions.sampling_params import SamplingFields


class ReplyRunner:
    def __init__(self, engine: base.Engine, settings: Settings) -> None:
        self._engine, self.model = engine, engine.model
        self.model_name = settings.model_name or model_alias(settings.model)
        self.builder = PromptBuilder(engine.model)
        server_fields = SamplingFields.parse(settings.generation, settings).given()
        self.defaults = ParamResolver(engine.model, server_fields)
        self.defaults.resolve()
        self.turns = TurnQueue(
            per_conversation=settings.max_waiting_per_conversation,
            capacity=settings.slots + settings.max_waiting,
        )

    def complete(self, prompt: Prompt, params: SamplingParams, owner: str, gone: Gone) -> Events:
        """Stores nothing. `prompt` is from the `builder`, and `params` from the `defaults`."""
        with self.turns.join(object(), gone) as ticket:
            request = Request(prompt.tokens, params, CacheOwner(owner), ticket.abandoned)
            reply = yield from self.generate(request, ticket, prompt.text * params.echo)
        yield reply

    def chat(
        self, plan: ChatPrompt, params: SamplingParams, cache_owner: CacheOwner, gone: Gone
    ) -> Events:
        """Stores nothing. `plan` is from `builder.plan_given`."""
        with self.turns.join(object(), gone) as ticket:
            request = Request(
                plan.prompt.tokens, plan.stopping(params), cache_owner, ticket.abandoned
            )
            reply = yield from self.answer(plan, request, ticket)
        yield reply

    def answer(self, plan: ChatPrompt, request: Request, ticket: Ticket) -> Generating:
        """A reply to messages, with the tool calls and reasoning that its form allows."""
        yield Started(request.params.stream)
        in_phases = plan.syntax or thinks_first(plan, request.params)
        events = (
            self._in_phases(plan, request, ticket) if in_phases else self.generate(request, ticket)
        )
        if plan.tool_options.reasoning:
            events = separated(events, opens_thinking(plan.prompt.escaped_text))
        return replace((yield from events), dropped_messages=plan.dropped_messages)

    def generate(
        self, request: Request, ticket: Ticket, echo: str = "", index: int = 0
    ) -> Generating:
        """Each completion's text starts with `echo`, and they are numbered from `index`."""
        params, stream = request.params, self._engine.submit(request)
        finished: list[Finished] = []
        try:
            if echo and params.stream:
                yield from (Delta(echo, n) for n in range(params.n))
            for event in stream:
                if not isinstance(event, Delta):
                    ticket.check_client()
                if ticket.interrupted:
                    raise Interrupted
                if isinstance(event, Finished):
                    finished.append(replace(event, text=echo + event.text) if echo else event)
                else:
                    yield (
                        replace(event, index=index) if index and isinstance(event, Delta) else event
                    )
        finally:
            stream.cancel()
        return self._reply(request, sorted(finished, key=lambda each: each.index))

    def _in_phases(self, plan: ChatPrompt, request: Request, ticket: Ticket) -> Generating:
        finished = []
        for index in range(request.params.n):
            generate = partial(self.generate, ticket=ticket, index=index)
            phases = ToolCallRunner(generate, self.builder, self.model, plan, request, index)
            finished.append((yield from phases.run()))
        return self._reply(request, finished)

    def _reply(self, request: Request, finished: list[Finished]) -> Reply:
        model, stream = (self.model_name, self.model.kind), request.params.stream
        return Reply(finished[0], len(request.prompt), *model, stream, others=finished[1:])
