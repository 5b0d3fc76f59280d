"""The OpenAI API's routes that generate: completions, chat completions and responses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from sessions.conversation.prompt.context_window import Prompt
from sessions.conversation.records import Reply
from sessions.conversation.responses import ResponseRequest
from sessions.conversation.runner import ReplyPlan
from sessions.engine.base import CacheOwner
from sessions.sampling_params import SamplingParams
from sessions.service import Service
from sessions.web.api.openai.completion_bodies import (
    ChatCompletionBody,
    OpenAIBody,
    TextCompletionBody,
)
from sessions.web.api.openai.completion_formatters import ChatFormatter, TextFormatter
from sessions.web.api.openai.response_body import ResponseBody, RetrieveQuery
from sessions.web.api.openai.response_formatter import ResponseFormatter, from_stored
from sessions.web.api.profiles import OPENAI
from sessions.web.http.context import current_request
from sessions.web.http.routing import Route
from sessions.web.http.streaming import disconnect_check, json_chunks, json_reply, send_reply


class OpenAIRoutes:
    """The routes under /v1, except the list of models."""

    def __init__(self, service: Service) -> None:
        self._runner = service.runner
        self._responses = service.responses
        self._format = service.conversations.format
        self._tokenizer = service.runner.model.tokenizer
        self.routes = [
            Route("POST", "/v1/completions", self.complete),
            Route("POST", "/v1/chat/completions", self.chat),
            Route("POST", "/v1/responses", self.respond),
            Route("GET", "/v1/responses/{id}", self.retrieve),
            Route("DELETE", "/v1/responses/{id}", self.delete),
        ]

    def complete(self, body: TextCompletionBody) -> Iterator[bytes]:
        """OpenAI: complete texts or token ids."""
        model, params = self._resolve(body)
        prompts = [
            self._runner.prompts.for_text(each, add_bos=self._tokenizer.wants_bos)
            if isinstance(each, str)
            else self._runner.prompts.for_tokens(each)
            for each in body.prompt
        ]
        plan = ReplyPlan(prompts, params, CacheOwner(current_request().owner))
        if body.max_length == 0:
            plan = replace(plan, commit=partial(_without_sampled_tokens, prompts, params))
        events = self._runner.run_stateless(plan, disconnect_check())
        return send_reply(events, TextFormatter(body, model, prompts, self._tokenizer))

    def chat(self, body: ChatCompletionBody) -> Iterator[bytes]:
        """OpenAI: reply to messages without storing them."""
        model, params = self._resolve(body)
        messages = [each.message() for each in body.messages]
        chat = self._runner.prompts.for_messages(
            self._format,
            messages,
            body.tool_options(),
            params,
            continues=body.continue_final_message,
        )
        plan = ReplyPlan(chat, params, CacheOwner(current_request().owner))
        events = self._runner.run_stateless(plan, disconnect_check())
        return send_reply(events, ChatFormatter(body, model, params, self._tokenizer))

    def respond(self, body: ResponseBody) -> Iterator[bytes]:
        """OpenAI: create a response, which may continue a stored one."""
        model, params = self._resolve(body)
        formatter = ResponseFormatter(body, model, params, self._tokenizer)
        request = ResponseRequest(
            id=formatter.id,
            owner=current_request().owner,
            previous=body.previous_response_id or None,
            instructions=body.instructions or "",
            input=body.messages(),
            params=params,
            tool_options=body.tool_options(),
            truncate=body.truncation == "auto",
            store=body.store,
            describe=formatter.stored,
        )
        events = self._responses.respond(request, disconnect_check())
        return send_reply(events, formatter, stream=params.stream)

    def retrieve(self, id: str, body: RetrieveQuery) -> Iterator[bytes]:
        """OpenAI: get a stored response."""
        return json_chunks(from_stored(self._responses.get(current_request().owner, id)))

    def delete(self, id: str) -> bytes:
        """OpenAI: delete a stored response."""
        self._responses.delete(current_request().owner, id)
        return json_reply({"id": id, "object": "response", "deleted": True})

    def _resolve(self, body: OpenAIBody) -> tuple[str, SamplingParams]:
        """The name of the model or adapter that answers, and the sampling parameters."""
        given = self._runner.params.adapter_named(body.model).overridden_by(body.sampling_params())
        params = self._runner.params.resolve(given, defaults=OPENAI.defaults)
        return given.lora or self._runner.model_name, params


def _without_sampled_tokens(
    prompts: Sequence[Prompt], params: SamplingParams, reply: Reply
) -> Reply:
    """For `max_tokens: 0`, which only scores the prompt. The engine always samples one token."""
    first, *others = (
        replace(
            completion,
            text=prompts[completion.index // params.n].text if params.echo else "",
            tokens=0,
            reason="length",
            logprobs=completion.logprobs[:-1],
        )
        for completion in reply.completions
    )
    return replace(reply, finished=first, others=others)
