"""Declaring routes, and calling a route's handler with what its signature asks for."""

import inspect
import json
import select
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any
from urllib.parse import parse_qsl

from bottle import request

from sessions.caller import Caller, IdempotencyKey
from sessions.config.settings import Settings
from sessions.engine.cancellation import DisconnectCheck
from sessions.errors import InvalidRequest
from sessions.hashing import digest
from sessions.params.validation import Fields
from sessions.schemas.pictures import within_request_limits
from sessions.web.http.json_body import read_json

_LONGEST_KEY = 256
_MAY_BE_EMPTY = ("query", "lora", "if_last", "if_updated", "if_version")

KeyedCaller = Annotated[Caller, "Idempotency-Key"]
"""The annotation of `caller` on a route that takes that header."""


@dataclass(frozen=True)
class Route:
    """An HTTP route. Its handler's signature drives both the parsing and the OpenAPI document.

    The handler takes the path's parameters by name. It may also take `body`, annotated with the
    model of the JSON body (or of the query string), and `caller`. Its docstring is the
    route's summary.
    """

    method: str
    path: str
    handler: Callable[..., Any]
    slashes: bool = False
    """The path ends in a parameter that may contain unescaped slashes."""

    @property
    def reads_query_string(self) -> bool:
        """Whether that is the usual place of its fields."""
        return self.method in ("GET", "DELETE")

    @cached_property
    def body_type(self) -> type[Fields] | None:
        return inspect.get_annotations(self.handler).get("body")

    @cached_property
    def _caller_type(self) -> object:
        return inspect.get_annotations(self.handler).get("caller")

    @property
    def takes_idempotency_key(self) -> bool:
        return self._caller_type is KeyedCaller

    def dispatch(
        self,
        settings: Settings,
        owner: str,
        path_parameters: dict[str, str],
        *,
        takes_pictures: bool,
    ) -> Any:
        """Parse the current request and call the handler."""
        arguments: dict[str, object] = dict(path_parameters)
        body: dict[str, Any] = {}
        if self.body_type:
            body = _query_string()
            if not self.reads_query_string:  # `?resume=true` must count, but no cache buster.
                body = {name: value for name, value in body.items() if self.body_type.has(name)}
            if self.method != "GET":
                body |= read_json(settings, takes_pictures=takes_pictures)
            with within_request_limits():
                arguments["body"] = self.body_type.parse(body, settings)
        if self._caller_type:
            is_keyed = self.takes_idempotency_key
            key = self._idempotency_key(path_parameters, body) if is_keyed else None
            arguments["caller"] = Caller(owner, _disconnect_check(), key)
        return self.handler(**arguments)

    def _idempotency_key(self, path: dict[str, str], body: dict[str, Any]) -> IdempotencyKey | None:
        key = request.environ.get("HTTP_IDEMPOTENCY_KEY")
        if key is None:
            return None
        if not 0 < len(key) <= _LONGEST_KEY:
            raise InvalidRequest(f"Idempotency-Key should have 1 to {_LONGEST_KEY} characters.")
        free = (self.body_type or Fields).may_differ_in_retry
        fixed = {name: value for name, value in body.items() if name.lower() not in free}
        whole = self._digest(path, body)
        return IdempotencyKey(key, whole if fixed == body else self._digest(path, fixed), whole)

    def _digest(self, path: dict[str, str], body: dict[str, Any]) -> str:
        """Idempotency records store this, so the shape of `content` must not change."""
        content: object = [path, body] if path else body
        if self.method == "DELETE" and list(path) == ["uuid"] and not body:
            content = path["uuid"]
        # The same fields in another order or with other spacing are the same request.
        return digest(self.method, self.path, json.dumps(content, sort_keys=True))


def _disconnect_check() -> DisconnectCheck:
    """A check of the current request's connection, which needs no write to notice a close."""
    connection = request.environ["gunicorn.socket"]

    def is_disconnected() -> bool:
        poller = select.poll()  # Several threads call this, and a poller is not thread-safe.
        try:
            poller.register(connection, select.POLLRDHUP)
        except ValueError:  # We have closed the socket ourselves.
            return True
        return bool(poller.poll(0))

    return is_disconnected


def _query_string() -> dict[str, Any]:
    try:
        text = request.query_string.encode("latin-1").decode()
        pairs = parse_qsl(text, keep_blank_values=True, errors="strict")
        return {name: value for name, value in pairs if value or name in _MAY_BE_EMPTY}
    except UnicodeError:
        raise InvalidRequest("The query string is not UTF-8.") from None
