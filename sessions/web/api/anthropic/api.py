"""Anthropic's Messages API: its routes, and the shape of its errors."""

from collections.abc import Iterator

from sessions.caller import Caller
from sessions.errors import ContextExceeded, SessionsError
from sessions.service import Service
from sessions.web.api.anthropic.body import MessagesBody
from sessions.web.api.anthropic.formatter import MessageFormatter
from sessions.web.api.openai.defaults import api_defaults
from sessions.web.http.api import Api
from sessions.web.http.errors import status_of, typed_error
from sessions.web.http.routing import Route
from sessions.web.http.streaming import json_reply, send_reply

_ERROR_TYPES = {413: "request_too_large", 503: "overloaded_error"}


class MessageRoutes:
    def __init__(self, service: Service) -> None:
        self._service, self._answering = service, service.answering
        self._defaults = api_defaults(service.settings)
        self.routes = [
            Route("POST", "/v1/messages", self.create),
            Route("POST", "/v1/messages/count_tokens", self.count_tokens),
        ]

    def create(self, body: MessagesBody, caller: Caller) -> Iterator[bytes]:
        """Anthropic: reply to messages without storing them."""
        choice = self._answering.choose(body.model, caller.owner)
        events = self._service.stateless.reply(choice, body, self._defaults, caller)
        return send_reply(events, MessageFormatter(body, choice.name_for(body)), stream=body.stream)

    def count_tokens(self, body: MessagesBody, caller: Caller) -> bytes:
        """Anthropic: count the tokens of the prompt that these messages make."""
        choice, cancellation = (
            self._answering.choose(body.model, caller.owner),
            caller.cancellation(),
        )
        profile = self._service.pool.profile(choice.model, cancellation)
        requested = choice.under(body.sampling_params())
        params = profile.params.resolve(requested, defaults=self._defaults)
        chat = body.to_prompt(profile, params)
        try:
            prompt = self._answering.prompt(profile, chat, params, choice.bot, cancellation).prompt
        except ContextExceeded as error:
            return json_reply({"input_tokens": error.details["prompt_tokens"]})
        return json_reply({"input_tokens": prompt.size})


def _error(error: SessionsError) -> dict[str, object]:
    status, message = status_of(error), str(error)
    kind = _ERROR_TYPES.get(status, typed_error(error)["type"] if status < 500 else "api_error")
    if isinstance(error, ContextExceeded):  # On this wording, clients shorten their history.
        sizes = "{prompt_tokens} tokens > {context_length} maximum".format_map(error.details)
        message = f"prompt is too long: {sizes}. {message}"
    return {"type": kind, "message": message}


ANTHROPIC = Api(
    route_groups=(MessageRoutes,),
    paths=("/v1/messages", "/v1/messages/"),
    field_names={"json_schema": "output_config.format"},
    nested_error=_error,
    beside_error={"type": "error"},
)
