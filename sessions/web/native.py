"""The native routes."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any
from urllib.parse import parse_qsl
from uuid import uuid4

from bottle import Bottle, request, response

from sessions.conversation.conversations import Reply
from sessions.conversation.records import Address, Conversation, Message
from sessions.errors import Busy, InvalidRequest, UnknownConversation
from sessions.service import Service
from sessions.validation import Fields
from sessions.web.body import read_json
from sessions.web.requests import (
    LONGEST_PAGE,
    ChatBody,
    CompleteBody,
    Page,
    PreviewBody,
    PromptBody,
)
from sessions.web.responses import answer, client_watch, error_reply, json_reply


class NativeRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._settings = service.settings
        self._conversations = service.conversations

    def add_to(self, app: Bottle) -> None:
        app.route("/prompt", "PUT", self.put_prompt)
        app.route("/chat", "POST", self.chat)
        app.route("/complete", "POST", self.complete)
        app.route("/health", "GET", self.health)
        app.route("/templates", "GET", self.templates)
        app.route("/sessions", "GET", self.sessions)
        app.route("/sessions/<uuid:text>", "GET", self.session)
        app.route("/sessions/<uuid:text>", "DELETE", self.delete)
        app.route("/sessions/<uuid:text>/messages", "GET", self.messages)
        app.route("/sessions/<uuid:text>/prompt", ["GET", "POST"], self.preview)

    def put_prompt(self) -> bytes:
        body = PromptBody.parse(read_json(self._settings), self._settings)
        address = Address(str(uuid4()) if body.uuid is None else body.uuid)
        created = self._conversations.put(address, body.setup(), client_watch())
        return _reply(body, {"message": "Prompt set", "uuid": address.uuid, "created": created})

    def chat(self) -> Iterator[bytes]:
        body = ChatBody.parse(read_json(self._settings), self._settings)

        def describe(reply: Reply) -> Mapping[str, object]:
            turn = {k: getattr(reply, k) for k in ("dropped_messages", "query_id", "reply_id")}
            return {"uuid": body.uuid, **self._generated(reply), **turn, **_ignored(body)}

        def fail(error: Exception) -> bytes:
            reply = error_reply(error)
            if self._settings.legacy and isinstance(error, UnknownConversation):
                response.status = 200
            return reply

        address, fields = Address(body.uuid), body.given()
        events = self._conversations.chat(address, body.asked(), fields, client_watch())
        return answer(events, describe, stream=bool(body.stream), fail=fail)

    def complete(self) -> Iterator[bytes]:
        body = CompleteBody.parse(read_json(self._settings), self._settings)
        events = self._conversations.complete(
            body.query,
            body.given(),
            client_watch(),
            add_bos=body.add_bos,
            encode_special=body.encode_special,
        )
        return answer(
            events, lambda reply: self._generated(reply) | _ignored(body), stream=bool(body.stream)
        )

    def health(self) -> bytes:
        engine = self._service.engine
        if not engine.accepting:
            raise Busy("The service is stopping.")
        return json_reply({"status": "ok", **self._model(), "context_length": engine.model.context})

    def templates(self) -> bytes:
        named = self._service.templates.named
        return json_reply({"templates": [{"name": n, **asdict(named[n])} for n in sorted(named)]})

    def sessions(self) -> bytes:
        page = Page.parse(_query_string(), self._settings)
        cursor = _cursor(page, r"([\dT:.Z-]+)_(\d{1,18})")
        before = (cursor[1], int(cursor[2])) if cursor else None
        found = self._service.store.recent(Address.owner, page.limit + 1, before)
        shown = found[: page.limit]
        following = f"{shown[-1].updated}_{shown[-1].id}" if found[page.limit :] else None
        return _reply(page, {"sessions": [_summary(each) for each in shown], "next": following})

    def session(self, uuid: str) -> bytes:
        with self._service.store.history(Address(uuid)) as history:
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
        self._conversations.delete(Address(uuid))
        return json_reply({"uuid": uuid, "deleted": True})

    def messages(self, uuid: str) -> bytes:
        page = Page.parse(_query_string(), self._settings)
        cursor = _cursor(page, r"-?\d{1,18}")
        with self._service.store.history(Address(uuid)) as history:
            found = history.page(int(cursor[0]) if cursor else None, page.limit + 1)
        following = str(found.pop().position) if found[page.limit :] else None
        return _reply(page, {"messages": [_message(each) for each in found], "next": following})

    def preview(self, uuid: str) -> bytes:
        given = read_json(self._settings) if request.method == "POST" else _query_string()
        body = PreviewBody.parse(given, self._settings)
        plan = self._conversations.preview(Address(uuid), body.asked(), body.given())
        prompt = {"text": plan.prompt.text, "tokens": plan.prompt.tokens}
        return _reply(body, {**prompt, "dropped_messages": plan.dropped_messages})

    def _model(self) -> dict[str, object]:
        return {"model": self._service.model_name, "type": self._service.engine.model.kind}

    def _generated(self, reply: Reply) -> dict[str, object]:
        finished = reply.finished
        return {
            "text": finished.text,
            "tokens": finished.tokens,
            "ctx": reply.prompt_tokens + finished.tokens,
            "rate": round(finished.tokens / finished.seconds, 2),
            **self._model(),
            "finish_reason": finished.reason,
            "stop_text": finished.stop_text,
            "prompt_tokens": reply.prompt_tokens,
            "cached_tokens": finished.cached_tokens,
        }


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
