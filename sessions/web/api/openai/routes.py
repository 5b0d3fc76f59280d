"""The routes under /v1, but for the list of models."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from sessions.conversation.events import Events
from sessions.conversation.prompt.context_window import Prompt
from sessions.conversation.records import Reply
from sessions.conversation.responses import Link
from sessions.engine.base import Delta, Finished, Source
from sessions.engine.generation import Generation
from sessions.service import Service
from sessions.web.api.openai.completion_bodies import (
    DEFAULTS,
    ChatCompletionBody,
    OpenAIBody,
    TextCompletionBody,
)
from sessions.web.api.openai.completion_formatters import ChatWire, TextWire
from sessions.web.api.openai.response_body import ResponseBody, RetrievalFields
from sessions.web.api.openai.response_formatter import ResponseWire
from sessions.web.http.context import visit
from sessions.web.http.routing import read
from sessions.web.http.streaming import answer, client_watch, json_reply
from sessions.web.openapi import Route


class OpenAIRoutes:
    def __init__(self, service: Service) -> None:
        self._settings, self._completions = service.settings, service.completions
        self._chains, self._format = service.chains, service.conversations.format
        self._prompter = service.completions.prompter
        self._vocabulary = service.completions.model.vocabulary
        self.routes = [
            Route("POST", "/v1/completions", self.complete, TextCompletionBody),
            Route("POST", "/v1/chat/completions", self.chat, ChatCompletionBody),
            Route("POST", "/v1/responses", self.respond, ResponseBody),
            Route("GET", "/v1/responses/{id}", self.retrieve, RetrievalFields),
            Route("DELETE", "/v1/responses/{id}", self.delete),
        ]

    def complete(self) -> Iterator[bytes]:
        """OpenAI: continue texts or token ids."""
        body = read(TextCompletionBody, self._settings)
        model, generation = self._resolve(body)
        prompts = [
            self._prompter.raw(each, add_bos=self._vocabulary.wants_bos)
            if isinstance(each, str)
            else self._prompter.of_tokens(each)
            for each in body.prompt
        ]
        events = self._one_by_one(prompts, generation, samples=body.max_length != 0)
        wire = TextWire(body, model, prompts, self._vocabulary)
        return answer(events, wire, stream=bool(body.stream))

    def chat(self) -> Iterator[bytes]:
        """OpenAI: reply to messages, and store nothing."""
        body = read(ChatCompletionBody, self._settings)
        model, generation = self._resolve(body)
        messages = [each.message() for each in body.messages]
        plan = self._prompter.plan_given(self._format, messages, body.form(reasoning=True))
        events = self._completions.chat(plan, generation, Source(visit().owner), client_watch())
        wire = ChatWire(body, model, generation, self._vocabulary)
        return answer(events, wire, stream=generation.stream)

    def respond(self) -> Iterator[bytes]:
        """OpenAI: make a response, which may go on from a stored one."""
        body = read(ResponseBody, self._settings)
        model, generation = self._resolve(body)
        wire = ResponseWire(body, model, generation, self._vocabulary)
        link = Link(
            id=wire.id,
            owner=visit().owner,
            previous=body.previous_response_id or None,
            instructions=body.instructions or "",
            input=body.messages(),
            form=body.form(reasoning=True),
            truncate=body.truncation == "auto",
            store=body.store,
        )
        events = self._chains.respond(link, generation, wire.whole, client_watch())
        return answer(events, wire, stream=generation.stream)

    def retrieve(self, id: str) -> bytes:
        """OpenAI: a stored response."""
        read(RetrievalFields, self._settings)
        return json_reply(self._chains.get(visit().owner, id))

    def delete(self, id: str) -> bytes:
        """OpenAI: delete a stored response."""
        self._chains.delete(visit().owner, id)
        return json_reply({"id": id, "object": "response", "deleted": True})

    def _resolve(self, body: OpenAIBody) -> tuple[str, Generation]:
        """The name of the model that answers, and how."""
        completions = self._completions
        adapter = {"lora": body.model} if body.model in completions.model.adapters else {}
        given = adapter | body.translated()
        generation = completions.defaults.resolve(DEFAULTS, given, native=False)
        return given.get("lora") or completions.model_name, generation

    def _one_by_one(
        self, prompts: Sequence[Prompt], generation: Generation, *, samples: bool
    ) -> Events:
        """One reply for them all, with its completions numbered through."""
        done: list[Finished] = []
        for prompt in prompts:
            first, owner = len(done), visit().owner
            events = self._completions.complete(prompt, generation, owner, client_watch())
            with closing(events):
                for event in events:
                    if isinstance(event, Reply):
                        reply = event
                    elif isinstance(event, Delta):
                        yield replace(event, index=first + event.index)
                    else:
                        yield event
            for each in reply.completions:
                kept = each if samples else _unsampled(each, prompt.text * generation.echo)
                done.append(replace(kept, index=first + each.index))
        size = sum(prompt.size for prompt in prompts)
        yield replace(reply, finished=done[0], others=done[1:], prompt_tokens=size)


def _unsampled(finished: Finished, echo: str) -> Finished:
    return replace(finished, text=echo, tokens=0, reason="length", logprobs=finished.logprobs[:-1])
