"""The native routes."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any
from urllib.parse import parse_qsl
from uuid import uuid4

from bottle import request, response

from sessions.backends.base import digest
from sessions.conversation.receipts import Once
from sessions.conversation.records import Address, Conversation, Message, Reply
from sessions.errors import Busy, InvalidRequest, UnknownConversation
from sessions.service import Service
from sessions.validation import Fields
from sessions.web.body import read_json
from sessions.web.metrics import Metrics
from sessions.web.openapi import Route, document
from sessions.web.requests import (
    LONGEST_PAGE,
    ChatBody,
    CompleteBody,
    Page,
    PreviewBody,
    PromptBody,
)
from sessions.web.responses import answer, client_watch, error_reply, json_reply
from sessions.web.visits import visit

_LONGEST_KEY = 256
_HANG_SECONDS = 300


class NativeRoutes:
    def __init__(self, service: Service, metrics: Metrics) -> None:
        self._service, self._metrics = service, metrics
        self._settings = service.settings
        self._conversations = service.conversations
        self.routes = [
            Route("PUT", "/prompt", self.put_prompt, PromptBody, changes=True),
            Route("POST", "/chat", self.chat, ChatBody, changes=True),
            Route("POST", "/complete", self.complete, CompleteBody),
            Route("GET", "/health", self.health),
            Route("GET", "/metrics", self.metrics),
            Route("GET", "/openapi.json", self.openapi),
            Route("GET", "/templates", self.templates),
            Route("GET", "/sessions", self.sessions, Page),
            Route("GET", "/sessions/{uuid}", self.session),
            Route("DELETE", "/sessions/{uuid}", self.delete, changes=True),
            Route("GET", "/sessions/{uuid}/messages", self.messages, Page),
            Route("GET", "/sessions/{uuid}/prompt", self.preview, PreviewBody),
            Route("POST", "/sessions/{uuid}/prompt", self.preview, PreviewBody),
        ]

    def put_prompt(self) -> bytes:
        """Create, replace or resume a conversation."""
        given = read_json(self._settings)
        body, once = PromptBody.parse(given, self._settings), _once(given)
        address = _address(str(uuid4()) if body.uuid is None else body.uuid)
        put = self._conversations.put(address, body.setup(), client_watch(), once)
        return _reply(body, {"message": "Prompt set", **put._asdict()})

    def chat(self) -> Iterator[bytes]:
        """Add a turn to a conversation."""
        given = read_json(self._settings)
        body, once = ChatBody.parse(given, self._settings), _once(given)

        def describe(reply: Reply) -> Mapping[str, object]:
            turn = {k: getattr(reply, k) for k in ("dropped_messages", "query_id", "reply_id")}
            return {"uuid": body.uuid, **_generated(reply), **turn, **_ignored(body)}

        def fail(error: Exception) -> bytes:
            reply = error_reply(error)
            if self._settings.legacy and isinstance(error, UnknownConversation):
                response.status = 200
            return reply

        address, fields = _address(body.uuid), body.given()
        events = self._conversations.chat(address, body.asked(), fields, client_watch(), once)
        return answer(events, describe, stream=bool(body.stream), fail=fail, detached=bool(once))

    def complete(self) -> Iterator[bytes]:
        """Continue raw text, and store nothing."""
        body = CompleteBody.parse(read_json(self._settings), self._settings)
        events = self._conversations.complete(
            body.query,
            body.given(),
            client_watch(),
            add_bos=body.add_bos,
            encode_special=body.encode_special,
            owner=visit().owner,
        )
        return answer(
            events, lambda reply: _generated(reply) | _ignored(body), stream=bool(body.stream)
        )

    def health(self) -> bytes:
        """200 once the model can generate. It needs no key."""
        engine = self._service.engine
        if not engine.accepting:
            raise Busy("The service is stopping.")
        if engine.is_stuck(_HANG_SECONDS):
            raise Busy("The model hangs. Restart the service.")
        model = {"model": self._conversations.model_name, "type": engine.model.kind}
        return json_reply({"status": "ok", **model, "context_length": engine.model.context})

    def metrics(self) -> bytes:
        """Counters for Prometheus."""
        response.content_type = "text/plain; version=0.0.4; charset=utf-8"
        return self._metrics.text()

    def openapi(self) -> bytes:
        """This document."""
        return json_reply(document(self.routes))

    def templates(self) -> bytes:
        """The named formats."""
        named = self._service.templates.named
        return json_reply({"templates": [{"name": n, **asdict(named[n])} for n in sorted(named)]})

    def sessions(self) -> bytes:
        """The conversations, last used first."""
        page = Page.parse(_query_string(), self._settings)
        cursor = _cursor(page, r"([\dT:.Z-]+)_(\d{1,18})")
        before = (cursor[1], int(cursor[2])) if cursor else None
        found = self._service.store.recent(visit().owner, page.limit + 1, before)
        shown = found[: page.limit]
        following = f"{shown[-1].updated}_{shown[-1].id}" if found[page.limit :] else None
        return _reply(page, {"sessions": [_summary(each) for each in shown], "next": following})

    def session(self, uuid: str) -> bytes:
        """A conversation with its newest messages."""
        with self._service.store.history(_address(uuid)) as history:
            messages = history.system + history.last(LONGEST_PAGE)
        conversation = history.conversation
        affixes = conversation.format.affixes
        return json_reply(
            _summary(conversation)
            | (asdict(affixes) if affixes else {})
            | {"settings": conversation.settings, "overflow": conversation.overflow}
            | {"messages": [_message(message) for message in messages]}
        )

    def delete(self, uuid: str) -> bytes:
        """Remove a conversation and its cached state."""
        self._conversations.delete(_address(uuid), _once(uuid))
        return json_reply({"uuid": uuid, "deleted": True})

    def messages(self, uuid: str) -> bytes:
        """A conversation's messages, oldest first."""
        page = Page.parse(_query_string(), self._settings)
        cursor = _cursor(page, r"-?\d{1,18}")
        with self._service.store.history(_address(uuid)) as history:
            found = history.page(int(cursor[0]) if cursor else None, page.limit + 1)
        following = str(found.pop().position) if found[page.limit :] else None
        return _reply(page, {"messages": [_message(each) for each in found], "next": following})

    def preview(self, uuid: str) -> bytes:
        """The prompt that /chat would send."""
        given = read_json(self._settings) if request.method == "POST" else _query_string()
        body = PreviewBody.parse(given, self._settings)
        plan = self._conversations.preview(_address(uuid), body.asked(), body.given())
        prompt = {"text": plan.prompt.text, "tokens": plan.prompt.tokens}
        return _reply(body, {**prompt, "dropped_messages": plan.dropped_messages})


def _generated(reply: Reply) -> dict[str, object]:
    finished = reply.finished
    return {
        "text": finished.text,
        "tokens": finished.tokens,
        "ctx": reply.prompt_tokens + finished.tokens,
        "rate": round(finished.tokens / finished.seconds, 2),
        "model": reply.model,
        "type": reply.kind,
        "finish_reason": finished.reason,
        "stop_text": finished.stop_text,
        "prompt_tokens": reply.prompt_tokens,
        "cached_tokens": finished.cached_tokens,
    }


def _address(uuid: str | int) -> Address:
    return Address(uuid, visit().owner)


def _once(asked: object) -> Once | None:
    key = request.environ.get("HTTP_IDEMPOTENCY_KEY")
    if key is None:
        return None
    if not 0 < len(key) <= _LONGEST_KEY:
        raise InvalidRequest(f"Idempotency-Key should have 1 to {_LONGEST_KEY} characters.")
    # The same fields in another order or spacing are the same request.
    return Once(key, digest(request.method, request.route.name, json.dumps(asked, sort_keys=True)))


def _query_string() -> dict[str, str]:
    try:
        text = request.query_string.encode("latin-1").decode()
        pairs = parse_qsl(text, keep_blank_values=True, errors="strict")
        return {name: value for name, value in pairs if value or name in ("query", "lora")}
    except UnicodeError:
        raise InvalidRequest("The query string is not UTF-8.") from None


def _cursor(page: Page, pattern: str) -> re.Match[str] | None:
    cursor = re.fullmatch(pattern, page.cursor, re.ASCII)
    if page.cursor and not cursor:
        raise InvalidRequest("cursor should be the `next` of an earlier page.", field="cursor")
    return cursor


def _ignored(body: Fields) -> dict[str, object]:
    return {"ignored": ignored} if (ignored := body.ignored()) else {}


def _reply(body: Fields, result: dict[str, object]) -> bytes:
    return json_reply(result | _ignored(body))


def _summary(conversation: Conversation) -> dict[str, Any]:
    return {
        "uuid": conversation.uuid,
        "template": conversation.format.template,
        "created": conversation.created,
        "updated": conversation.updated,
        "message_count": conversation.message_count,
    }


def _message(message: Message) -> dict[str, object]:
    names = ("id", "role", "content", "name", "metadata", "created")
    return {name: value for name in names if (value := getattr(message, name)) is not None}
