"""/v1/responses: a response on its own, in a chain, or as a turn of a conversation."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from sessions.caller import Caller
from sessions.conversation.responses import stored_items
from sessions.conversation.responses.chains import ResponseRequest
from sessions.conversation.responses.items import joined
from sessions.conversation.turn_prompts import Query
from sessions.conversation.turns import Turn
from sessions.errors import InvalidRequest
from sessions.models.model import Model
from sessions.models.names import Choice
from sessions.records import ConversationId, Message
from sessions.reply.events import Replayed, ReplyEvents
from sessions.service import Service
from sessions.web.api.openai.defaults import api_defaults
from sessions.web.api.openai.response_body import ResponseBody, RetrieveQuery
from sessions.web.api.openai.response_formatter import ResponseFormatter, from_stored
from sessions.web.http.routing import KeyedCaller, Route
from sessions.web.http.streaming import json_chunks, json_reply, send_reply


class ResponseRoutes:
    """The routes under /v1/responses."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._store = service.store
        self._models = service.models
        self._responses = service.responses
        self._defaults = api_defaults(service.settings)
        self.routes = [
            Route("POST", "/v1/responses", self.respond),
            Route("GET", "/v1/responses/{id}", self.retrieve),
            Route("DELETE", "/v1/responses/{id}", self.delete),
        ]

    def respond(self, body: ResponseBody, caller: KeyedCaller) -> Iterator[bytes]:
        """OpenAI: create a response, which may continue a stored one or a conversation."""
        limit = self._service.settings.max_body_bytes
        messages = joined(stored_items.resolve(self._store, caller.owner, body.input, limit))
        if not body.is_stored:
            caller = replace(caller, idempotency_key=None)
        if body.conversation is not None:
            return self._turn(caller.conversation(body.conversation), body, messages, caller)
        if not (messages or body.previous_response_id):
            raise InvalidRequest("input is required.", field="input")
        choice = self._service.answering.choose(body.model, caller.owner)
        formatter = ResponseFormatter(body, choice.name_for(body))
        request = ResponseRequest(
            writer=formatter,
            model=choice.model,
            bot=choice.bot,
            previous=body.previous_response_id or None,
            instructions=body.instructions or "",
            input=messages,
            params=choice.under(body.sampling_params()),
            defaults=self._defaults,
            tool_options=body.tool_options(),
            truncate=body.truncation == "auto",
            store=body.is_stored,
        )
        events = self._responses.respond(request, caller)
        return self._send(events, body, choice.model, caller, formatter)

    def retrieve(self, id: str, body: RetrieveQuery, caller: Caller) -> Iterator[bytes]:
        """OpenAI: get a stored response."""
        return json_chunks(from_stored(self._responses.get(caller, id)))

    def delete(self, id: str, caller: Caller) -> bytes:
        """OpenAI: delete a stored response."""
        self._responses.delete(caller, id)
        return json_reply({"id": id, "object": "response", "deleted": True})

    def _turn(
        self, id: ConversationId, body: ResponseBody, messages: list[Message], caller: Caller
    ) -> Iterator[bytes]:
        """Translate the request into a native turn."""
        conversation = self._store.conversation(id)
        choice = self._service.answering.choose(body.model, caller.owner)
        if (bot := choice.bot) and bot.key != (conversation.bot and conversation.bot.key):
            problem = f"is no room of the bot {bot.name!r}. PUT /prompt with `bot` makes one."
            raise InvalidRequest.about("conversation", problem)
        if not self._models.find(body.model):
            choice = Choice(self._models.for_turn("", conversation))
        # The last two decide the format of the reply, so no stored setting may change them.
        requested = choice.under(body.sampling_params()).replace(
            model=choice.model.name, stream=body.stream, reasoning="separate"
        )
        adapter = requested.given().get("lora", conversation.in_force.settings.get("lora", ""))
        formatter = ResponseFormatter(body, bot.name if bot else choice.model.name_with(adapter))
        has_query = bool(messages) and messages[-1].role == "user"
        query = Query(
            messages[-1] if has_query else None,
            earlier=messages[:-1] if has_query else messages,
            instructions=body.instructions or "",
            tool_options=body.tool_options(),
        )
        turn = Turn(
            id, query, requested, defaults=self._defaults, store=body.is_stored, response=formatter
        )
        events = self._service.turns.chat(turn, caller)
        return self._send(events, body, choice.model, caller, formatter)

    def _send(
        self,
        events: ReplyEvents,
        body: ResponseBody,
        model: Model,
        caller: Caller,
        formatter: ResponseFormatter,
    ) -> Iterator[bytes]:
        return send_reply(
            self._as_response(events, model, caller, formatter),
            formatter,
            stream=body.stream,
            outlives_client=caller.idempotency_key is not None,
        )

    def _as_response(
        self, events: ReplyEvents, model: Model, caller: Caller, formatter: ResponseFormatter
    ) -> ReplyEvents:
        """A retry gets the ids of the first try, and an error names this API's field."""
        with closing(events):
            try:
                for event in events:
                    if isinstance(event, Replayed):
                        stored = self._store.find_message(caller.owner, event.reply.reply_id or 0)
                        profile = self._service.pool.profile(model, caller.cancellation())
                        formatter.repeat(stored and stored.response, profile.info.tokenizer)
                    yield event
            except InvalidRequest as error:
                raise error.renamed("input") if error.field == "query" else error from None
