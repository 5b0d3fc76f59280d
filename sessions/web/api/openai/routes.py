"""The OpenAI API's routes that store nothing: completions and chat completions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from sessions.engine.base import CacheOwner
from sessions.params.sampling import SamplingParams
from sessions.prompt.context_window import Prompt
from sessions.records import Reply
from sessions.reply.generate import ReplyPlan
from sessions.service import Service
from sessions.web.api.openai.choosing import choose
from sessions.web.api.openai.completion_bodies import (
    ChatCompletionBody,
    TextCompletionBody,
)
from sessions.web.api.openai.completion_formatters import ChatFormatter, TextFormatter
from sessions.web.http.context import current_request
from sessions.web.http.routing import Route
from sessions.web.http.streaming import disconnect_check, send_reply


class OpenAIRoutes:
    """/v1/completions and /v1/chat/completions."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes = [
            Route("POST", "/v1/completions", self.complete),
            Route("POST", "/v1/chat/completions", self.chat),
        ]

    def complete(self, body: TextCompletionBody) -> Iterator[bytes]:
        """OpenAI: complete texts or token ids."""
        runner, model, params = choose(self._service, body)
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
        runner, model, params = choose(self._service, body)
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
