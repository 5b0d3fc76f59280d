"""The routes under /v1, but for the list of models."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from sessions.conversation.events import Events
from sessions.conversation.prompt.context_window import Prompt
from sessions.conversation.records import Reply
from sessions.conversation.responses import ResponseRequest
from sessions.engine.base import CacheOwner, Delta, Finished
from sessions.engine.generation import SamplingParams
from sessions.service import Service
from sessions.web.api.openai.completion_bodies import (
    DEFAULTS,
    ChatCompletionBody,
    OpenAIBody,
    TextCompletionBody,
)
from sessions.web.api.openai.completion_formatters import ChatFormatter, TextFormatter
from sessions.web.api.openai.response_body import ResponseBody, RetrievalFields
from sessions.web.api.openai.response_formatter import ResponseFormatter
from sessions.web.http.context import current_request
from sessions.web.http.routing import read
from sessions.web.http.streaming import answer, client_watch, json_reply
from sessions.web.openapi import Route


class OpenAIRoutes:
    def __init__(self, service: Service) -> None:
        self._settings, self._completions = service.settings, service.completions
        self._chains, self._format = service.chains, service.conversations.format
        self._builder = service.completions.builder
        self._tokenizer = service.completions.model.tokenizer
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
        model, params = self._resolve(body)
        prompts = [
            self._builder.raw(each, add_bos=self._tokenizer.wants_bos)
            if isinstance(each, str)
            else self._builder.of_tokens(each)
            for each in body.prompt
        ]
        events = self._one_by_one(prompts, params, samples=body.max_length != 0)
        formatter = TextFormatter(body, model, prompts, self._tokenizer)
        return answer(events, formatter, stream=bool(body.stream))

    def chat(self) -> Iterator[bytes]:
        """OpenAI: reply to messages, and store nothing."""
        body = read(ChatCompletionBody, self._settings)
        model, params = self._resolve(body)
        messages = [each.message() for each in body.messages]
        plan = self._builder.plan_given(self._format, messages, body.tool_options(reasoning=True))
        events = self._completions.chat(
            plan, params, CacheOwner(current_request().owner), client_watch()
        )
        formatter = ChatFormatter(body, model, params, self._tokenizer)
        return answer(events, formatter, stream=params.stream)

    def respond(self) -> Iterator[bytes]:
        """OpenAI: make a response, which may go on from a stored one."""
        body = read(ResponseBody, self._settings)
        model, params = self._resolve(body)
        formatter = ResponseFormatter(body, model, params, self._tokenizer)
        link = ResponseRequest(
            id=formatter.id,
            owner=current_request().owner,
            previous=body.previous_response_id or None,
            instructions=body.instructions or "",
            input=body.messages(),
            tool_options=body.tool_options(reasoning=True),
            truncate=body.truncation == "auto",
            store=body.store,
        )
        events = self._chains.respond(link, params, formatter.whole, client_watch())
        return answer(events, formatter, stream=params.stream)

    def retrieve(self, id: str) -> bytes:
        """OpenAI: a stored response."""
        read(RetrievalFields, self._settings)
        return json_reply(self._chains.get(current_request().owner, id))

    def delete(self, id: str) -> bytes:
        """OpenAI: delete a stored response."""
        self._chains.delete(current_request().owner, id)
        return json_reply({"id": id, "object": "response", "deleted": True})

    def _resolve(self, body: OpenAIBody) -> tuple[str, SamplingParams]:
        """The name of the model that answers, and how."""
        completions = self._completions
        adapter = {"lora": body.model} if body.model in completions.model.adapters else {}
        given = adapter | body.translated()
        params = completions.defaults.resolve(DEFAULTS, given, native=False)
        return given.get("lora") or completions.model_name, params

    def _one_by_one(
        self, prompts: Sequence[Prompt], params: SamplingParams, *, samples: bool
    ) -> Events:
        """One reply for them all, with its completions numbered through."""
        done: list[Finished] = []
        for prompt in prompts:
            first, owner = len(done), current_request().owner
            events = self._completions.complete(prompt, params, owner, client_watch())
            with closing(events):
                for event in events:
                    if isinstance(event, Reply):
                        reply = event
                    elif isinstance(event, Delta):
                        yield replace(event, index=first + event.index)
                    else:
                        yield event
            for each in reply.completions:
                kept = each if samples else _unsampled(each, prompt.text * params.echo)
                done.append(replace(kept, index=first + each.index))
        size = sum(prompt.size for prompt in prompts)
        yield replace(reply, finished=done[0], others=done[1:], prompt_tokens=size)


def _unsampled(finished: Finished, echo: str) -> Finished:
    return replace(finished, text=echo, tokens=0, reason="length", logprobs=finished.logprobs[:-1])
