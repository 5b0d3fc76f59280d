"""What the native routes read from the request at hand, and add to every reply."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from bottle import request

from sessions.config.settings import Settings
from sessions.conversation.records import ConversationId
from sessions.conversation.store.idempotency import IdempotencyKey
from sessions.errors import InvalidRequest
from sessions.hashing import digest
from sessions.validation import Fields
from sessions.web.http.context import current_request
from sessions.web.http.json_body import read_json
from sessions.web.http.streaming import json_reply

F = TypeVar("F", bound=Fields)

_LONGEST_KEY = 256


def conversation_id(uuid: str | int) -> ConversationId:
    return ConversationId(uuid, current_request().owner)


def read(kind: type[F], settings: Settings) -> F:
    """The body, or of a GET the query string."""
    return kind.parse(_query_string() if request.method == "GET" else read_json(settings), settings)


def read_change(kind: type[F], settings: Settings) -> tuple[F, IdempotencyKey | None]:
    given = read_json(settings)
    path = request.url_args
    return kind.parse(given, settings), idempotency_key([path, given] if path else given)


def idempotency_key(asked: object) -> IdempotencyKey | None:
    key = request.environ.get("HTTP_IDEMPOTENCY_KEY")
    if key is None:
        return None
    if not 0 < len(key) <= _LONGEST_KEY:
        raise InvalidRequest(f"Idempotency-Key should have 1 to {_LONGEST_KEY} characters.")
    # The same fields in another order or spacing are the same request.
    return IdempotencyKey(
        key, digest(request.method, request.route.name, json.dumps(asked, sort_keys=True))
    )


def with_ignored(body: Fields, result: Mapping[str, Any]) -> dict[str, Any]:
    return {**result, "ignored": ignored} if (ignored := body.ignored()) else dict(result)


def reply_to(body: Fields, result: Mapping[str, Any]) -> bytes:
    return json_reply(with_ignored(body, result))


def _query_string() -> dict[str, str]:
    try:
        text = request.query_string.encode("latin-1").decode()
        pairs = parse_qsl(text, keep_blank_values=True, errors="strict")
        return {name: value for name, value in pairs if value or name in ("query", "lora")}
    except UnicodeError:
        raise InvalidRequest("The query string is not UTF-8.") from None
