"""Declaring routes, and calling a route's handler with what its signature asks for."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl

from bottle import request

from sessions.config.settings import Settings
from sessions.errors import InvalidRequest
from sessions.hashing import digest
from sessions.models.model import Model
from sessions.params.validation import Fields
from sessions.records import ConversationId
from sessions.reply.generate import ReplyRunner
from sessions.store.idempotency import IdempotencyKey
from sessions.web.http.context import current_request
from sessions.web.http.json_body import read_json
from sessions.web.http.streaming import disconnect_check, json_reply, present

_LONGEST_KEY = 256


@dataclass(frozen=True)
class Route:
    """An HTTP route. Its handler's signature drives both the parsing and the OpenAPI document.

    The handler takes the path's parameters by name. It may also take `body`, annotated with the
    model of the JSON body (or of the query string), and `idempotency_key`. Its docstring is
    the route's summary.
    """

    method: str
    path: str
    handler: Callable[..., Any]
    slashes: bool = False
    """The path ends in a parameter that may contain unescaped slashes."""

    @property
    def reads_query_string(self) -> bool:
        """A DELETE has its fields there too, if it has any."""
        has_fields = self.body_type not in (None, Fields)
        return self.method == "GET" or (self.method == "DELETE" and has_fields)

    @cached_property
    def body_type(self) -> type[Fields] | None:
        return inspect.get_annotations(self.handler).get("body")

    @cached_property
    def takes_idempotency_key(self) -> bool:
        return "idempotency_key" in inspect.get_annotations(self.handler)

    def dispatch(self, settings: Settings, path_parameters: dict[str, str]) -> Any:
        """Parse the current request and call the handler."""
        arguments: dict[str, object] = dict(path_parameters)
        # Idempotency records store a digest of `content`, so its shape must not change.
        content: object = path_parameters.get("uuid")
        if self.body_type:
            body = _query_string() if self.reads_query_string else read_json(settings)
            arguments["body"] = self.body_type.parse(body, settings)
            content = [path_parameters, body] if path_parameters else body
        if self.takes_idempotency_key:
            arguments["idempotency_key"] = self._idempotency_key(content)
        return self.handler(**arguments)

    def _idempotency_key(self, content: object) -> IdempotencyKey | None:
        key = request.environ.get("HTTP_IDEMPOTENCY_KEY")
        if key is None:
            return None
        if not 0 < len(key) <= _LONGEST_KEY:
            raise InvalidRequest(f"Idempotency-Key should have 1 to {_LONGEST_KEY} characters.")
        # The same fields in another order or with other spacing are the same request.
        canonical = json.dumps(content, sort_keys=True)
        return IdempotencyKey(key, digest(self.method, self.path, canonical))


def conversation_id(uuid: str | int) -> ConversationId:
    """The conversation with this uuid that belongs to the caller's API key."""
    return ConversationId(uuid, current_request().owner)


def runner_of(model: Model) -> ReplyRunner:
    """The model's runner. If the model has never been loaded, the request waits for that."""
    return model.require_runner(disconnect_check())


def with_ignored(body: Fields, result: Mapping[str, Any]) -> dict[str, Any]:
    """Add the names of the body's unknown fields, so that a typing error gets noticed."""
    if not (ignored := body.ignored()):
        return dict(result)
    return {**result, "ignored": ignored, **present(did_you_mean=body.suggestions())}


def reply_to(body: Fields, result: Mapping[str, Any]) -> bytes:
    return json_reply(with_ignored(body, result))


def _query_string() -> dict[str, str]:
    try:
        text = request.query_string.encode("latin-1").decode()
        pairs = parse_qsl(text, keep_blank_values=True, errors="strict")
        return {name: value for name, value in pairs if value or name in ("query", "lora")}
    except UnicodeError:
        raise InvalidRequest("The query string is not UTF-8.") from None
