"""The OpenAI API's routes that generate: completions, chat completions and responses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from sessions.conversation.prompt.context_window import Prompt
from sessions.conversation.records import Reply
from sessions.conversation.responses import ResponseRequest
from sessions.conversation.runner import ReplyPlan, ReplyRunner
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
from sessions.web.http.routing import Route, runner_of
from sessions.web.http.streaming import disconnect_check, json_chunks, json_reply, send_reply


class OpenAIRoutes:
    """The routes under /v1, except the list of models."""

    def __init__(self, service: Service) -> None:
        self._models = service.models
        self._responses = service.responses
        self.routes = [
            Route("POST", "/v1/completions", self.complete),
            Route("POST", "/v1/chat/completions", self.chat),
            Route("POST", "/v1/responses", self.respond),
            Route("GET", "/v1/responses/{id}", self.retrieve),
            Route("DELETE", "/v1/responses/{id}", self.delete),
        ]

    def complete(self, body: TextCompletionBody) -> Iterator[bytes]:
        """OpenAI: complete texts or token ids."""
        runner, model, params = self._resolve(body)
        prompts = [
            runner.prompts.for_text(each, add_bos=runner.model.tokenizer.wants_bos)
            if isinstance(each, str)
            else runner.prompts.for_tokens(each)
            for each in body.prompt
        ]
        plan = ReplyPlan(prompts, params, CacheOwner(current_request().owner))
        if body.max_length == 0:
            plan = replace(plan, commit=partial(_without_sampled_tokens, prompts, params))
        events = runner.run_stateless(plan, disconnect_check())
        return send_reply(events, TextFormatter(body, model, prompts, runner.model.tokenizer))

    def chat(self, body: ChatCompletionBody) -> Iterator[bytes]:
        """OpenAI: reply to messages without storing them."""
        runner, model, params = self._resolve(body)
        messages = [each.message() for each in body.messages]
        chat = runner.prompts.for_messages(
            runner.format,
            messages,
            body.tool_options(),
            params,
            continues=body.continue_final_message,
        )
        plan = ReplyPlan(chat, params, CacheOwner(current_request().owner))
        events = runner.run_stateless(plan, disconnect_check())
        return send_reply(events, ChatFormatter(body, model, params, runner.model.tokenizer))

    def respond(self, body: ResponseBody) -> Iterator[bytes]:
        """OpenAI: create a response, which may continue a stored one."""
        runner, model, params = self._resolve(body)
        formatter = ResponseFormatter(body, model, params, runner.model.tokenizer)
        request = ResponseRequest(
            id=formatter.id,
            owner=current_request().owner,
            runner=runner,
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

    def _resolve(self, body: OpenAIBody) -> tuple[ReplyRunner, str, SamplingParams]:
        """The runner, the name of the model or adapter that answers, and the parameters."""
        model, adapter = self._models.for_compatible_api(body.model)
        runner = runner_of(model)
        given = adapter.overridden_by(body.sampling_params().replace(model=model.name))
        params = runner.params.resolve(given, defaults=OPENAI.defaults)
        return runner, model.name_with(given.lora), params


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
