"""Generating from a finished prompt, which every route comes down to."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sessions.backends.lookup import model_alias
from sessions.conversation.defaults import Defaults
from sessions.conversation.prompts import Prompter
from sessions.conversation.records import Reply
from sessions.conversation.turns import Gone, Ticket, TurnQueue
from sessions.conversation.window import Prompt
from sessions.engine import generator
from sessions.engine.generator import Delta, Finished, Generation, Request, Source, Waiting
from sessions.fields import GenerationFields
from sessions.settings import Settings

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Started:
    """The request is good and waits for the model."""

    stream: bool


Progress = Waiting | Started | Delta

Events = Generator[Progress | Reply, None, None]
"""Ends with a `Reply` or raises. Closing it earlier frees the model and stores nothing."""


class Completions:
    def __init__(self, engine: generator.Generator, settings: Settings) -> None:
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
        assert reply, "only a conversation's turn is interrupted"
        yield reply

    def generate(
        self, request: Request, ticket: Ticket, echo: str = ""
    ) -> Generator[Progress, None, Reply | None]:
        """Returns None if the turn was interrupted. Each completion's text starts with `echo`."""
        generation, stream = request.generation, self._engine.submit(request)
        finished: list[Finished] = []
        try:
            yield Started(generation.stream)
            if echo and generation.stream:
                yield from (Delta(echo, index) for index in range(generation.n))
            for event in stream:
                if not isinstance(event, Delta):
                    ticket.check_client()
                if isinstance(event, Finished):
                    finished.append(replace(event, text=echo + event.text) if echo else event)
                elif ticket.interrupted:
                    return None
                else:
                    yield event
        finally:
            stream.cancel()
        first, *others = sorted(finished, key=lambda each: each.index)
        model = self.model_name, self.model.kind
        return Reply(first, len(request.prompt), *model, generation.stream, others=others)
