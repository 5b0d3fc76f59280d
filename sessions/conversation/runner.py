"""Generating from a finished prompt, which every route comes down to."""

from dataclasses import replace
from functools import partial

from sessions.backends.model_source import model_alias
from sessions.config.settings import Settings
from sessions.conversation.events import Events, Generating, Started
from sessions.conversation.locks import Gone, Interrupted, Ticket, TurnQueue
from sessions.conversation.params import Defaults
from sessions.conversation.prompt.builder import Plan, Prompter
from sessions.conversation.prompt.context_window import Prompt
from sessions.conversation.reasoning import opens_thinking, separated
from sessions.conversation.records import Reply
from sessions.conversation.tools.calling import Phases, thinks_first
from sessions.engine import base
from sessions.engine.base import Delta, Finished, Request, Source
from sessions.engine.generation import Generation
from sessions.sampling_params import GenerationFields


class Completions:
    def __init__(self, engine: base.Generator, settings: Settings) -> None:
        self._engine, self.model = engine, engine.model
        self.model_name = settings.model_name or model_alias(settings.model)
        self.prompter = Prompter(engine.model)
        server_fields = GenerationFields.parse(settings.generation, settings).given()
        self.defaults = Defaults(engine.model, server_fields)
        self.defaults.resolve()
        self.turns = TurnQueue(
            per_conversation=settings.max_waiting_per_conversation,
            capacity=settings.slots + settings.max_waiting,
        )

    def complete(self, prompt: Prompt, generation: Generation, owner: str, gone: Gone) -> Events:
        """Stores nothing. `prompt` is from the `prompter`, and `generation` from the `defaults`."""
        with self.turns.join(object(), gone) as ticket:
            request = Request(prompt.tokens, generation, Source(owner), ticket.abandoned)
            reply = yield from self.generate(request, ticket, prompt.text * generation.echo)
        yield reply

    def chat(self, plan: Plan, generation: Generation, source: Source, gone: Gone) -> Events:
        """Stores nothing. `plan` is from `prompter.plan_given`."""
        with self.turns.join(object(), gone) as ticket:
            request = Request(
                plan.prompt.tokens, plan.stopping(generation), source, ticket.abandoned
            )
            reply = yield from self.answer(plan, request, ticket)
        yield reply

    def answer(self, plan: Plan, request: Request, ticket: Ticket) -> Generating:
        """A reply to messages, with the tool calls and reasoning that its form allows."""
        yield Started(request.generation.stream)
        in_phases = plan.syntax or thinks_first(plan, request.generation)
        events = (
            self._in_phases(plan, request, ticket) if in_phases else self.generate(request, ticket)
        )
        if plan.form.reasoning:
            events = separated(events, opens_thinking(plan.prompt.guarded))
        return replace((yield from events), dropped_messages=plan.dropped_messages)

    def generate(
        self, request: Request, ticket: Ticket, echo: str = "", index: int = 0
    ) -> Generating:
        """Each completion's text starts with `echo`, and they are numbered from `index`."""
        generation, stream = request.generation, self._engine.submit(request)
        finished: list[Finished] = []
        try:
            if echo and generation.stream:
                yield from (Delta(echo, n) for n in range(generation.n))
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

    def _in_phases(self, plan: Plan, request: Request, ticket: Ticket) -> Generating:
        finished = []
        for index in range(request.generation.n):
            generate = partial(self.generate, ticket=ticket, index=index)
            phases = Phases(generate, self.prompter, self.model, plan, request, index)
            finished.append((yield from phases.run()))
        return self._reply(request, finished)

    def _reply(self, request: Request, finished: list[Finished]) -> Reply:
        model, stream = (self.model_name, self.model.kind), request.generation.stream
        return Reply(finished[0], len(request.prompt), *model, stream, others=finished[1:])
