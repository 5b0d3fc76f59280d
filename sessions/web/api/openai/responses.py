"""/v1/responses: a response on its own, in a chain, or as a turn of a conversation."""

from collections.abc import Iterator
from contextlib import closing

from sessions.conversation.responses import stored_items
from sessions.conversation.responses.chains import ResponseRequest
from sessions.conversation.responses.items import joined
from sessions.conversation.turns import TurnOptions
from sessions.errors import InvalidRequest
from sessions.prompt.builder import Query
from sessions.records import ConversationId, Json, Message, Reply
from sessions.reply.events import ReplyEvents, Started
from sessions.service import Service
from sessions.store.idempotency import IdempotencyKey
from sessions.web.api.openai.choosing import api_defaults, choose, choose_for_turn
from sessions.web.api.openai.response_body import ResponseBody, RetrieveQuery
from sessions.web.api.openai.response_formatter import ResponseFormatter, from_stored
from sessions.web.http.context import current_request
from sessions.web.http.routing import Route, conversation_id
from sessions.web.http.streaming import disconnect_check, json_chunks, json_reply, send_reply


class ResponseRoutes:
    """The routes under /v1/responses."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._store = service.store
        self._responses = service.responses
        self.routes = [
            Route("POST", "/v1/responses", self.respond),
            Route("GET", "/v1/responses/{id}", self.retrieve),
            Route("DELETE", "/v1/responses/{id}", self.delete),
        ]

    def respond(
        self, body: ResponseBody, idempotency_key: IdempotencyKey | None
    ) -> Iterator[bytes]:
        """OpenAI: create a response, which may continue a stored one or a conversation."""
        owner = current_request().owner
        limit = self._service.settings.max_body_bytes
        messages = joined(stored_items.resolve(self._store, owner, body.input, limit))
        if body.conversation is not None:
            key = idempotency_key if body.store else None
            return self._turn(conversation_id(body.conversation), body, messages, key)
        if not (messages or body.previous_response_id):
            raise InvalidRequest("input is required.", field="input")
        runner, model, params = choose(self._service, body)
        formatter = ResponseFormatter(body, model, params, runner.model.tokenizer)
        request = ResponseRequest(
            id=formatter.id,
            owner=owner,
            runner=runner,
            previous=body.previous_response_id or None,
            instructions=body.instructions or "",
            input=messages,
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

    def _turn(
        self,
        id: ConversationId,
        body: ResponseBody,
        messages: list[Message],
        idempotency_key: IdempotencyKey | None,
    ) -> Iterator[bytes]:
        """Translate the request into a native turn."""
        service = self._service
        choice, requested = choose_for_turn(service, body, self._store.conversation(id))
        runner, model, params = choice
        formatter = ResponseFormatter(body, model, params, runner.model.tokenizer)
        has_query = bool(messages) and messages[-1].role == "user"
        query = Query(
            messages[-1] if has_query else None,
            earlier=messages[:-1] if has_query else messages,
            instructions=body.instructions or "",
            tool_options=body.tool_options(),
        )

        def response(reply: Reply) -> Json:
            return {"id": formatter.id, "window_start": None, "body": formatter.stored(reply)}

        options = TurnOptions(api_defaults(runner, service.settings), body.store, response)
        events = service.turns.chat(
            id, query, requested, disconnect_check(), idempotency_key, options
        )
        return send_reply(
            self._as_response(events, id.owner, formatter),
            formatter,
            stream=params.stream,
            outlives_client=idempotency_key is not None,
        )

    def _as_response(
        self, events: ReplyEvents, owner: str, formatter: ResponseFormatter
    ) -> ReplyEvents:
        """A retry gets the ids of the first try, and an error names this API's field."""
        with closing(events):
            try:
                for event in events:
                    if isinstance(event, Started) and event.replayed_id:
                        stored = self._store.find_message(owner, event.replayed_id)
                        if stored and stored.response:
                            formatter.repeat(stored.response)
                    yield event
            except InvalidRequest as error:
                raise error.renamed("input") if error.field == "query" else error from None
