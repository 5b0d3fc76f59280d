"""The OpenAI API's routes that store nothing: completions and chat completions."""

from collections.abc import Iterator

from sessions.caller import Caller
from sessions.service import Service
from sessions.web.api.openai.completion_bodies import ChatCompletionBody, TextCompletionBody
from sessions.web.api.openai.completion_formatters import ChatFormatter, TextFormatter
from sessions.web.api.openai.defaults import api_defaults
from sessions.web.http.routing import Route
from sessions.web.http.streaming import send_reply


class CompletionRoutes:
    def __init__(self, service: Service) -> None:
        self._models = service.models
        self._answering = service.answering
        self._stateless = service.stateless
        self._defaults = api_defaults(service.settings)
        self.routes = [
            Route("POST", "/v1/completions", self.complete),
            Route("POST", "/v1/chat/completions", self.chat),
        ]

    def complete(self, body: TextCompletionBody, caller: Caller) -> Iterator[bytes]:
        """OpenAI: complete texts or token ids."""
        choice = self._models.choose(body.model)
        events = self._stateless.reply(choice, body, self._defaults, caller)
        return send_reply(events, TextFormatter(body, choice.name_for(body)))

    def chat(self, body: ChatCompletionBody, caller: Caller) -> Iterator[bytes]:
        """OpenAI: reply to messages without storing them."""
        choice = self._answering.choose(body.model, caller.owner)
        events = self._stateless.reply(choice, body, self._defaults, caller)
        return send_reply(events, ChatFormatter(body, choice.name_for(body)))
